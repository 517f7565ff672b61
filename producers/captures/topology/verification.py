"""Which file covers which rank in which window, by what is in it."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gputrail.producers.captures.topology.steps import StepFailed, Steps
from gputrail.producers.captures.topology.target import Artifact, Target
from gputrail.producers.importers.summary import TraceSummary, summarize
from gputrail.schemas.errors import TraceFileError
from gputrail.schemas.models.coverage import Verdict

_CLOCK_SLACK_NS = 50_000_000


class Judgement(NamedTuple):
    verdict: Verdict
    detail: str | None = None


@dataclass
class OpenedWindow:
    """From before the first target was told to open it until after the last was told to close."""

    name: str
    opened_ns: int
    closed_ns: int = 0
    trouble: Judgement | None = None  # why it did not run to its end
    close_failures: dict[str, str] = field(default_factory=dict)  # by replica
    exits: dict[tuple[str, int], Judgement] = field(default_factory=dict)  # by replica and rank


@dataclass(frozen=True)
class Reading:
    artifact: Artifact
    modified_ns: int
    summary: TraceSummary
    source: Path | None = None  # what to import
    fault: Judgement | None = None
    ranks: dict[int, int] = field(default_factory=dict)  # by the processes' numbers


def ranks_in(summary: TraceSummary, ranks: Sequence[int]) -> dict[int, int] | None:
    """None if a file of several ranks does not show which is which."""
    if len(ranks) == 1:
        return dict.fromkeys(summary.processes, ranks[0])
    processes = summary.processes.items()
    if told := {number: each.rank for number, each in processes if each.rank in ranks}:
        return {number: rank for number, rank in told.items() if rank is not None}
    devices = {number: each.device for number, each in processes if each.device is not None}
    if len(devices) != len(ranks) or len(set(devices.values())) != len(ranks):
        return None
    return dict(zip(sorted(devices, key=devices.__getitem__), ranks, strict=True))


class Verifier:
    """The files of one target. Each is read once for each size that it rests at."""

    def __init__(
        self, target: Target, windows: Sequence[OpenedWindow], progress: Callable[[float], None]
    ) -> None:
        self.target, self._windows, self._progress = target, windows, progress
        self._seen: dict[Path, tuple[int, int]] = {}
        self._read: dict[Path, tuple[int, int]] = {}
        self._readings: dict[Path, Reading] = {}
        self._placed: dict[tuple[str, int], list[Reading]] = {}

    def look(self, *, is_last: bool) -> Steps:
        for artifact in list(self.target.artifacts()):
            try:
                status = artifact.path.stat()
            except OSError:
                continue
            state = status.st_size, status.st_mtime_ns
            is_resting = self._seen.get(artifact.path) == state
            self._seen[artifact.path] = state
            if (is_resting or is_last) and self._read.get(artifact.path) != state:
                self._readings[artifact.path] = yield from self._parse(artifact, status.st_mtime_ns)
                self._read[artifact.path] = state
                self._place()
        self._place()

    def awaited(self, windows: Sequence[OpenedWindow]) -> Iterator[tuple[str, int]]:
        """Each window and rank that has no whole file, and could still get one."""
        for window in windows:
            for rank in range(self.target.replica.ranks):
                found = self._placed.get((window.name, rank), ())
                if self.target.may_write(rank) and not any(each.source for each in found):
                    yield window.name, rank

    def judge(self, window: OpenedWindow, rank: int) -> tuple[Judgement, list[Reading]]:
        found = self._placed.get((window.name, rank), [])
        whole = list({each.summary.digest: each for each in found if not each.fault}.values())
        writers = {frozenset(p.pid for p in each.summary.processes.values()) for each in whole}
        if len(writers - {frozenset()}) > 1:
            why = "several processes wrote as this rank; check data_parallel and pipeline_parallel"
            return Judgement(Verdict.AMBIGUOUS, why), found
        if not whole:
            fault = next((each.fault for each in found if each.fault), None)
            return fault or self._why_none(window, rank), found
        if len(whole[0].artifact.ranks) > 1 and rank not in whole[0].ranks.values():
            return Judgement(Verdict.MISSING, "the replica's report has no such rank"), found
        has_events = any(each.summary.events for each in whole)
        return Judgement(Verdict.COMPLETE, None if has_events else "it has no events"), whole

    def strays(self) -> list[Path]:
        """Files of ranks that the topology does not have."""
        ranks = self.target.replica.ranks
        return [path for path, each in self._readings.items() if each.artifact.ranks[0] >= ranks]

    def _why_none(self, window: OpenedWindow, rank: int) -> Judgement:
        for reading in self._readings.values():
            if rank not in reading.artifact.ranks or self._window_by_path(reading) is not window:
                continue
            # A late file of an earlier window, which serves that one, says nothing of this.
            home = self._window_of(reading)
            siblings = self._placed.get((home.name, rank), ()) if home else ()
            if home is None or len(siblings) > 1 or reading.artifact.window:
                why = f"the events in {reading.artifact.path.name} are not from this window"
                return Judgement(Verdict.STALE, why)
        return Judgement(Verdict.MISSING, "no file came")

    def _parse(self, artifact: Artifact, modified_ns: int) -> Generator[str, None, Reading]:
        try:
            source = yield from self.target.readable(artifact.path)
            summary = summarize(source, self.target.plan.folder, self._progress)
        except (StepFailed, TraceFileError) as error:
            fault = Judgement(Verdict.UNREADABLE, f"{artifact.path.name}: {error}")
            return Reading(artifact, modified_ns, TraceSummary(is_cut_off=False), fault=fault)
        if summary.is_cut_off:
            fault = Judgement(Verdict.CUT_OFF, f"{artifact.path.name} is not whole")
            return Reading(artifact, modified_ns, summary, fault=fault)
        if (ranks := ranks_in(summary, artifact.ranks)) is None:
            why = (
                f"{artifact.path.name} does not show {len(artifact.ranks)} processes that each "
                "ran kernels on a GPU of its own; check `ranks`, or use `rank_command`"
            )
            return Reading(
                artifact, modified_ns, summary, source, Judgement(Verdict.AMBIGUOUS, why)
            )
        return Reading(artifact, modified_ns, summary, source, ranks=ranks)

    def _place(self) -> None:
        self._placed = {}
        for reading in sorted(
            self._readings.values(), key=lambda each: not each.summary.time_range_ns
        ):
            if (window := self._window_of(reading)) is None:
                continue
            if not reading.summary.time_range_ns and not reading.artifact.window:
                window = self._vacant(reading, window)
            for rank in reading.artifact.ranks:
                self._placed.setdefault((window.name, rank), []).append(reading)

    def _vacant(self, reading: Reading, latest: OpenedWindow) -> OpenedWindow:
        """An idle rank's file has no times. If its window has a file, it is an earlier one's."""
        for window in self._windows[self._windows.index(latest) :: -1]:
            found = self._placed.get((window.name, reading.artifact.ranks[0]), ())
            if not found or any(each.summary.digest == reading.summary.digest for each in found):
                return window
        return latest

    def _window_of(self, reading: Reading) -> OpenedWindow | None:
        """By its events' times. A name cannot be trusted, and a file can come windows later."""
        if reading.summary.time_range_ns is None:
            return self._window_by_path(reading)
        first_ns, last_ns = reading.summary.time_range_ns

        def overlap_ns(window: OpenedWindow) -> int:
            return min(last_ns, window.closed_ns) - max(first_ns, window.opened_ns)

        best = max(self._windows, key=overlap_ns)
        if overlap_ns(best) > -_CLOCK_SLACK_NS:
            return best
        # The date may be in the part that is missing.
        return self._window_by_path(reading) if reading.summary.is_cut_off else None

    def _window_by_path(self, reading: Reading) -> OpenedWindow | None:
        """The one that it was asked for, or else the last to open before it was written."""
        for window in reversed(self._windows):
            is_since = reading.artifact.window is None and window.opened_ns <= reading.modified_ns
            if is_since or window.name == reading.artifact.window:
                return window
        return None
