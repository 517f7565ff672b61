"""`make unattended`, for long enough that `run` has to ingest while its job goes on."""

import pytest

from tests.harness.unattended import jobs


@pytest.mark.heavy
def test_unmodified_jobs_under_a_bare_run_have_exact_totals(tmp_path):
    for name in ("torch", "gpu"):
        (tmp_path / name).mkdir()
    torch = jobs.start_torch_job(tmp_path / "torch", 30)
    gpu = jobs.start_gpu_job(tmp_path / "gpu", 40)
    jobs.watch(torch, gpu)
    jobs.check_torch_job(torch), jobs.check_gpu_job(gpu)
    jobs.check_run(torch), jobs.check_run(gpu)
    arrivals = "select max(arrived_ns) - min(arrived_ns) from _batches"
    assert gpu.stored(arrivals)[0][0] > 15e9
