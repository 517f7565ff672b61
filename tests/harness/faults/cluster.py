"""Hosts with producers and a shipper each, a broker, and workers on one store."""

import itertools
import subprocess
import time
from contextlib import ExitStack, closing
from pathlib import Path

from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition

from deploy.local_kafka import Broker, free_ports
from gputrail.pipeline.kafka.topics import Admin
from gputrail.schemas.config.settings import load_settings
from gputrail.sinks.storage.delta import DeltaStore
from tests import ROOT
from tests.harness.faults.disks import MountedDisk, ShimDisk
from tests.harness.faults.processes import Daemon, Producer, start_fork_server
from tests.harness.faults.traps import VARIABLE, Traps

HOSTS, PRODUCERS_A_HOST, WORKERS, PARTITIONS = 2, 3, 3, 6

_BROKER = {
    "group.min.session.timeout.ms": 1000,
    # A killed broker cannot come back until its own session has ended.
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 4000,
}


class Cluster:
    def __init__(self, folder, *, store_bytes, mounts, without):
        self.folder = folder
        self.traps = Traps(folder / "traps")
        self.running, self.producers = [], []
        self.wanted = {("worker", None): WORKERS}
        for host in range(HOSTS):
            self.wanted |= {("shipper", host): 1, ("producer", host): PRODUCERS_A_HOST}
        self.problems = []
        self.store_full_at = self.no_new_producers_until = float("-inf")
        self._store_bytes, self._mounts, self._without = store_bytes, mounts, without
        self._started = {}
        self._numbers = itertools.count()

    def __enter__(self):
        for name in ("traps", "logs", "rings"):
            (self.folder / name).mkdir()
        shim = self.folder / "shim.so"
        source = Path(__file__).with_name("shim.cpp")
        subprocess.run(["c++", "-shared", "-fPIC", "-o", shim, source, "-ldl"], check=True)
        self._preloaded = {"LD_PRELOAD": str(shim), "PYTHONPATH": str(ROOT)}
        start_fork_server(self._preloaded)
        with ExitStack() as stack:
            self.store_disk = self._disk(stack, "store-disk", self._store_bytes)
            self.spool_disks = [self._disk(stack, f"host-{n}", 256 << 20) for n in range(HOSTS)]
            ports = dict(zip(["PLAINTEXT", "CONTROLLER"], free_ports(2), strict=True))
            self.broker = Broker(self.folder / "kafka", ports, _BROKER)
            stack.callback(self.broker.kill)
            self.broker.start()
            self.settings = load_settings(
                store=self.store_disk.folder / "store",
                kafka=self.broker.address(),
                kafka_partitions=PARTITIONS,
                kafka_timeout_seconds=60,
            )
            self.topic()
            self.store = DeltaStore.open_or_create(self.settings.store)
            stack.callback(self._kill_all)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _disk(self, stack, name, size_bytes):
        folder = self.folder / name
        disk = MountedDisk(folder, size_bytes) if self._mounts else ShimDisk(folder, self.traps)
        stack.callback(lambda: disk.close(keep=bool(self.problems)))
        return disk

    def _kill_all(self):
        for process in self.running:
            process.kill()
        while any(process.status is None for process in self.running):
            time.sleep(0.02)

    def spool(self, host):
        return self.spool_disks[host].folder / "spool"

    def free(self, role):
        """Those that run, and that no fault has taken."""
        return [p for p in self.running if p.role == role and not p.is_taken and p.status is None]

    def start(self, role, host=None, options=()):
        number = next(self._numbers)
        log = self.folder / "logs" / f"{role}-{number}.log"
        variables = {
            VARIABLE: str(self.traps.folder),
            "GPUTRAIL_KAFKA": self.broker.address(),
            "GPUTRAIL_KAFKA_TIMEOUT_SECONDS": "3",
            "GPUTRAIL_COMMIT_SECONDS": "0.7",
            "GPUTRAIL_STORE": str(self.settings.store),
            "GPUTRAIL_SPOOL": str(self.spool(host or 0)),
        }
        if role == "producer":
            variables |= self._preloaded | {
                "GPUTRAIL_RING_DIR": "spool" if host else str(self.folder / "rings"),
                "GPUTRAIL_EVENT_BUDGET": "300" if len(self.producers) % 4 == 3 else "0",
            }
            process = Producer(host, log, variables)
            self.producers.append(process)
        else:
            variables |= {"FAULT_RECOVERS": "1"} if role == "shipper" else {}
            process = Daemon(role, host, log, variables, self._without, options)
        self._started[process] = time.monotonic()
        self.running.append(process)
        return process

    def supervise(self):
        """Start anew what has ended, as systemd would, and note each end that has no excuse."""
        for process in [process for process in self.running if process.status is not None]:
            self.running.remove(process)
            said = process.said()
            if "Traceback" in said or not (process.is_taken or self._is_excused(process, said)):
                self.problems.append(
                    f"{process.log.stem} ended with status {process.status}, saying: {said[-1500:]}"
                )
        for (role, host), count in self.wanted.items():
            if role == "producer" and time.monotonic() < self.no_new_producers_until:
                continue
            for _ in range(count - sum((p.role, p.host) == (role, host) for p in self.running)):
                self.start(role, host)

    def _is_excused(self, process, said):
        """A deletion may end at a full store, and a daemon if no broker answers when it starts."""
        last_line = said.strip().rpartition("\n")[2]
        if process.role == "deleter" and (process.status == 0 or "gputrail runs" in last_line):
            return True  # it is done, or maintenance was quicker and it found nothing
        if process.status != 1:
            return False
        if "stopped with" in last_line:  # a shipper whose deadline fell in an outage
            return True
        if "No space left" in last_line and process.role == "deleter":
            return self.store_full_at >= self._started[process]
        return "Kafka at" in last_line and not self.traps.counts()[f"connected {process.pid}"]

    def topic(self):
        with closing(Admin(self.settings)) as admin:
            return admin.topic()

    def add_partition(self):
        count = len(self.topic().partitions) + 1
        with closing(KafkaAdminClient(bootstrap_servers=self.broker.address())) as admin:
            admin.create_partitions({self.settings.kafka_topic: count})

    def topic_ends(self):
        """Of the partitions with messages, by the keys of their positions in the store."""
        topic = self.topic()
        partitions = [TopicPartition(self.settings.kafka_topic, p) for p in topic.partitions]
        with closing(KafkaConsumer(bootstrap_servers=self.broker.address())) as consumer:
            ends = consumer.end_offsets(partitions)
        return {f"kafka/{topic.id}/{p.partition}": end for p, end in ends.items() if end}

    def positions(self, keys):
        self.store.refresh()
        return {key: self.store.position(key) or 0 for key in keys}
