"""The processes under test, each with a log of its own."""

import multiprocessing
import os
import signal
import struct
import subprocess
import sys
from multiprocessing import forkserver
from unittest.mock import patch

from tests.harness.faults import daemon


def start_fork_server(variables):
    """Daemons are forked from it, since their imports take longer than a fault does."""
    forkserver.set_forkserver_preload([daemon.__name__])
    with patch.dict(os.environ, variables):
        forkserver.ensure_running()


class Process:
    pid: int
    status: int | None  # None while it runs

    def __init__(self, role, host, log):
        self.role, self.host, self.log = role, host, log
        self.is_taken = False  # by a fault, which answers for how it ends

    def send(self, number):
        if self.status is None:
            try:
                os.kill(self.pid, number)
            except ProcessLookupError:
                return False
            return True
        return False

    def kill(self):
        return self.send(signal.SIGKILL)

    def said(self):
        return self.log.read_text(errors="replace") if self.log.exists() else ""


class Producer(Process):
    def __init__(self, host, log, variables):
        super().__init__("producer", host, log)
        self.name = log.stem
        self.met_full_disk = self.is_deleted = False
        self._progress = log.with_suffix(".progress")
        self._progress.write_bytes(bytes(16))
        command = [sys.executable, "-m", "tests.harness.faults.producer", self.name, self._progress]
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                command, env=os.environ | variables, stdout=output, stderr=output
            )
        self.pid = self._process.pid

    @property
    def status(self):
        return self._process.poll()

    def progress(self):
        """How many events it has begun to record, and how many it has recorded."""
        return struct.unpack("qq", self._progress.read_bytes())


class Daemon(Process):
    def __init__(self, role, host, log, variables, without, options=()):
        super().__init__(role, host, log)
        command = {"shipper": "ship", "worker": "ingest", "deleter": "delete"}[role]
        self._process = multiprocessing.get_context("forkserver").Process(
            target=daemon.run, args=([command, *options], variables, str(log), without)
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def status(self):
        return self._process.exitcode
