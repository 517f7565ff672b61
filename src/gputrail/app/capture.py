"""A timed capture of running processes: ask, follow the answers, and see the events stored."""

import logging
import os
import time
from collections.abc import Iterable
from numbers import Real

from pydantic import ValidationError

from gputrail.app.capture_request import OpenRequest, Progress
from gputrail.app.query import open_for_command
from gputrail.pipeline.captures.mailbox import Mailbox
from gputrail.pipeline.spool.files import Spool
from gputrail.producers.captures.ids import new_capture_id
from gputrail.schemas.config.settings import Settings, load_settings
from gputrail.schemas.errors import GputrailError, RequestError, StoreNotFound
from gputrail.schemas.models.capture_requests import (
    DEFAULT_PROFILERS,
    MAX_DURATION_SECONDS,
    Answer,
    CaptureResult,
    Request,
    Status,
)
from gputrail.schemas.models.trace_opts import PROFILERS, TraceOpts
from gputrail.sinks.query.errors import query_errors
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports import capture_lookup
from gputrail.sinks.reports.render import format_list

log = logging.getLogger(__name__)

_Path = str | os.PathLike[str]

_WAIT_SECONDS = 3
_FLEET_WAIT_SECONDS = 5
_SHIPPING_SECONDS = 10
_POLL_SECONDS = 0.5
_MAX_NAMED = 10


def capture(
    service: str,
    duration: float | TraceOpts,
    *,
    ranks: Iterable[int] = (),
    version: str | None = None,
    host: str | None = None,
    step: bool = False,
    kernel: bool = False,
    extended: bool = False,
    gpu: bool = False,
    sample: bool = False,
    wait: float | None = None,
    progress: Progress | None = None,
    spool: _Path | None = None,
    store: _Path | None = None,
    kafka: str | None = None,
) -> CaptureResult:
    """Have a service's running processes trace for `duration` seconds, or as a TraceOpts says.

    With no profiler named it uses step, kernel and sample. Processes have `wait` seconds to answer.
    It blocks until they are done, and raises GputrailError if none answers.
    """
    settings = load_settings(spool=spool, store=store, kafka=kafka)
    opts = options_of(duration, (step, kernel, extended, gpu, sample))
    request = make_request(settings, opts, service, version, host, ranks, wait)
    return run_capture(settings, request, progress or (lambda *_: None), patient=wait is not None)


def options_of(duration: float | TraceOpts, switches: Iterable[bool]) -> TraceOpts:
    """Check the duration and choose the profilers. `switches` are in the order of PROFILERS."""
    seconds = duration.duration if isinstance(duration, TraceOpts) else duration
    is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
    if not is_number or not 0 < seconds <= MAX_DURATION_SECONDS:
        raise RequestError(
            f"{seconds!r} cannot be a capture's duration. Give the seconds, above 0 and at most "
            f"{MAX_DURATION_SECONDS}."
        )
    named = [name for name, is_on in zip(PROFILERS, switches, strict=True) if is_on]
    named += duration.profilers() if isinstance(duration, TraceOpts) else ()
    chosen = {f"use_{name}_profiler": True for name in named or DEFAULT_PROFILERS}
    return TraceOpts(duration=float(seconds), **chosen)


def make_request(
    settings: Settings,
    opts: TraceOpts,
    service: str,
    version: str | None,
    host: str | None,
    ranks: Iterable[int],
    wait_seconds: float | None,
) -> Request:
    if not service:
        raise RequestError("a capture needs the name of a service, such as 'trainer'.")
    if wait_seconds is None:
        wait_seconds = _FLEET_WAIT_SECONDS if settings.control_topic else _WAIT_SECONDS
    try:
        return Request(
            capture=new_capture_id(),
            opts=opts,
            service=service,
            version=version,
            host=host,
            ranks=ranks,  # type: ignore[arg-type]
            wait_seconds=wait_seconds,
        )
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0]).removesuffix("_seconds")
        raise RequestError(f"a capture's {name} cannot be used: {problem['msg']}.") from None


