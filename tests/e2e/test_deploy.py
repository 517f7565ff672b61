import re
import shlex
import shutil
import signal
import sys

import kubernetes_validate
import pytest
import yaml

from deploy.local_kafka import Broker, free_ports
from gputrail.sinks.storage.delta_reader import store_exists
from tests import ROOT
from tests.support.manual import examples, shell
from tests.support.missing import missing
from tests.support.server import Server
from tests.support.workspace import GPUTRAIL, wait_until

TOKEN = "0123456789abcdef"


def compose_file():
    text = (ROOT / "docker-compose.yml").read_text()
    return yaml.safe_load(re.sub(r"\$\{GPUTRAIL_HTTP_TOKEN.*?\}", TOKEN, text))


@pytest.fixture
def compose_broker(broker, workspace):
    """A real broker with the listeners and logins of Compose's, on free ports of 127.0.0.1.

    Its `moved` has the address that stands for each port in the file.
    """
    variables = compose_file()["services"]["kafka"]["environment"]
    ports = re.findall(r":(\d+)", variables["KAFKA_LISTENERS"])
    free = dict(zip(ports, free_ports(len(ports)), strict=True))
    moved = {port: f"127.0.0.1:{free[port]}" for port in ports}
    properties = {
        name.removeprefix("KAFKA_").lower().replace("_", "."): re.sub(
            r"[\w.]*:(\d+)", lambda found: moved[found[1]], str(value)
        )
        for name, value in variables.items()
        if name != "KAFKA_LOG_DIRS"
    }
    unused = {"PLAINTEXT": 0, "CONTROLLER": 0}  # the properties take their place
    started = Broker(workspace.folder / "broker", unused, properties)
    started.moved = moved
    started.start()
    yield started
    started.stop()


@pytest.mark.heavy
@examples("deployment.md", own_job="SASL_PLAINTEXT")
def test_the_compose_services_commands_work_together(workspace, compose_broker, own_job):
    """Without Docker: each command runs as a process, and sees only its own volumes."""
    for name, service in compose_file()["services"].items():
        if "image" in service:
            continue  # tests/sinks/exports/grafana has these
        mounted = dict(reversed(volume.split(":")) for volume in service["volumes"])
        variables = service["environment"] | {
            f"GPUTRAIL_{role.upper()}": str(workspace.folder / mounted.get(f"/data/{role}", name))
            for role in ("spool", "store")
        }
        variables["GPUTRAIL_KAFKA"] = compose_broker.moved[variables["GPUTRAIL_KAFKA"][6:]]
        variables |= {"GPUTRAIL_HTTP_BIND": "127.0.0.1", "GPUTRAIL_HTTP_PORT": "0"}
        workspace.start([*GPUTRAIL, *service["command"]], **variables)
    wait_for_the_demo(workspace)

    (workspace.folder / ".env").write_text(f"GPUTRAIL_HTTP_TOKEN={TOKEN}\n")
    (workspace.folder / "train.py").write_text("import gputrail\ngputrail.mark('own')")
    on_the_host = {"GPUTRAIL_SPOOL": str(workspace.folder / "host")}
    published = compose_broker.moved["9092"]
    shell(workspace, own_job.replacing({"127.0.0.1:9092": published}), **on_the_host)
    wait_until(lambda: workspace.stored("from spans where name = 'own'"))
    no_login = "--kafka", published, "--kafka-timeout-seconds", 2
    workspace.cli("ingest", "--once", *no_login, expect=1)


def test_each_compose_port_that_the_host_can_reach_asks_for_a_login():
    file = compose_file()
    services = file["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert ports == [f"127.0.0.1:{port}:{port}" for port in (9092, 4318, 3000)]

    kafka, serve, grafana = (services[n]["environment"] for n in ("kafka", "serve", "grafana"))
    protocols = dict(re.findall(r"(\w+):(\w+)", kafka["KAFKA_LISTENER_SECURITY_PROTOCOL_MAP"]))
    for name, host in re.findall(r"(\w+)://([\w.]*)", kafka["KAFKA_LISTENERS"]):
        assert host == "localhost" or protocols[name].startswith("SASL"), name
    assert serve["GPUTRAIL_HTTP_TOKEN"] == grafana["GF_SECURITY_ADMIN_PASSWORD"] == TOKEN
    assert grafana["GF_AUTH_ANONYMOUS_ENABLED"] == "false"

    (network,) = services["prometheus"]["networks"]
    assert file["networks"][network] == {
        "internal": True,
        "driver_opts": {"com.docker.network.bridge.inhibit_ipv4": "true"},
    }
    sharing = {name for name, each in services.items() if network in each.get("networks", [])}
    assert sharing == {"prometheus", "serve", "grafana"}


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


def containers():
    pods = [m["spec"]["template"]["spec"] for m in manifests() if "template" in m["spec"]]
    return {c["name"]: c for pod in pods for c in pod.get("initContainers", []) + pod["containers"]}


def variables_of(container, workspace):
    """As the kubelet would give them in the namespace `team`, but for loopback and a free port."""
    variables = {}
    for each in container["env"]:
        if "valueFrom" in each:
            assert each["valueFrom"] == {"fieldRef": {"fieldPath": "metadata.namespace"}}
        value = re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], each.get("value", "team"))
        variables[each["name"]] = value.replace("/data/gputrail", str(workspace.folder))
    return variables | {"GPUTRAIL_HTTP_BIND": "127.0.0.1", "GPUTRAIL_HTTP_PORT": "0"}


def test_the_server_answers_to_each_name_of_its_service(workspace):
    server = Server(workspace, **variables_of(containers()["serve"], workspace))
    (name,) = [each["metadata"]["name"] for each in manifests() if each["kind"] == "Service"]
    ends = "", ".team", ".team.svc", ".team.svc.cluster.local", ".team.svc.cluster.local.", ".other"
    statuses = [server.get("/", {"Host": f"{name}{end}:4318"}).status for end in ends]
    assert statuses == [200] * 5 + [403]


def test_only_the_workers_and_the_server_get_the_secret_with_the_buckets_keys():
    manual = (ROOT / "docs" / "deployment.md").read_text()
    secret = re.search(r"`AWS_` variables in \w+ secret `(\S+)`", manual)[1]
    given = [
        name
        for name, container in containers().items()
        if secret in [source["secretRef"]["name"] for source in container.get("envFrom", [])]
    ]
    assert given == ["ingest", "serve"]


@pytest.mark.heavy
def test_the_pods_commands_work_together(kafka):
    """Without Kubernetes: each container is a process, and the job is the demo."""
    daemons = []
    for container in containers().values():
        variables = variables_of(container, kafka)
        if "args" in container:
            daemons.append(kafka.start([*GPUTRAIL, *container["args"]], **variables))
        else:
            wait_until(lambda: (kafka.spool / "destination").exists())
            job = [*container["command"][1:-2], *GPUTRAIL, "demo", "--record-only"]
            kafka.cli(*job, **variables, GPUTRAIL_KAFKA="")
    wait_for_the_demo(kafka)
    stop_cleanly(daemons)


@pytest.mark.heavy
def test_the_systemd_units_are_sound_and_their_commands_work_together(kafka):
    if shutil.which("systemd-analyze") is None:
        missing("systemd is not installed")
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


@pytest.mark.heavy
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
