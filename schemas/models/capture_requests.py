"""A request for a timed capture, and the processes' answers. docs/formats.md has their forms."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from gputrail.schemas.models.protobuf import Schema
from gputrail.schemas.models.trace_opts import TraceOpts

FORMAT = 1
MAX_DURATION_SECONDS = 600
MAX_WAIT_SECONDS = 60
MAX_RANKS = 4096

# The extended profiler slows each operator, and the GPU profiler adds events to the streams.
DEFAULT_PROFILERS = ("step", "kernel", "sample")

CaptureId = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
_Label = Annotated[str, Field(min_length=1, max_length=512)]
_Number = Annotated[int, Field(ge=-(2**63), lt=2**63)]

_PROTOBUF = Schema(
    Request={
        1: "uint32 format",
        2: "fixed64 capture",
        3: "bytes opts",
        4: "string service",
        5: "repeated int64 ranks",
        6: "fixed64 expires_ns",
        7: "string version",
        8: "string host",
    }
)


class Request(BaseModel):
    """Asks processes for a capture. A label of None, or an empty `ranks`, matches any process."""

    model_config = ConfigDict(frozen=True)

    capture: CaptureId
    opts: TraceOpts
    service: _Label | None = None
    version: _Label | None = None
    host: _Label | None = None
    ranks: tuple[Annotated[int, Field(ge=0, lt=2**63)], ...] = Field((), max_length=MAX_RANKS)
    # How long processes have to accept the request.
    wait_seconds: float = Field(gt=0, le=MAX_WAIT_SECONDS)

    def encode(self, expires_ns: int) -> bytes:
        """Return the content of the file that recorders read."""
        request = _PROTOBUF.new(
            "Request",
            format=FORMAT,
            capture=int(self.capture, 16),
            opts=self.opts.encode(),
            expires_ns=expires_ns,
            **self.model_dump(include={"service", "version", "host", "ranks"}),
        )
        return bytes(request.SerializeToString())


class Status(StrEnum):
    RUNNING = "running"
    COMPLETE = "complete"
    STOPPED = "stopped"
    BUSY = "busy"
    REFUSED = "refused"
    # A process never sends these. The asker or a shipper concludes them.
    DIED = "died"
    LOST = "lost"
    SILENT = "silent"


class Answer(BaseModel):
    """How a capture went in one process."""

    model_config = ConfigDict(frozen=True)

    process: str = Field(pattern=r"^[0-9a-f]{32}$")
    status: Status
    detail: str | None = None
    not_collected: dict[str, str] = {}
    service: str | None = None
    version: str | None = None
    host: str | None = None
    pid: _Number | None = None
    rank: _Number | None = None

    @property
    def traced(self) -> bool:
        """Whether it took the request, and so may have events in the capture."""
        return self.status not in (Status.BUSY, Status.REFUSED, Status.SILENT)


@dataclass(frozen=True)
class CaptureResult:
    """What came of a request. Its events are those of `spans` with this `capture_id`."""

    capture_id: str
    opts: TraceOpts
    # One for each process that answered, or that is known to be live and did not.
    answers: tuple[Answer, ...]
    # The ranks that were asked for, and from which no answer came.
    missing_ranks: tuple[int, ...] = ()
    # Whether this host's store has all of it by now.
    stored: bool = False
    # Why the store does not have all of it.
    notes: tuple[str, ...] = ()

    @property
    def complete(self) -> bool:
        """Whether each process and rank traced for the whole duration."""
        finished = all(answer.status is Status.COMPLETE for answer in self.answers)
        return finished and not self.missing_ranks
