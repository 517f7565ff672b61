"""A real capture with all five profilers, of a training step on the GPU."""

from collections import Counter

from tests.producers.captures.agent.capture import requested


def capture_training(workloads):
    import torch

    import gputrail
    from tests.harness.gpu_check.child import synchronise

    train = workloads.torch_eager()

    def step():
        with gputrail.range("measured"):
            train(), synchronise()

    step()
    answer = requested(2, "step", "kernel", "extended", "gpu", "sample", meanwhile=step)
    return {"answer": answer, "gpus": torch.cuda.device_count()}


def captured(runner):
    run = runner.run("captured", "recorded")
    answer = run.answer["answer"]
    whole = answer["status"] == "complete" and not answer["not_collected"]
    yield whole, f"{answer['status']}; not collected: {answer['not_collected'] or 'nothing'}"
    yield not run.lost, f"lost: {run.lost or 'nothing'}"
    yield "cupti" not in run.sources_off, f"off: {run.sources_off}"

    spans = [span for span in run.spans if span["capture_id"]]
    paths = [span["path"] or "" for span in spans if span["kind"] == "kernel"]
    inside = sum("/aten::" in path for path in paths)
    yield inside > 0.9 * len(paths), f"{inside} of {len(paths)} kernels lie in an operator"
    allocated = sum(span["bytes"] or 0 for span in spans if span["name"].startswith("aten::"))
    yield allocated > 0, f"operators allocated {allocated:,} bytes"

    counts = Counter((span["kind"], span["name"]) for span in spans)
    ranges, timed = counts["range", "measured"], counts["gpu_range", "measured"]
    yield timed > 0.8 * ranges, f"{timed} stream times for {ranges} ranges that asked for none"
    readings = counts["sample", "gputrail.device"] + counts["sample", "gputrail.other_device"]
    gpus = run.answer["gpus"]
    yield readings >= 8 * gpus > 0, f"{readings} readings of {gpus} GPU(s) in 2 s"
    stacks = counts["sample", "gputrail.stack"]
    yield stacks > 50, f"{stacks} rows of stacks"
