import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import kubernetes_validate
import pytest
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
    wait_for_the_demo(kafka)


def wait_for_the_demo(workspace):
    wait_until(lambda: store_exists(workspace.store))
    steps = "select execution_count from node_stats where name = 'train_step'"
    wait_until(lambda: workspace.stored(steps) == [(1000,)])


def stop_cleanly(daemons):
    for daemon in daemons:
        daemon.terminate()
    assert [daemon.wait(60) for daemon in daemons] == [0] * len(daemons)


def manifests():
    files = sorted(ROOT.glob("deploy/kubernetes/*.yaml"))
    return [manifest for file in files for manifest in yaml.safe_load_all(file.read_text())]


def test_the_manifests_follow_kubernetes_schema():
    assert len(manifests()) == 5
    for manifest in manifests():
        kubernetes_validate.validate(manifest, "1.33", strict=True)


@pytest.mark.heavy
def test_the_pods_commands_work_together(kafka):
    """Without Kubernetes: each container is a process, and the job is the demo."""
    pods = [m["spec"]["template"]["spec"] for m in manifests() if "template" in m["spec"]]
    daemons = []
    for container in (c for pod in pods for c in pod.get("initContainers", []) + pod["containers"]):
        variables = {
            variable["name"]: variable["value"].replace("/data/gputrail", str(kafka.folder))
            for variable in container["env"]
        } | {"GPUTRAIL_HTTP_BIND": "127.0.0.1", "GPUTRAIL_HTTP_PORT": "0"}
        if "args" in container:
            daemons.append(kafka.start([*GPUTRAIL, *container["args"]], **variables))
        else:
            wait_until(lambda: (kafka.spool / "shipper.lock").exists())
            job = [*container["command"][1:-2], *GPUTRAIL, "demo", "--record-only"]
            kafka.cli(*job, **variables, GPUTRAIL_KAFKA="")
    wait_for_the_demo(kafka)
    stop_cleanly(daemons)


@pytest.mark.heavy
def test_the_systemd_units_are_sound_and_their_commands_work_together(kafka):
    if shutil.which("systemd-analyze") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("systemd is not installed")
    daemons = []
    for unit in sorted(ROOT.glob("deploy/systemd/*.service")):
        text = unit.read_text().replace("/opt/gputrail/bin/gputrail", shlex.join(GPUTRAIL))
        copy = kafka.folder / unit.name.replace("@", "@root")
        copy.write_text(text)
        assert copy.name not in kafka.run(["systemd-analyze", "verify", copy]).stderr
        (command,) = [line[10:] for line in text.splitlines() if line.startswith("ExecStart=")]
        own = {"GPUTRAIL_SPOOL": str(kafka.folder / "received")} if "SPOOL" in text else {}
        daemons.append(kafka.start(shlex.split(command), GPUTRAIL_HTTP_PORT="0", **own))
    kafka.cli("demo", "--record-only")
    wait_for_the_demo(kafka)
    stop_cleanly(daemons)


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
