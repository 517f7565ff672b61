"""The faults and shapes of programs/faulty_job.py, for the tests and the benchmark."""

from tests.support.torch_env import PROGRAMS

# Each fault, and the reason that `gputrail hangs` must give for it.
REASONS = {
    "sleep": "stuck",
    "gil": "stuck",
    "SIGSTOP": "stopped",
    "SIGKILL": "dead",
    "skip": "skipped_collective",
    "size": "different_size",
}
SHAPES = {
    "3": {"WORLD_SIZE": "3", "FAULTY_RANK": "1"},
    "4": {"WORLD_SIZE": "4", "FAULTY_RANK": "0"},
    "4 with subgroups": {"WORLD_SIZE": "4", "FAULTY_RANK": "2", "SUBGROUPS": "1"},
}


def torchrun(python, ranks, *flags):
    command = [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *flags]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [*command, str(PROGRAMS / "faulty_job.py")]
