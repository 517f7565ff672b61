"""NCCL's own ranges, and the collectives, waits and hangs of a job that uses it."""

import json

from tests.harness.gpu_check.checks.claims import all_launches, nothing_lost
from tests.harness.gpu_check.findings import CANNOT_TELL, OK, Finding, claim

# The ranks are on one host, so they listen on the loopback alone.
SETTINGS = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "WARN"}
LEAST_SHARE_WAITED = 0.8  # of the time that the other rank slept


def paths(runner):
    """NCCL ends its ranges in a way of its own. If that is missed, they enclose all later ones."""
    run = runner.run_with_control("nccl.one_rank", NCCL_NVTX_DISABLE=None, **SETTINGS)
    ranges = run.within(None, "range")
    own = [span for span in ranges if span["name"].startswith("after ")]
    nested = [span["path"] for span in own if span["path"] != span["name"]]
    yield claim(
        len(own) == len(run.answer["stages"]) and not nested,
        f"{len(own)} ranges came after NCCL's calls; inside another: {nested or 'none'}",
    )
    for stage in run.answer["stages"]:
        yield all_launches(run, f"after {stage}")
    yield nothing_lost(run)

    # Without NCCL's own ranges there was nothing to be nested in.
    theirs = sorted({span["name"] for span in ranges if span["name"].startswith("nccl")})
    is_shown = any("CommInit" in name for name in theirs)
    yield Finding(OK if is_shown else CANNOT_TELL, f"NCCL's own ranges: {theirs or 'none'}")


def _identities(run):
    """The group and the sequence number of each collective that is no send or receive."""
    prefix = f"{run.answer['backend']}:"
    calls = [span for span in run.within(None, "range") if span["name"].startswith(prefix)]
    fields = [json.loads(call["attributes"] or "{}") for call in calls]
    return sorted(
        [each["collective.group"], each["collective.sequence"]]
        for each in fields
        if "collective.sequence" in each
    )


def _wait_is_seen(run):
    """NCCL's wait is in its kernels. The rehearsal has gloo, whose wait is on the host."""
    if run.answer["backend"] == "nccl":
        waits = [s for s in run.within(None) if "nccl:all_reduce" in (s["path"] or "")]
    else:
        waits = [span for span in run.within(None, "range") if span["name"] == "rank_wait"]
    waited, late = sum(span["duration_ns"] for span in waits) / 1e9, run.answer["late_seconds"]
    return claim(
        len(waits) >= run.answer["steps"] and waited >= LEAST_SHARE_WAITED * late,
        f"rank 0 waited {waited:.2f} s in {len(waits)} all-reduces, and rank 1 slept {late:.2f} s",
    )


def _hang_is_reported(run):
    states = [report["state"] for report in run.stalls]
    seen = [
        (call["operation"], thread["functions"][-1])
        for report in run.stalls
        for call in report.get("collectives") or []
        for thread in report.get("threads", [])
        if call["is_pending"] and "train" in thread["functions"]
    ]
    return claim(
        "resumed" in states and "all_reduce" in dict(seen),
        f"rank 0 reported {states}; its pending collectives and functions: {sorted(set(seen))}",
    )


def two_ranks(runner):
    run = runner.run_with_control("nccl_ranks.both", TORCH_FR_BUFFER_SIZE="2000", **SETTINGS)
    ours, theirs = _identities(run), sorted(run.answer["flight_record"])
    odd = [each for each in ours + theirs if (each in ours) != (each in theirs)]
    yield claim(
        bool(theirs) and ours == theirs,
        f"{len(ours)} collectives have a group and number, and Flight Recorder has {len(theirs)}; "
        f"in only one of them: {odd[:10] or 'none'}; "
        f"turned off: {run.sources_off.get('collectives') or 'no'}",
    )
    yield _wait_is_seen(run)
    yield _hang_is_reported(run)
    yield nothing_lost(run)
