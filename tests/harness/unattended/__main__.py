"""`make unattended`: three jobs side by side, with default settings, for 20 minutes."""

import argparse
import tempfile
from pathlib import Path

from gputrail.schemas import native
from tests.harness.unattended import jobs

HEARTBEATS_MB_A_DAY = 24 * 60 * 4096 / 2**20


def report_run(name, job, done):
    quarter = len(job.memory_mb) // 4
    quarters = [job.memory_mb[at * quarter : (at + 1) * quarter] for at in range(4)]
    peaks = [max(total for total, _ in part) for part in quarters]
    rests = [max(own for _, own in part) for part in quarters]
    print(f"{name}: {done}")
    print(f"  run's peak memory in each quarter: {', '.join(f'{mb:.0f}' for mb in peaks)} MB")
    print(f"  without its rounds: {', '.join(f'{mb:.0f}' for mb in rests)} MB")
    print(f"  the spool at its fullest: {job.most_spool_mb:.0f} MB", flush=True)
    return rests


def check_run(job, rests):
    """A round is a new process, so only what is held between rounds could grow."""
    jobs.check_run(job)
    assert rests[-1] < 1.05 * rests[0], "its memory grows"
    job.command("verify")


def report_days(job):
    """From the size of the last summaries, which are what it sends once an hour."""
    job.process.wait()
    batches = sorted(job.spools.glob("*/*/[0-9]*.otlp"))
    ended = batches[-1].stat().st_mtime
    last = [batch for batch in batches if batch.stat().st_mtime > ended - 2]
    hourly_mb = sum(batch.stat().st_size for batch in last) / 2**20
    room_mb = native.DEFAULT_SPOOL_BYTES / 2**20 - job.spool_mb("[0-9]*.otlp")
    days = room_mb / (24 * hourly_mb + HEARTBEATS_MB_A_DAY)
    job.command("ingest", "--once")
    print(f"GPU job with no reader: {jobs.check_gpu_job(job)}")
    print(f"  the spool at its fullest: {job.most_spool_mb:.0f} MB")
    print(f"  {hourly_mb:.2f} MB of totals an hour, and room for {room_mb:.0f}: {days:.0f} days")
    job.command("verify")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    seconds = parser.parse_args().minutes * 60
    with tempfile.TemporaryDirectory() as scratch:
        homes = [Path(scratch, name) for name in ("torch", "gpu", "unread")]
        for home in homes:
            home.mkdir()
        torch = jobs.start_torch_job(homes[0], seconds)
        gpu = jobs.start_gpu_job(homes[1], seconds)
        unread = jobs.start_gpu_job_with_no_reader(homes[2], seconds)
        jobs.watch(torch, gpu, unread)
        report_days(unread)
        rests = {
            torch: report_run("PyTorch on the CPU", torch, jobs.check_torch_job(torch)),
            gpu: report_run("GPU job", gpu, jobs.check_gpu_job(gpu)),
        }
        for job, resting_mb in rests.items():
            check_run(job, resting_mb)


if __name__ == "__main__":
    main()
