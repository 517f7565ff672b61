"""Opens a file of Chrome's trace event JSON, which native/offline/import reads."""

from gputrail.producers.importers.chrome.exported import process_of
from gputrail.producers.importers.content import Content
from gputrail.producers.importers.job import Job
from gputrail.producers.importers.loaded import Loaded, Process
from gputrail.schemas import native
from gputrail.schemas.errors import NotATrace, TraceFileError


def load(content: Content, trace: native.Trace, job: Job) -> Loaded:
    try:
        file = trace.read_chrome(content.next_piece)
    except ValueError as refusal:
        is_foreign = not any(
            sign in content.head for sign in (b'"traceEvents"', b'"ph"', b'"schemaVersion"')
        )
        raise (NotATrace if is_foreign else TraceFileError)(str(refusal)) from None

    for count, what in [
        (file["unmatched_ends"], "end(s) had no begin"),
        (file["other_phases"], "sample, object or dump event(s) were skipped"),
        (
            file["arguments_left_out"],
            "argument(s) were left out: their names begin with `gputrail.`, which is reserved, "
            "or they passed an event's 8 KB",
        ),
    ]:
        if count:
            job.notes.append(f"{count:,} {what}")
    if file["has_merged_ranks"]:
        job.notes.append(
            "it joins several processes' traces, so GPU work cannot be tied to its launches; "
            "import each rank's own file instead"
        )
    if file["lacks_its_date"]:
        job.notes.append("its date was in the part that is missing, so its times lie in 1970")
    rank = None if file["has_merged_ranks"] else file["rank"]
    return Loaded(
        "kineto" if file["is_pytorchs"] else "chrome",
        [Process(pid, name, rank) for pid, name in file["processes"]]
        or [process_of(labels) for labels in file["labels"]],
        file["host"],
        file["unreadable"],
        file["is_cut_off"],
    )
