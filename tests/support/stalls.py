"""Made-up ranks that report stalls, and dumps of Flight Recorder."""

import json
import time

from tests.support import fleet, otlp

SECOND = 10**9
WAITING = [
    ("main", "/job/train.py", 30),
    ("all_reduce", "/x/site-packages/torch/distributed/distributed_c10d.py", 9),
]
OWN_CODE = [("main", "/job/train.py", 20), ("load", "/job/data.py", 7)]


def call(sequence, operation="all_reduce", group="0", size=8, pending=True, peer=None):
    return {
        "group": group,
        "sequence": sequence,
        "operation": operation,
        "is_p2p": peer is not None,
        "peer": peer,
        "input_sizes": [[size]],
        "output_sizes": [[size]],
        "dtypes": ["Float"],
        "is_pending": pending,
    }


def done(sequence, operation="all_reduce", group="0", size=8):
    return call(sequence, operation, group, size, pending=False)


class Rank:
    """Its clock is `ahead_s` ahead. Times are in seconds from its last step."""

    def __init__(self, workspace, number, groups, run="job", host="h0", ahead_s=0, began_s=-100):
        self._workspace, self._groups = workspace, groups
        self._zero_ns = time.time_ns() - (3600 - ahead_s) * SECOND
        self.recorder = fleet.Recorder(rank=number, host=host)
        self.recorder.resource |= {"gputrail.run": run, "process.pid": 100 + (number or 0)}
        self._number = number
        self._send(began_s, fleet.event("marker", "step", 0, self._at(began_s), step=1))

    def _at(self, seconds):
        return self._zero_ns + round(seconds * SECOND)

    def _send(self, seconds, *events, report=None, state="running"):
        batch = self.recorder.batch(*events, state=state, at_ns=self._at(seconds))
        self._workspace.send(batch)
        if report:
            marker = otlp.span(
                "gputrail.stall",
                seconds * SECOND,
                self._zero_ns,
                kind="marker",
                stall=json.dumps(report),
            )
            self._workspace.send(otlp.message([marker], self.recorder.resource))
        return self

    def stall(self, *calls, at_s=6, frames=None, holds_gil=False, **more):
        is_waiting = any(each["is_pending"] for each in calls)
        functions, files, lines = zip(*frames or (WAITING if is_waiting else OWN_CODE), strict=True)
        thread = {"is_stepping": True, "holds_gil": holds_gil, "name": "MainThread"}
        report = {
            "state": "stalled",
            "step": 40,
            "threads": [thread | {"functions": functions, "files": files, "lines": lines}],
            "groups": [
                {"name": name, "ranks": ranks}
                for name, ranks in self._groups.items()
                if self._number in ranks
            ],
            "collectives": [each | {"created_ns": n} for n, each in enumerate(calls)],
        }
        return self._send(at_s, report=report | more)

    def say(self, state, at_s=6):
        return self._send(at_s, report={"state": state})

    def step_again(self, at_s):
        """Later times count from this step."""
        self._zero_ns = self._at(at_s)
        return self

    def live_until(self, seconds):
        return self._send(seconds)

    def end(self, at_s, *calls, state="recovered", **labels):
        """`calls` are its last spans. The pending ones failed if it raised."""
        spans = []
        for index, each in enumerate(calls):
            identity = {"group": each["group"], "sequence": each["sequence"]}
            identity |= {"ranks": ",".join(f"{n}:{n}:1" for n in self._groups[each["group"]])}
            identity |= {"bytes": 4 * each["input_sizes"][0][0]}
            named = {f"collective.{key}": value for key, value in identity.items()}
            name, start_ns = (
                f"gloo:{each['operation']}",
                self._at(at_s) - 1000 * (len(calls) - index),
            )
            is_unfinished = each["is_pending"] and "exception" not in labels
            spans.append(fleet.event("range", name, 10, start_ns, named, unfinished=is_unfinished))
            if each["is_pending"] and not is_unfinished:
                spans[-1].status.code = spans[-1].status.STATUS_CODE_ERROR
        keys = {"exception": "error.type", "exit_code": "process.exit.code"}
        self.recorder.resource |= {keys[key]: value for key, value in labels.items()}
        return self._send(at_s, *spans, state="stopped" if labels else state)


def job(workspace, size, **subgroups):
    groups = {"0": list(range(size)), **subgroups}
    return [Rank(workspace, number, groups) for number in range(size)]


def launcher(workspace, exit_code=None, **labels):
    """The record of `gputrail run`. `labels` are gputrail's, without their prefix."""
    recorder = fleet.Recorder()
    recorder.resource |= {"gputrail.run": "job", "gputrail.launcher": True}
    recorder.resource |= {f"gputrail.{key}": value for key, value in labels.items()}
    if exit_code is not None:
        recorder.resource["process.exit.code"] = exit_code
    workspace.send(recorder.batch(state="running" if exit_code is None else "stopped"))


def dump(size, *entries, frames=None):
    """Each entry is a sequence number of an all-reduce, and whether it has finished."""
    return {
        "version": "2.9",
        "pg_config": {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(size)))}},
        "entries": [
            {
                "pg_id": 0,
                "process_group": ("0", "default_pg"),
                "collective_seq_id": sequence,
                "profiling_name": "nccl:all_reduce",
                "time_created_ns": otlp.EPOCH_NS + sequence,
                "input_sizes": [[8]],
                "input_dtypes": ["Float"],
                "state": "completed" if has_finished else "scheduled",
                "retired": has_finished,
                "is_p2p": False,
                "frames": frames or [],
            }
            for sequence, has_finished in entries
        ],
    }
