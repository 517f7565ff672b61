import ctypes.util
import json

import pytest

from tests.support.nvidia import on_stand_ins

GPU_PARTS = ["driver", "cupti", "cuda_events", "nvml"]


def doctor(workspace, *arguments, expect=0, **variables):
    done = workspace.cli("doctor", "--format", "json", *arguments, expect=expect, **variables)
    return {row["part"]: (row["state"], row["detail"]) for row in json.loads(done.stdout)}


@pytest.mark.skipif(ctypes.util.find_library("cuda"), reason="this machine has a driver")
def test_with_no_driver_it_says_what_is_off_and_leaves_nothing_behind(workspace):
    found = doctor(workspace)
    assert [found[part][0] for part in GPU_PARTS] == ["off"] * 4
    assert [found[part][0] for part in ("recorder", "nvtx", "spool", "store")] == ["ok"] * 4
    assert "install NVIDIA's driver" in found["driver"][1]
    assert "no kernels" in workspace.cli("doctor").stdout
    assert list(workspace.folder.iterdir()) == []


@pytest.mark.heavy
def test_with_a_gpu_each_source_is_really_tried(workspace):
    found = doctor(workspace, **on_stand_ins())
    assert [found[part][0] for part in GPU_PARTS] == ["ok"] * 4
    assert "2 GPU(s); the first is Stand-in GPU" in found["driver"][1]

    found = doctor(workspace, "--disable", "nvtx", STAND_IN_REFUSES="1", **on_stand_ins())
    assert [found[part][0] for part in GPU_PARTS] == ["ok", "off", "ok", "off"]
    assert "INSUFFICIENT_PRIVILEGES" in found["cupti"][1]
    assert "version mismatch" in found["nvml"][1]
    assert "GPUTRAIL_DISABLE" in found["nvtx"][1]

    found = doctor(workspace, STAND_IN_HAS_NO_DEVICE="1", **on_stand_ins())
    assert "CUDA_ERROR_NO_DEVICE" in found["driver"][1]


def test_what_is_broken_is_named_and_gives_a_failing_exit(workspace):
    workspace.spool.write_text("a file")
    (workspace.store / "_delta_log").mkdir(parents=True)
    for version in range(2):
        (workspace.store / "_delta_log" / f"{version:020}.json").write_text("{damaged")
    kafka = ["--kafka", workspace.dead_address(), "--kafka-timeout-seconds", 1]
    found = doctor(workspace, *kafka, expect=1, STAND_IN_CRASHES="1", **on_stand_ins())
    broken = {part for part, (state, _) in found.items() if state == "broken"}
    assert broken == {"driver", "spool", "store", "kafka"}
    assert "GPUTRAIL_SPOOL" in found["spool"][1]


def test_a_broker_that_answers(kafka):
    assert doctor(kafka)["kafka"][0] == "ok"
