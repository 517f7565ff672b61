"""What an export is asked for."""

from dataclasses import dataclass
from enum import StrEnum

from gputrail.schemas.models.reports import Selection


@dataclass(frozen=True)
class Extent:
    """Which data an export covers. `steps` are the first and the last."""

    selection: Selection
    steps: tuple[int, int] | None = None


class Encoding(StrEnum):
    PROTOBUF = "protobuf"
    JSON = "json"


class Measure(StrEnum):
    """What the width of a stack stands for."""

    HOST_TIME = "host_time"
    GPU_TIME = "gpu_time"
    HOST_COUNT = "host_count"
    GPU_COUNT = "gpu_count"
    ALLOCATED = "allocated"
    SAMPLES = "samples"
    WAITING_SAMPLES = "waiting_samples"
