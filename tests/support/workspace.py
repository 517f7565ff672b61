"""What a user has: a spool, a store, programs that record, and the command."""

import json
import os
import socket
import subprocess
import sys
import textwrap
import time
import uuid

from kafka import KafkaProducer

import gputrail
from gputrail.app.ingest import ingest
from gputrail.app.ship import ship
from gputrail.pipeline.kafka.broker import client_options
from gputrail.pipeline.spool.files import Spool
from gputrail.schemas.config.settings import load_settings
from tests.support.command import run_here
from tests.support.forked import Forked

GPUTRAIL = [sys.executable, "-m", "gputrail"]


def wait_until(condition, seconds=60):
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, "gave up waiting"
        time.sleep(0.03 + waited / 10)  # a condition is often a query, which other tests pay for
    return result


def _needs_a_new_python(arguments, variables):
    """What `run` has imported matters, and some variables are read only as a process starts."""
    return arguments[0] == "run" or any(name.startswith(("LD_", "PYTHON")) for name in variables)


def _checked(done, expect):
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert expect is None or done.returncode == expect, done.stderr
    return done


class Workspace:
    def __init__(self, folder):
        self.folder = folder
        self.spool = folder / "spool"
        self.store = folder / "store"
        self._started = []
        self._sockets = []
        self._opened = {}

    def script(self, source):
        path = self.folder / f"job_{uuid.uuid4().hex[:6]}.py"
        path.write_text("import os, signal, sys, time\nimport gputrail\n" + textwrap.dedent(source))
        return str(path)

    def run(self, command, expect=0, stdin=None, **variables):
        done = subprocess.run(
            command,
            capture_output=True,
            input=stdin,
            env=os.environ | variables,
            cwd=self.folder,
            timeout=240,
        )
        return _checked(done, expect)

    def python(self, source, expect=0, **variables):
        return self.run([sys.executable, self.script(source)], expect, **variables)

    def cli(self, *arguments, expect=0, stdin=None, **variables):
        """Run a command, in this process unless what it does depends on having its own."""
        if _needs_a_new_python(arguments, variables):
            done = self.run([*GPUTRAIL, *map(str, arguments)], expect, stdin, **variables)
            assert "Traceback" not in done.stderr
            return done
        if arguments[0] in ("serve", "capture"):
            process = self.start_cli(*arguments, **variables)
            out, err = (text.encode() for text in process.communicate(240))
            assert b"Traceback" not in err
            done = subprocess.CompletedProcess(arguments, process.returncode, out, err)
        else:
            done = run_here(list(map(str, arguments)), self.folder, stdin, variables)
        return _checked(done, expect)

    def cli_json(self, *arguments):
        return json.loads(self.cli(*arguments, "--format", "json").stdout)

    def start(self, command, **variables):
        """Start a process in the background. It is killed after the test if it still runs."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(command, text=True, env=os.environ | variables, **pipes)
        self._started.append(process)
        return process

    def start_cli(self, *arguments, **variables):
        """Start a command in the background, in a fork that has its imports done."""
        arguments = list(map(str, arguments))
        if _needs_a_new_python(arguments, variables):
            return self.start([*GPUTRAIL, *arguments], **variables)
        variables = {name: str(value) for name, value in variables.items()}
        self._started.append(Forked(arguments, os.environ | variables, self.folder))
        return self._started[-1]

    def dead_address(self):
        """A port that we hold, and on which nothing listens."""
        held = socket.socket()
        held.bind(("127.0.0.1", 0))
        self._sockets.append(held)
        return f"127.0.0.1:{held.getsockname()[1]}"

    def batches(self):
        return Spool(self.spool).waiting()

    def send(self, *payloads):
        """Put messages where ingest reads: on the topic if Kafka is set, and else in the spool."""
        settings = load_settings()
        if settings.kafka is None:
            folder = self.spool / uuid.uuid4().hex
            folder.mkdir(parents=True)
            for number, payload in enumerate(payloads):
                (folder / f"{number:012}.otlp").write_bytes(payload)
            return
        ship(settings, once=True)  # which makes the topic
        producer = KafkaProducer(**client_options(settings))
        for payload in payloads:
            producer.send(settings.kafka_topic, payload, key=b"one partition").get(30)
        producer.close()

    def deliver(self):
        """Take all that was recorded into the store."""
        gputrail.flush()
        settings = load_settings()
        if settings.kafka:
            ship(settings, once=True)
        return ingest(settings, once=True)

    def stored(self, query, *params):
        """Query the store as it is. It stays open, since opening it is most of the cost."""
        if self.store not in self._opened:
            self._opened[self.store] = gputrail.Store(self.store)
        return self._opened[self.store].sql(query, list(params) or None).fetchall()

    def sql(self, query, *params):
        self.deliver()
        return self.stored(query, *params)

    def one(self, query, *params):
        (row,) = self.sql(query, *params)
        return row[0] if len(row) == 1 else row

    def paths(self):
        """How often each range's path occurs."""
        return dict(self.sql("select path, count(*) from spans where kind = 'range' group by 1"))

    def clean_up(self):
        for process in self._started:
            process.kill()
            process.wait()
            for pipe in (process.stdout, process.stderr):
                pipe.close()
        for held in [*self._sockets, *self._opened.values()]:
            held.close()
        Spool(self.spool).recover()  # so that no rings stay in /dev/shm
