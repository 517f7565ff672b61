import signal
import sys
from pathlib import Path

import yaml

from deploy.local_kafka import free_ports
from gputrail.sinks.delta import store_exists
from tests.support.workspace import GPUTRAIL, wait_until

ROOT = Path(__file__).parents[1]


def test_the_compose_services_commands_work_together(kafka):
    """Without Docker: each command runs as a process, and sees only its own volumes."""
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    broker = services.pop("kafka")
    assert all(port.startswith("127.0.0.1:") for port in broker["ports"])
    for name, service in services.items():
        if "image" in service:
            continue  # tests/grafana has these
        listeners = broker["environment"]["KAFKA_ADVERTISED_LISTENERS"]
        assert f"://{service['environment']['GPUTRAIL_KAFKA']}," in listeners
        mounted = dict(reversed(volume.split(":")) for volume in service["volumes"])
        folders = {
            f"GPUTRAIL_{role.upper()}": str(kafka.folder / mounted.get(f"/data/{role}", name))
            for role in ("spool", "store")
        }
        kafka.start([*GPUTRAIL, *service["command"]], GPUTRAIL_HTTP_PORT="0", **folders)
    wait_until(lambda: store_exists(kafka.store))
    steps = "select execution_count from node_stats where name = 'train_step'"
    wait_until(lambda: kafka.stored(steps) == [(1000,)])


def test_make_kafkas_script_serves_until_it_is_stopped(broker, workspace):
    ports = free_ports(2)
    command = [
        sys.executable,
        ROOT / "deploy" / "local_kafka.py",
        "--data",
        workspace.folder / "kafka",
    ]
    command += ["--port", str(ports[0]), "--controller-port", str(ports[1])]
    process = workspace.start(command)
    address = process.stdout.readline().strip().rpartition("=")[2]
    assert address == f"127.0.0.1:{ports[0]}"
    workspace.cli("ship", "--once", "--kafka", address, "--kafka-timeout-seconds", 120)
    assert "cannot start Kafka" in workspace.run(command, expect=1).stderr
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM
