"""The files and the program of docs/topologies.md."""

import json
import re

import pytest

from deploy.local_kafka import free_ports
from tests.producers.captures.topology.serving import ENGINE
from tests.support.manual import examples, path_with, shell, stand_in
from tests.support.workspace import GPUTRAIL

pytestmark = pytest.mark.heavy

WORKER = """
import os, sys, time
import gputrail

assert sys.argv[1:] == ["--rank", os.environ["CUDA_VISIBLE_DEVICES"]]
nvtx = gputrail.NvtxProfiler()
print("warmed up", flush=True)
for _ in range(3000):
    nvtx.push_range("solve"), time.sleep(0.05), nvtx.pop_range()
"""


@examples("topologies.md", file="vllm serve", program="capture_topology")
def test_the_engines_file_from_python(workspace, file, program):
    """vLLM needs a GPU, so stand_in_engine.py serves, and a request is the benchmark."""
    (port,) = free_ports(1)
    vllm = f"""
        if [ "$1" = bench ]; then
            exec curl -sf --noproxy '*' 127.0.0.1:{port}/generate -d '{{"label": "request"}}'
        fi
        exec python {ENGINE} vllm --journal journal --ranks "$4" "${{@:7}}"
    """
    (workspace.folder / "topology.toml").write_text(file.replacing({"8000": port}))
    path = path_with(stand_in(workspace, "vllm", vllm))
    printed = shell(workspace, f"python {workspace.script(program.text)}", PATH=path).stdout
    assert re.findall(r"(?m)^(\S+) server (\d) complete ", printed) == [
        (window, rank) for window in ("short-prompts", "long-prompts") for rank in "01"
    ]
    assert workspace.stored("select count(*) from spans where name = 'request'") == [(4,)]


@examples("topologies.md", file="rank_command")
def test_the_workers_file_under_nsight(nsight, workspace, file):
    (workspace.folder / "topology.toml").write_text(file.text)
    (workspace.folder / "worker.py").write_text(WORKER)
    command = [*GPUTRAIL, "capture", "--topology", "topology.toml", "--format", "json"]
    done = nsight.run(*command, PATH=path_with(nsight.profile[0].parent))
    assert [row["verdict"] for row in json.loads(done.stdout)] == ["complete"] * 2
    assert workspace.stored(
        "select distinct service, rank from spans where name = 'solve' order by rank"
    ) == [("solver", 0), ("solver", 1)]
