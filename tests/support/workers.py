"""Recording processes that run until their input closes, and ways to ask them for a capture."""

import json
import sys

from tests.support.workspace import wait_until

WORKER = """
    import threading
    gputrail.start(os.environ.get("SERVICE", "trainer"), "v1")
    done = threading.Event()
    threading.Thread(target=lambda: (sys.stdin.read(), done.set()), daemon=True).start()

    def planted():
        total = 0
        for number in range(100_000): total += number

    gputrail.flush()
    print(os.getpid(), flush=True)
    while not done.is_set():
        gputrail.step()
        with gputrail.range("train"):
            with gputrail.range("load"): time.sleep(0.01)
            with gputrail.range("compute"): planted()
"""

TRAINER = ["capture", "--service", "trainer"]


def start_workers(workspace, *ranks, source=WORKER, under=(), **variables):
    """Each has its Python's id as `worker_pid`."""
    command = [*under, sys.executable, workspace.script(source)]
    workers = [workspace.start(command, RANK=str(rank), **variables) for rank in ranks]
    for worker in workers:
        worker.worker_pid = int(worker.stdout.readline())
    return workers


def start_asking(workspace, *arguments):
    return workspace.start_cli(*TRAINER, *map(str, arguments), "--format", "json")


def wait_for_running(spool, count):
    def running():
        return [a for a in spool.glob("answers/*.json") if '"running"' in a.read_text()]

    wait_until(lambda: len(running()) >= count)


def statuses(output):
    return {row["rank"]: row["status"] for row in json.loads(output)}


def left_in(spool):
    return [*spool.glob("requests/*"), *spool.glob("answers/*")]
