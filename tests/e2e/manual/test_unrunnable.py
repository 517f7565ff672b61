"""The blocks that no test runs as they stand. What can be checked of each is checked here.

README.md        make demo, make test   `make test` would run itself; test_install.py runs the demo
faults.md        make faults            takes minutes; tests/harness/faults runs a short form
fuzzing.md       make fuzz              takes 20 minutes
grafana.md       docker compose         needs Docker; test_deploy.py runs the services' commands
deployment.md    docker compose         the same
deployment.md    systemctl              needs root and systemd; test_deploy.py runs the units
architecture.md  the map of folders     is no program
formats.md       the spool's files      is no program
"""

import argparse
import re
import runpy
import shlex
import stat
import sys

import pytest
import yaml

from tests import ROOT
from tests.support.manual import examples, shell, stand_in


def recipes(workspace, example):
    """The last command that make would run for each line."""
    for line in example.text.splitlines():
        make, *arguments = shlex.split(line, comments=True)
        dry_run = [make, "--dry-run", "--no-print-directory", "-C", ROOT, *arguments]
        yield shlex.split(workspace.run(dry_run, MAKEFLAGS="").stdout.splitlines()[-1])


@examples("README.md", commands="make demo")
def test_the_first_targets_exist(workspace, commands):
    demo, test = map(" ".join, recipes(workspace, commands))
    assert demo.endswith("gputrail demo")
    assert "pytest" in test


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
@examples("faults.md", faults="make faults")
@examples("fuzzing.md", fuzz="make fuzz")
def test_the_long_checks_take_their_flags(workspace, monkeypatch, faults, fuzz):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        parse(parser)
        sys.exit("parsed")

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    for _, _, module, *flags in [*recipes(workspace, faults), *recipes(workspace, fuzz)]:
        monkeypatch.setattr(sys, "argv", [module, *flags])
        with pytest.raises(SystemExit, match="parsed"):
            runpy.run_module(module, run_name="__main__")


@examples("grafana.md", grafana="docker compose")
@examples("deployment.md", pipeline="docker compose")
def test_compose_gets_a_private_token_and_has_the_service(workspace, grafana, pipeline):
    assert pipeline.text.startswith(grafana.text)
    compose = (ROOT / "docker-compose.yml").read_text()
    docker = stand_in(workspace, "docker", 'echo "$*" >> calls\n[ "$2" != exec ] || "${@:4}"')
    workspace.python("gputrail.start()\nwith gputrail.range('seen'): pass")
    assert "seen" in shell(workspace, pipeline.replacing({"docker ": f"{docker}/docker "})).stdout

    secrets = workspace.folder / ".env"
    assert stat.S_IMODE(secrets.stat().st_mode) == 0o600
    assert re.fullmatch(r"(\w+)=[0-9a-f]{48}\n", secrets.read_text())[1] in compose
    (service,) = re.findall(r"compose exec (\S+)", (workspace.folder / "calls").read_text())
    assert service in yaml.safe_load(compose)["services"]


@examples("deployment.md", commands="systemctl")
def test_the_units_exist_and_look_where_things_are_installed(workspace, commands):
    workspace.run(["bash", "-n", "-c", commands.text])
    units = {unit.stem: unit.read_text() for unit in ROOT.glob("deploy/systemd/*.service")}
    assert set(re.findall(r"gputrail-[a-z]+@?", commands.text)) == set(units)
    environment = re.search(r"-m venv (\S+)", commands.text)[1]
    settings = re.search(r"(?m)^install .* (\S+)$", commands.text)[1]
    for unit in units.values():
        assert f"ExecStart={environment}/bin/gputrail " in unit
        assert re.search(f"(?m)^EnvironmentFile=-?{settings}$", unit)


@examples("architecture.md", folders="recorder/")
def test_the_map_has_each_folder_of_the_source_and_no_other(folders):
    on_map, parents = set(), []
    for line in folders.text.splitlines():
        depth = (len(line) - len(line.lstrip())) // 2
        names, description = line[:25].split(), line[25:]
        parents[depth:] = [names[0]]
        on_map |= {"".join(parents[:-1]) + name for name in names}
        inside = ["".join(parents) + name for name in re.findall(r"\w+/", description)]
        on_map |= {path for path in inside if (ROOT / path).exists()}
    assert [path for path in on_map if not (ROOT / path).exists()] == []
    for top in ("native", "producers", "pipeline", "sinks"):
        found = {f"{top}/{file.parent.name}/" for file in ROOT.glob(f"{top}/[a-z]*/*")}
        assert found <= on_map


@examples("formats.md", listing="reader.lock")
def test_a_spool_holds_only_what_is_listed(recording, listing):
    names = [name for line in listing.text.splitlines() for name in line[:28].split()]
    listed = "|".join(re.sub(r"<\w+>", "[^/]+", name.rstrip(",/")) for name in names)
    recording.deliver()
    recording.python("gputrail.start(); gputrail.mark('waiting')")
    files = [path for path in recording.spool.rglob("*") if not path.is_dir()]
    found = [str(path.relative_to(recording.spool)) for path in files]
    assert any(name.endswith(".otlp") for name in found)
    assert [name for name in found if not re.fullmatch(listed, name)] == []
