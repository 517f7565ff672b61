"""Fuzzes the OTLP decoder and ring recovery under AddressSanitizer and UBSan: docs/fuzzing.md."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from tests import ROOT
from tests.harness.fuzz import seeds
from tests.support.environments import environment

HERE = Path(__file__).parent
BUILD = ROOT / "build" / "fuzz"
TARGETS = "decoder", "recovery"
LIMITS = "-max_len=8192", "-timeout=10", "-malloc_limit_mb=64", "-rss_limit_mb=2048"

# A run that does not get into these has tested little, whatever it found.
MUST_REACH = {
    "decoder": ["decoder.cpp", "summary.cpp", "json.cpp"],
    "recovery": [
        "assembler.cpp",
        "thread_table.cpp",
        "launch_correlator.cpp",
        "captures.cpp",
        "folding.cpp",
    ],
}


def clang():
    def commands(folder):
        if not shutil.which("micromamba"):
            sys.exit("Fuzzing fetches clang with micromamba, which this machine lacks.")
        create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge"]
        return [[*create, "--prefix", folder, "clangxx", "compiler-rt", "llvm-tools"]]

    return environment("clang", commands) / "bin"


def build(variables):
    configure = ["-S", HERE, "-B", BUILD, "-GNinja", "-DCMAKE_CXX_COMPILER=clang++"]
    for command in (configure, ["--build", BUILD]):
        subprocess.run(["cmake", *command], env=variables, check=True)


def write_seeds():
    with tempfile.TemporaryDirectory() as folder:
        made = seeds.record(Path(folder))
    made["decoder"] |= seeds.foreign_messages()
    for target, inputs in made.items():
        (BUILD / "corpus" / target).mkdir(parents=True, exist_ok=True)
        for name, content in inputs.items():
            (BUILD / "corpus" / target / name).write_bytes(content)


def coverage(log):
    """The edges reached and the edges in all, by file, over the functions that were entered."""
    files = defaultdict(lambda: [0, 0])
    for reached, edges, file in re.findall(
        r"(?m)^COVERED_FUNC: hits: \d+ edges: (\d+)/(\d+) .* \S*/native/[\w/]+/(\w+\.cpp):\d+$", log
    ):
        files[file][0] += int(reached)
        files[file][1] += int(edges)
    return dict(sorted(files.items()))


def fuzz(target, minutes, variables):
    """Whether it ran its time and found nothing."""
    log, kept = BUILD / f"{target}.log", HERE / "findings" / target
    command = [BUILD / target, BUILD / "corpus" / target, *[kept] * kept.exists(), *LIMITS]
    command += [f"-max_total_time={max(round(60 * minutes), 1)}"]
    command += ["-entropic_scale_per_exec_time=1"]  # or deep nests would take most of the time
    command += [f"-artifact_prefix={BUILD}/{target}-", "-print_final_stats=1", "-print_coverage=1"]
    print(f"Fuzzing the {target} for {minutes:g} minutes; see {log}", flush=True)
    cpu_before = sum(os.times()[2:4])
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=memory) as spool, log.open("w") as output:
        done = subprocess.run(command, env=variables | {"FUZZ_SPOOL": spool}, stderr=output)

    text = log.read_text(errors="replace")
    if done.returncode != 0:
        print(*text.partition("\nCOVERAGE:")[0].splitlines()[-60:], sep="\n")
        print(f"Once it is fixed, keep the input in {kept}.")
        return False
    runs, edges, corpus = re.search(r"#(\d+)\s+DONE +cov: (\d+) .* corp: (\d+)", text).groups()
    cpu_seconds = sum(os.times()[2:4]) - cpu_before
    print(f"{target}: no findings in {int(runs):,} runs and {cpu_seconds:.0f} s of CPU time")
    print(f"  {corpus} inputs reach {edges} edges. In the functions that they enter:")
    files = coverage(text)
    for file, (reached, total) in files.items():
        print(f"  {file:24}{reached:5} of {total} edges")
    if missed := [file for file in MUST_REACH[target] if file not in files]:
        print("It never reached", *missed)
    return not missed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.harness.fuzz", description=__doc__)
    parser.add_argument("--target", choices=TARGETS, help="only this one")
    parser.add_argument("--minutes", type=float, default=10, help="for each target (default 10)")
    arguments = parser.parse_args()
    variables = os.environ | {
        "PATH": f"{clang()}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "ASAN_OPTIONS": "malloc_context_size=0:quarantine_size_mb=32",  # for speed
        "UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1",
    }
    build(variables)
    write_seeds()
    targets = [arguments.target] if arguments.target else TARGETS
    passed = [fuzz(target, arguments.minutes, variables) for target in targets]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
