"""The flags and requests for vLLM and SGLang, and how they name their ranks' files."""

import json
import re
from pathlib import Path

from gputrail.schemas.config.topology import Replica

_VLLM_FILE = re.compile(
    r"(?:dp(?P<dp>\d+)_(?:[a-z]+\d+_)*)?rank-?(?P<rank>\d+)\.\d+\.pt\.trace\.json(\.gz)?$"
)
_SGLANG_FILE = re.compile(
    r"-TP-(?P<tp>\d+)(-DP-(?P<dp>\d+))?(-PP-(?P<pp>\d+))?(-EP-\d+)?(-[A-Za-z_]+)?"
    r"\.trace\.json(\.gz)?$"
)


def has_own_profiler_config(replica: Replica) -> bool:
    words = replica.command or replica.rank_command or ()
    return any(re.match("--profiler[-_]config", word) for word in words)


def launch_flags(replica: Replica, traces: Path | None) -> list[str]:
    """With no `traces` folder, the flags make the engine start and stop CUDA's profiler."""
    if replica.engine != "vllm" or has_own_profiler_config(replica):
        return []
    config: dict[str, object] = {"profiler": "cuda"}
    if traces is not None:
        config = {
            "profiler": "torch",
            "torch_profiler_dir": str(traces),
            "torch_profiler_dump_cuda_time_total": False,  # that table stalls the workers
        }
    return ["--profiler-config", json.dumps(config)]


def start_body(replica: Replica, capture_id: str, traces: Path | None) -> dict[str, object]:
    if replica.engine == "vllm":
        # The prefix does not name the window, as a worker may keep the first one it got.
        return {"profile_prefix": "gputrail"}
    if traces is None:
        return {"activities": ["CUDA_PROFILER"]}
    return {"output_dir": str(traces), "activities": ["CPU", "GPU"], "profile_id": capture_id}


def rank_of(replica: Replica, file_name: str) -> int | None:
    """Return None for a file that no worker wrote, such as the front end's or a merged one."""
    found = (_VLLM_FILE if replica.engine == "vllm" else _SGLANG_FILE).search(file_name)
    if found is None or "async_llm" in file_name:
        return None
    indices = {name: int(number or 0) for name, number in found.groupdict().items()}
    group_ranks = replica.ranks // replica.data_parallel
    if replica.engine == "vllm":
        rank = indices["rank"]
    else:
        rank = indices["pp"] * (group_ranks // replica.pipeline_parallel) + indices["tp"]
    # Groups that each count from 0 follow one another. Others are numbered through already.
    if replica.data_parallel > 1 and rank < group_ranks:
        return indices["dp"] * group_ranks + rank
    return rank
