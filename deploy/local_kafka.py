"""Apache Kafka in KRaft mode on 127.0.0.1: one broker for `make kafka`, and more for the tests.

It needs Java 17 and Maven, and only Python's standard library.
"""

import argparse
import base64
import hashlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

HOST = "127.0.0.1"
BUILD = Path(__file__).resolve().parents[1] / "build" / "kafka"
POM = Path(__file__).with_name("kafka") / "pom.xml"
START_SECONDS = 120

# Kafka's own defaults are for three brokers or more.
_ALONE = {
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    "share.coordinator.state.topic.replication.factor": 1,
    "share.coordinator.state.topic.min.isr": 1,
    "group.initial.rebalance.delay.ms": 0,
}


class KafkaUnavailable(Exception):
    pass


def missing_tool() -> str | None:
    """Why a broker cannot run on this machine, if it cannot."""
    if shutil.which("java") is None:
        return "Kafka needs Java 17 or later (Debian: apt-get install default-jre-headless)"
    said = subprocess.run(["java", "-version"], capture_output=True, text=True).stderr
    if (version := re.search(r'version "(\d+)', said)) and int(version[1]) < 17:
        return f"Kafka needs Java 17 or later, and `java` is {version[1]}"
    if not _jar_folder().exists() and shutil.which("mvn") is None:
        return "fetching Kafka needs Maven (Debian: apt-get install maven)"
    return None


def _jar_folder() -> Path:
    return BUILD / f"jars-{hashlib.sha256(POM.read_bytes()).hexdigest()[:12]}"


def fetch_jars() -> Path:
    jars = _jar_folder()
    if not jars.exists():
        print("Fetching Kafka with Maven...", file=sys.stderr)
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
            pom = shutil.copy(POM, scratch)
            goal = ["dependency:copy-dependencies", "-DincludeScope=runtime"]
            _run(["mvn", "-B", "-q", "-f", str(pom), *goal, f"-DoutputDirectory={scratch}/jars"])
            with suppress(OSError):  # another run was quicker
                Path(scratch, "jars").rename(jars)
    return jars


def _run(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        raise KafkaUnavailable(f"{command[0]} failed:\n{(done.stdout + done.stderr)[-3000:]}")


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server((HOST, 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def _new_cluster_id() -> str:
    return base64.urlsafe_b64encode(b"\0" + uuid.uuid4().bytes[1:]).decode().rstrip("=")


class Broker:
    """Its data stays in `folder`, so it can be stopped and started again."""

    def __init__(
        self,
        folder: Path,
        ports: Mapping[str, int],
        properties: Mapping[str, object] | None = None,
        format_options: Sequence[str] = (),
        cluster_id: str | None = None,
    ) -> None:
        """`ports` has one for each security protocol, and always PLAINTEXT and CONTROLLER.

        With no `cluster_id` it is a cluster by itself.
        """
        self.ports = ports
        self.log = folder / "broker.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._java = ["java", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
        self._java += ["-Djava.net.preferIPv4Stack=true", "-cp", f"{fetch_jars()}/*"]
        self._java += ["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
        self._java += ["-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info"]

        listeners = {name: f"{name}://{HOST}:{port}" for name, port in ports.items()}
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{HOST}:{ports['CONTROLLER']}",
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "PLAINTEXT",
            "listeners": ",".join(listeners.values()),
            "advertised.listeners": ",".join(listeners.values()),
            "listener.security.protocol.map": ",".join(
                f"{name}:{'PLAINTEXT' if name == 'CONTROLLER' else name}" for name in ports
            ),
            "log.dirs": str(folder / "data")
            .encode("unicode_escape")
            .decode()
            .replace("\\x", "\\u00"),
            **({} if cluster_id else _ALONE),
            **(properties or {}),
        }
        folder.mkdir(parents=True, exist_ok=True)
        config = folder / "server.properties"
        config.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        self.command = [*self._java, "kafka.Kafka", str(config)]
        if not (folder / "data" / "meta.properties").exists():
            tool = [*self._java, "kafka.tools.StorageTool", "format"]
            _run([*tool, "-t", cluster_id or _new_cluster_id(), "-c", str(config), *format_options])

    def address(self, protocol: str = "PLAINTEXT") -> str:
        return f"{HOST}:{self.ports[protocol]}"

    def start(self) -> None:
        """Start it in the background, and wait until it serves."""
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(self.command, stdout=log, stderr=subprocess.STDOUT)
        deadline = time.monotonic() + START_SECONDS
        while "Kafka Server started" not in (said := self.log.read_text(errors="replace")):
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise KafkaUnavailable(f"the broker did not start:\n{said[-3000:]}")
            time.sleep(0.1)

    def stop(self) -> None:
        if self._process is not None:
            self._process.terminate()
            try:
                self._process.wait(30)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()
            self._process = None

    def send_signal(self, number: int) -> None:
        if self._process is not None:
            self._process.send_signal(number)

    def kill(self) -> None:
        """As in a crash."""
        self.send_signal(signal.SIGKILL)
        self.stop()


def start_cluster(folder: Path, size: int = 3) -> dict[int, Broker]:
    """Brokers with Kafka's default settings, by their ids. Each is a controller too."""
    free, cluster_id = iter(free_ports(2 * size)), _new_cluster_id()
    ports = {n: {"PLAINTEXT": next(free), "CONTROLLER": next(free)} for n in range(1, size + 1)}
    voters = ",".join(f"{node}@{HOST}:{own['CONTROLLER']}" for node, own in ports.items())
    brokers: dict[int, Broker] = {}

    def start(node: int) -> None:
        properties = {"node.id": node, "controller.quorum.voters": voters}
        brokers[node] = Broker(folder / str(node), ports[node], properties, (), cluster_id)
        brokers[node].start()

    try:
        with ThreadPoolExecutor(size) as together:  # none serves until most are up
            list(together.map(start, ports))
    except BaseException:
        for broker in brokers.values():
            broker.kill()
        raise
    return dict(sorted(brokers.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=9092)
    parser.add_argument("--controller-port", type=int, default=9093)
    parser.add_argument("--data", type=Path, default=BUILD / "broker", help="where topics are kept")
    options = parser.parse_args()
    ports = {"PLAINTEXT": options.port, "CONTROLLER": options.controller_port}
    if reason := missing_tool():
        sys.exit(reason)
    try:
        for port in ports.values():
            socket.create_server((HOST, port)).close()
        broker = Broker(options.data.absolute(), ports)
    except (OSError, KafkaUnavailable) as error:
        sys.exit(f"cannot start Kafka: {error}")
    print(f"Starting Kafka; Ctrl-C stops it. Use it with: export GPUTRAIL_KAFKA={broker.address()}")
    sys.stdout.flush()
    os.execvp(broker.command[0], broker.command)


if __name__ == "__main__":
    main()
