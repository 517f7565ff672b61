WAIT = """
    import glob
    def spooled(text):
        gputrail.flush()
        files = glob.glob(os.environ["GPUTRAIL_SPOOL"] + "/*/*.otlp")
        return any(text in open(file, "rb").read() for file in files)
    def wait_for(text):
        while not spooled(text):
            time.sleep(0.1)
"""


def test_the_devices_in_use_are_read_and_what_one_does_not_answer_is_null(workspace, on_gpu):
    on_gpu(
        WAIT
        + """
    wait_for(b"GPU-a0a1")
    assert not spooled(b"GPU-b0b1")
    gpu.initialise(1)
    wait_for(b"GPU-b0b1")
    """
    )
    first, second = workspace.sql(
        "select distinct * exclude (time_ns, service, version, host, rank, process, capture_id)"
        " from device_readings order by device"
    )
    assert first[:3] == (0, "GPU-a0a1a2a3-a4a5-a6a7-a8a9-aaabacadaeaf", "Stand-in GPU")
    assert first[3:] == (
        97,
        41,
        60 << 30,
        80 << 30,
        652.5,
        700,
        71,
        1755,
        2619,
        ["power_cap", "hw_thermal"],
    )
    assert second == (1, "GPU-b0b1b2b3-b4b5-b6b7-b8b9-babbbcbdbebf", "Stand-in GPU", *[None] * 10)
    assert workspace.stored("select 'nvml' in sources from processes") == [(True,)]
    assert workspace.stored("from node_stats") == []


def test_a_refusal_is_in_processes(workspace, on_gpu):
    on_gpu(WAIT + "    wait_for(b'nvmlInit')", STAND_IN_REFUSES="1")
    assert "version mismatch" in workspace.one("select sources_off->>'nvml' from processes")
    assert workspace.stored("from device_readings") == []
