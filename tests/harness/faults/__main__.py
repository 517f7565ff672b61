"""Send tagged events through a real pipeline while faults strike it, and account for each one."""

import argparse
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from deploy.local_kafka import missing_tool
from tests.harness.faults import disks
from tests.harness.faults.kinds import KINDS

# What the checker passes to itself once it has a mount namespace of its own.
_INSIDE = "FAULT_NAMESPACE"


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.harness.faults", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="decides the faults and their order")
    parser.add_argument("--faults", type=int, default=200, help="how many must fire")
    parser.add_argument("--only", default="", help="a regular expression for the kinds to use")
    parser.add_argument(
        "--without",
        choices=["duplicate-dropping", "fencing"],
        help="switch a safeguard off, to see the check fail",
    )
    parser.add_argument("--no-mounts", action="store_true", help="simulate the full disks")
    options = parser.parse_args()
    options.kinds = [kind for kind in KINDS if re.search(options.only, kind.name)]
    if not options.kinds or options.faults < 1:
        parser.error("that is no fault at all. The kinds are: " + "; ".join(k.name for k in KINDS))
    return options


def check(options, folder, mounts):
    """Returns what is wrong."""
    from tests.harness.faults.audit import audit
    from tests.harness.faults.cluster import Cluster
    from tests.harness.faults.schedule import Schedule, deal, drive, run_dry

    began = time.monotonic()

    def say(text):
        print(f"{time.monotonic() - began:4.0f} s {text}", file=sys.stderr, flush=True)

    store_bytes = (200 + 3 * options.faults) << 20
    with Cluster(
        folder, store_bytes=store_bytes, mounts=mounts, without=options.without
    ) as cluster:
        schedule = Schedule(cluster, deal(options.kinds, options.faults, options.seed), say)
        drive(cluster, schedule.run())
        say("storing what is left")
        drive(cluster, run_dry(cluster))
        cluster.supervise()
        found = audit(cluster.settings.store, cluster.producers)
        cluster.problems += found.problems

    for kind in options.kinds:
        print(f"{schedule.fired[kind.name]:5} {kind.name}")
    counts = cluster.traps.counts()
    deleted = sum(producer.is_deleted for producer in cluster.producers)
    print(
        f"Seed {options.seed}: {schedule.fired.total()} faults fired in "
        f"{time.monotonic() - began:.0f} s, and {schedule.missed.total()} tries missed. Full disks "
        f"are {'real' if mounts else 'simulated'}.\n"
        f"{deleted} runs were deleted.\n"
        f"{len(cluster.producers) - deleted} other producers recorded {found.recorded:,} events, "
        f"and {found.in_doubt} were killed inside one more.\n"
        f"{found.raw:,} are raw, {found.folded:,} folded and {found.lost:,} in losses.\n"
        f"Workers dropped {counts['duplicate']:,} duplicate batches, and {counts['refused']:,} "
        "stale commits were refused."
    )
    return cluster.problems


def main():
    options = parse()
    if reason := missing_tool():
        sys.exit(reason)
    mounts = _INSIDE in os.environ
    if not mounts and not options.no_mounts and disks.can_mount(tempfile.gettempdir()):
        command = [*disks.UNSHARE, sys.executable, "-m", "tests.harness.faults", *sys.argv[1:]]
        os.execvpe(command[0], command, os.environ | {_INSIDE: "1"})
    for name in [name for name in os.environ if name.startswith(("GPUTRAIL_", "OTEL_"))]:
        del os.environ[name]
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    folder = Path(tempfile.mkdtemp(prefix="gputrail-faults-")).resolve()
    try:
        problems = check(options, folder, mounts)
    except KeyboardInterrupt:
        shutil.rmtree(folder)
        sys.exit(130)
    if problems:
        print(*problems, f"FAILED. The logs, the spools and the store are in {folder}", sep="\n")
        sys.exit(1)
    shutil.rmtree(folder)
    print("No duplicate, no unaccounted event, rollups equal the spans, and verify passes.")


if __name__ == "__main__":
    main()