def run_capture(
    settings: Settings, request: Request, progress: Progress, *, patient: bool
) -> CaptureResult:
    """Ask and follow the answers. If no process is running, only a `patient` call waits for one."""
    mailbox = Mailbox(Spool(settings.spool))
    if not (patient or settings.control_topic or mailbox.live_processes()):
        raise RequestError(_why_no_answer(settings, request, [], set()))
    asked_ns = time.time_ns()
    with OpenRequest(settings, request) as open_request:
        open_request.follow(progress)

    answers, live, stored, notes = open_request.answers, [], False, []
    try:
        with open_for_command(settings) as store, query_errors():
            stored = _wait_for_events(settings, store, request.capture, answers)
            live = _live(settings, store, asked_ns)
    except GputrailError as error:  # the answers are still worth having
        notes.append(_no_store(settings, request, error))
    if not answers:
        raise RequestError(_why_no_answer(settings, request, live, open_request.relaying_hosts))
    if not stored and not notes:
        notes.append(_late(settings, request))
    heard = {answer.process for answer in answers}
    silent = [each for each in live if each.process not in heard and _matches(request, each)]
    ordered = sorted(
        [*answers, *silent], key=lambda a: (a.rank is None, a.rank, a.host or "", a.pid or 0)
    )
    return CaptureResult(
        request.capture,
        request.opts,
        tuple(ordered),
        open_request.missing_ranks,
        stored,
        tuple(notes),
    )


def _wait_for_events(
    settings: Settings, store: Store, capture_id: str, answers: tuple[Answer, ...]
) -> bool:
    """Wait until each process's last record of the capture is stored, as its events come first."""
    ended = {a.process for a in answers if a.traced and a.status is not Status.LOST}
    seconds = 2 * settings.commit_seconds + _SHIPPING_SECONDS if settings.kafka else 0
    deadline = time.monotonic() + seconds
    is_announced = False
    while not ended <= capture_lookup.finished_processes(store, capture_id):
        if time.monotonic() >= deadline:
            return False
        if not is_announced:
            is_announced = True
            log.info("waiting up to %.0f s for the events to reach the store", seconds)
        time.sleep(_POLL_SECONDS)
    return True


def _live(settings: Settings, store: Store, asked_ns: int) -> list[Answer]:
    """The live processes, with their present labels, which the store has and the spool does not."""
    here = Mailbox(Spool(settings.spool)).live_processes()
    return capture_lookup.live_processes(
        store, here, asked_ns, in_fleet=bool(settings.control_topic)
    )


def _matches(request: Request, process: Answer) -> bool:
    labels = ("service", "version", "host")
    return all(getattr(request, name) in (None, getattr(process, name)) for name in labels) and (
        not request.ranks or process.rank in request.ranks
    )


def _why_no_answer(
    settings: Settings, request: Request, live: list[Answer], hosts: set[str]
) -> str:
    asked = [f"service {request.service!r}"]
    asked += [
        f"{name} {label!r}" for name in ("version", "host") if (label := getattr(request, name))
    ]
    if request.ranks:
        asked.append(f"rank {format_list(request.ranks, _MAX_NAMED, ' or ')}")
    sentences = [f"no live process with {', '.join(asked)} answered."]
    own = [each for each in live if each.service == request.service]
    if matching := [each for each in own if _matches(request, each)]:
        sentences.append(f"{len(matching):,} matched: each {capture_lookup.SILENT}.")
    elif own:
        labels = {
            name: sorted({getattr(each, name) for each in own} - {None})
            for name in ("version", "host", "rank")
        }
        listed = (
            f"{name} {format_list(found, _MAX_NAMED) or 'unset'}" for name, found in labels.items()
        )
        sentences.append(f"Its live processes have {'; '.join(listed)}.")
    elif live:
        services = sorted({each.service or "" for each in live})
        sentences.append(f"The live services are {format_list(services, _MAX_NAMED)}.")
    elif not settings.control_topic:
        sentences.append(
            f"Run this as the user who records, with the job's spool (this is {settings.spool}), "
            "or set GPUTRAIL_KAFKA to reach other hosts."
        )
    if hosts:
        sentences.append(f"The request reached {len(hosts):,} host(s).")
    elif settings.control_topic:
        sentences.append(
            f"No shipper relayed the request from the topic {settings.control_topic!r}: each host "
            "needs `gputrail ship` or `gputrail run`, with the same Kafka settings."
        )
    return " ".join(sentences)


def _no_store(settings: Settings, request: Request, error: GputrailError) -> str:
    later = f"gputrail capture --id {request.capture}"
    if settings.kafka and isinstance(error, StoreNotFound):
        return f"this host has no store. For the summary, run this where the store is: {later}"
    return f"{error} Then, for the summary: {later}"


def _late(settings: Settings, request: Request) -> str:
    why = "Are `gputrail ship` and `gputrail ingest` running? " if settings.kafka else ""
    return (
        f"some of the capture is not in the store at {settings.store} yet. {why}"
        f"Try later: gputrail capture --id {request.capture}"
    )
