"""What the reports say of an imported trace, which is old, and cannot be asked to do more."""

from tests.support.traces import BASE_NS, event, import_traces, launch, memory, write


def test_the_reports_give_advice_that_fits_an_import(tmp_path, workspace, command):
    on_gpu, on_host = memory(120, 1024, 4096, 3072), memory(130, 16, 64, 16)
    on_gpu["args"]["Total Reserved"] = 1 << 20
    on_host["args"] |= {"Total Reserved": 0, "Device Type": 0, "Device Id": -1}
    events = [
        event("python_function", "threading.py(359): wait", 0, 1000, tid=11),
        event("cpu_op", "aten::mm", 100, 50),
        *launch(1, 110, "gemm", 120, 10),
        on_gpu,
        on_host,
    ]
    trace = {"traceEvents": events, "baseTimeNanoseconds": BASE_NS}
    import_traces(write(tmp_path / "old.json", trace))

    said = command("top", "--since", "15m").err
    assert "keeps its own times" in said
    assert "keeps its own times" not in command("runs", "--service", "typo").err
    assert "service 'imported', version 'old': 2025-07-0" in said
    assert "--kind range" in command("top").err
    assert command("top", "--kind", "span").err == ""

    said = command("timeline", "--steps").err
    assert ("ProfilerStep#N" in said, "gputrail.step()" in said) == (True, False)

    done = command("memory")
    assert [line.split()[:7] for line in done.out.splitlines()[2:4]] == [
        ["1", "registered", "3", "KiB", "3", "KiB", "1"],
        ["host", "registered", "16", "B", "16", "B", "-"],
    ]
    assert "for device 1, allocator 'registered': some memory was allocated before" in done.err
