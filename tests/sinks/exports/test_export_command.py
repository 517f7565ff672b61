import os
import pty
import resource
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

import gputrail
from gputrail.schemas.errors import ExportError, QueryError
from gputrail.sinks.exports import parquet
from gputrail.sinks.exports.output import new_folder, write_file
from tests.sinks.exports.samples import event, store_events
from tests.support.otlp import spans_of
from tests.support.traces import import_traces, pytorch_trace, write
from tests.support.workspace import GPUTRAIL

FORMATS = "perfetto", "otlp", "pprof", "folded", "parquet"


@pytest.fixture
def filled(workspace):
    store_events(workspace, *(event("step", 10**9 * n, 10, step=n) for n in range(1000)))
    return workspace


def drafts(folder):
    return list(folder.glob(".gputrail-export-*"))


@pytest.mark.parametrize("form", FORMATS)
def test_an_empty_selection_is_explained_and_leaves_nothing(filled, export, tmp_path, form):
    with pytest.raises(ExportError, match=r"matches, so nothing was written.*from processes"):
        export(form, "out", "--service", "it's not here")
    assert not (tmp_path / "out").exists()
    assert drafts(tmp_path) == []


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.heavy
def test_losses_are_warned_of(command, tmp_path, form):
    file = write(tmp_path / "cut.json", pytorch_trace())
    file.write_text(file.read_text()[:-300])
    import_traces(file)
    assert "(cut_off)" in command("export", form, "-o", tmp_path / "out").err


@pytest.mark.heavy
def test_each_filter_chooses(workspace, export):
    labels = {"service_name": "s", "service_version": "v", "host_name": "h", "gputrail_rank": 1}
    for label, value in labels.items():
        store_events(workspace, event(label, 0, 1), **{label: value})
    store_events(
        workspace, event("early", -(10**9), 2 * 10**9, step=4), event("late", 10**9, 1, step=6)
    )
    for flags, name in {
        "--service s": "service_name",
        "--version v": "service_version",
        "--host h": "host_name",
        "--rank 1": "gputrail_rank",
        "--until 2027-01-15T08:00:00Z": "early",
        "--since 2027-01-15T08:00:01Z": "late",
        "--steps 5-6": "late",
    }.items():
        chosen = spans_of(export("otlp", "out", *flags.split()).read_bytes())
        assert [span.name for span in chosen] == [name]


def test_bad_flags_are_explained(filled, export):
    for steps in ("5-4", "-1", "x", "1-", "9" * 30):
        with pytest.raises(ExportError, match="is no range of steps"):
            export("perfetto", "out", "--steps", steps)
    with pytest.raises(QueryError, match="--since must be before"):
        export("folded", "out", "--since", "1h", "--until", "2h")
    with pytest.raises(ExportError, match="No such file"):
        export("folded", "missing/out")
    with pytest.raises(ExportError, match="is a folder"):
        export("folded", ".")


def test_no_store_or_spool_is_written_into(filled, export, tmp_path):
    data = next(filled.store.glob("**/*.parquet"))
    before = data.read_bytes()
    (tmp_path / "link").symlink_to(data)
    for form, name, *flags in [
        ("otlp", data),
        ("otlp", "link"),
        ("parquet", "store/new"),
        ("folded", "spool/format"),
        ("folded", data, "--store", tmp_path / "another"),
    ]:
        with pytest.raises(ExportError, match="is part of the store or spool"):
            export(form, name, *flags)
    assert data.read_bytes() == before


@pytest.mark.heavy
def test_a_full_disk_leaves_the_old_file(filled, tmp_path):
    (tmp_path / "out").write_text("old")
    done = subprocess.run(
        [*GPUTRAIL, "export", "perfetto", "-o", tmp_path / "out"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (
        1,
        f"gputrail: {tmp_path}/out was not written: File too large.\n",
    )
    assert ((tmp_path / "out").read_text(), drafts(tmp_path)) == ("old", [])


def test_an_interrupted_export_leaves_nothing(tmp_path):
    def chunks():
        yield b"half"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_file(tmp_path / "out.gz", chunks())
    assert list(tmp_path.iterdir()) == []


def test_a_descriptor_that_appends_keeps_what_its_file_had(tmp_path):
    (tmp_path / "all").write_text("earlier\n")
    with (tmp_path / "all").open("a") as file:
        (tmp_path / "stdout").symlink_to(f"/proc/self/fd/{file.fileno()}")  # as /dev/stdout is
        write_file(tmp_path / "stdout", [b"one\n"])
        write_file(Path(f"/dev/fd/{file.fileno()}"), [b"two\n"])
    assert (tmp_path / "all").read_text() == "earlier\none\ntwo\n"


def test_an_empty_folder_is_filled_and_not_replaced(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(KeyboardInterrupt), new_folder(Path()) as folder:  # noqa: PT012
        (folder / "half").touch()
        raise KeyboardInterrupt
    with new_folder(Path()) as folder:
        (folder / "whole").touch()
    assert os.listdir() == ["whole"]


@pytest.mark.parametrize("nohup", [False, True])
def test_a_hang_up_leaves_nothing_unless_it_is_ignored(
    filled, export, tmp_path, monkeypatch, nohup
):
    monkeypatch.setattr(parquet, "parquet", lambda *_: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else lambda *_: None)
    try:
        with suppress(SystemExit):
            export("parquet", "out")
    finally:
        signal.signal(signal.SIGHUP, before)
    assert ((tmp_path / "out").exists(), drafts(tmp_path)) == (nohup, [])


@pytest.mark.heavy
def test_binary_goes_to_a_pipe_and_not_to_a_terminal(filled):
    command = [*GPUTRAIL, "export", "otlp", "--steps", "0-9"]
    piped = subprocess.run([*command, "-o", "/dev/stdout"], capture_output=True, check=True)
    assert len(spans_of(piped.stdout)) == 10
    ours, terminal = pty.openpty()
    done = subprocess.run(command, stdout=terminal, stderr=subprocess.PIPE, text=True)
    os.close(terminal), os.close(ours)
    assert done.returncode == 1
    assert "name a file with -o" in done.stderr


def test_an_export_does_not_see_what_arrives_meanwhile(filled):
    with gputrail.Store(filled.store) as store:
        store.freeze()
        store_events(filled, event("late", 0, 1))
        assert store.sql("select count(*) from spans").fetchall() == [(1000,)]
