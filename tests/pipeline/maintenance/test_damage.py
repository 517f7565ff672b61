import grp
import os
import shutil
import stat
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gputrail.pipeline.maintenance.maintainer import STEADY, Maintainer
from gputrail.pipeline.maintenance.verify import verify
from gputrail.schemas import native
from gputrail.schemas.errors import StoreError
from gputrail.schemas.store.rows import WINDOW_NS, RowKind
from gputrail.sinks.storage import damage, delta_log
from gputrail.sinks.storage.backends import modes
from gputrail.sinks.storage.delta import Advance, DeltaStore
from gputrail.sinks.storage.staging import Staging
from tests.support import otlp
from tests.support.fleet import Recorder


def flip_a_bit(file):
    """In a page's data, where only its checksum can tell."""
    column = pq.read_metadata(file.path).row_group(0).column(0)
    content = bytearray(file.path.read_bytes())
    content[column.data_page_offset - 1] ^= 1
    file.path.write_bytes(content)


def cut_short(file):
    file.path.write_bytes(file.path.read_bytes()[:100])


@pytest.mark.parametrize(
    ("kind", "spoil"), [("spans", flip_a_bit), ("rollups", cut_short), ("batches", flip_a_bit)]
)
def test_a_damaged_file_is_named_and_kept_and_the_rest_is_read(history, caplog, kind, spoil):
    history.run(Recorder(), commits=3)
    spoil(file := history.files(kind)[1])
    content = file.path.read_bytes()
    assert [found.path for found in history.faults()] == [str(file.path)]
    assert history.maintain().set_aside == 1
    assert file.path.name in caplog.text
    history.wait(days=2), history.maintain()
    assert [kept.read_bytes() for kept in history.folder.glob("_damaged/*")] == [content]
    assert history.sql("select reason, batches from losses where stage = 'store'") == [
        ("damaged_file", 1)
    ]
    assert history.sql("select origin from rejected") == [(file.relative,)]
    assert history.sql("select count(*) from spans") == [(8 if kind == "spans" else 12,)]
    assert (history.faults(), verify(history.store).set_aside) == ([], [kind])


@pytest.mark.parametrize("kind", ["spans", "batches"])
def test_a_file_that_fails_once_stays(history, monkeypatch, kind):
    recorder = Recorder()
    history.run(recorder, commits=2)
    file = history.files(kind)[0]
    content, can_be_read = file.path.read_bytes(), damage._can_be_read
    cut_short(file)
    monkeypatch.setattr(
        damage, "_can_be_read", lambda f: file.path.write_bytes(content) and can_be_read(f)
    )
    with pytest.raises(StoreError, match="and now it can"):
        history.run(recorder), history.maintain()
    assert file in history.files()
    assert history.sql("from losses") == history.faults() == []


def test_a_file_is_not_taken_for_damaged_while_memory_is_short(history, monkeypatch):
    def fail(*_):
        raise OSError("Couldn't deserialize thrift: std::bad_alloc")  # as under `ulimit -v`

    history.run(Recorder())
    with monkeypatch.context() as short:
        short.setattr(pq, "read_metadata", fail)
        short.setattr("gputrail.sinks.storage.data_files._SPARE_MEMORY_BYTES", 1 << 60)
        with pytest.raises(StoreError, match="memory is short"):
            history.maintain()
    assert (len(history.files()), history.sql("from losses")) == (4, [])


def test_a_damaged_ledger_file_does_not_stop_ingest(history):
    recorder = Recorder()
    history.run(recorder, commits=2)
    cut_short(history.files("batches")[0])
    history.run(recorder)
    assert history.sql("select reason from losses order by 1") == [("damaged_file",), ("gap",)]


@pytest.mark.heavy
def test_a_missing_file_is_given_up_only_when_the_user_says_so(history):
    history.run(Recorder(), commits=3)
    (file := history.files("spans")[0]).path.unlink()
    assert history.maintain().set_aside == 0
    cli = history.workspace.cli
    assert "gputrail verify" in cli("sql", "from spans", expect=1).stderr
    assert f"damaged: {file.path} (it is missing)" in cli("verify", expect=1).stdout
    assert "agree on 12 events" in cli("verify", "--set-aside").stdout
    assert history.sql("select count(*) from spans") == [(8,)]


def change(column, by):
    def changed(rows):
        values = [rows[column][0].as_py() + by, *rows[column].to_pylist()[1:]]
        return rows.set_column(rows.column_names.index(column), column, pa.array(values))

    return changed


@pytest.mark.parametrize(
    ("kind", "tamper", "says"),
    [
        ("spans", lambda rows: rows.slice(0, 3), "the ledger has 8 events, but"),
        ("spans", change("duration_ns", 1), "differs from its spans and summaries (in its totals)"),
        ("rollups", change("execution_count", 1), "its rollups have 7 executions, but"),
        ("rollups", change("window_ns", WINDOW_NS), "executions against"),
        ("batches", change("sequence", -1), "the ledger has 2 batches for 1 numbers"),
    ],
)
def test_verify_fails_on_a_store_that_disagrees_with_itself(history, kind, tamper, says):
    history.run(Recorder(), commits=2)
    file = history.files(kind)[1]
    with Staging(history.folder) as staging:
        staging.write(RowKind(kind), tamper(pa.concat_tables(file.row_groups())))
        assert history.store.commit(staging, {}, lambda: True, [file])
    assert says in "\n".join(history.faults())


@pytest.mark.parametrize(
    "tear",
    [
        lambda text: b"",
        lambda text: text[: len(text) // 2],
        lambda text: b"\0" * len(text),
        lambda text: b"\n".join(text.split(b"\n")[:2]),
    ],
    ids=["empty", "half", "zeros", "at a line's end"],
)
def test_a_torn_commit_is_set_aside_and_its_batches_count_once(history, tear):
    sent = history.run(Recorder(), commits=2)
    before, log = history.answers("spans", "node_stats"), history.folder / delta_log.commit_name(2)
    log.write_bytes(tear(log.read_bytes()))
    assert history.sql("select count(*) from spans") == [(4,)]
    assert history.ingest(*sent).batches == 1
    assert (history.answers(*before), history.faults()) == (before, [])


def commit_to(store, version):
    store.refresh()
    while (at := store.version) < version:
        store.commit(Staging(store.folder), {"p": Advance(store.position("p"), at)}, lambda: True)
        store.refresh()


@pytest.mark.heavy
def test_the_log_is_cleaned_and_its_newest_checkpoint_can_be_torn(workspace, monkeypatch):
    monkeypatch.setattr(delta_log, "KEPT_SECONDS", -5)
    commit_to(DeltaStore.open_or_create(workspace.store), 99)
    log = workspace.store / "_delta_log"
    assert min(path.name for path in log.iterdir()) == f"{49:020}.checkpoint.parquet"
    (log / f"{99:020}.checkpoint.parquet").write_bytes(b"PAR1")
    assert DeltaStore(workspace.store).position("p") == 98


def test_damage_inside_the_log_is_left_as_it_is(history):
    history.run(Recorder(), commits=2)
    (history.folder / delta_log.commit_name(1)).write_text("{")
    with pytest.raises(StoreError, match="restore that from a backup"):
        history.maintain()
    assert not (history.folder / "_damaged").exists()


def test_files_that_a_restored_log_does_not_know_are_kept(history):
    history.now_ns = int((time.time() + 60) * 1e9)  # it goes by the files' own times
    history.run(Recorder())
    history.maintain()
    (history.folder / delta_log.commit_name(1)).unlink()
    history.maintain(), history.wait(days=2), history.maintain()
    assert len(list(history.folder.glob("_damaged/*.parquet"))) == 4


def test_files_from_before_a_new_log_are_kept(history):
    history.run(Recorder())
    for path in history.on_disk():
        os.utime(path, (time.time() - 60,) * 2)
    shutil.rmtree(history.folder / "_delta_log")
    DeltaStore.open_or_create(history.folder)
    history.maintain(), history.wait(days=2), history.maintain()
    assert len(list(history.folder.glob("_damaged/*.parquet"))) == 4


def test_sharing_leaves_a_users_own_files(history):
    (own := history.folder / "keys").mkdir(0o700)
    (script := history.folder / "run.sh").touch(0o700)
    modes.share(history.folder, str(os.getgid()))
    assert {stat.S_IMODE(path.stat().st_mode) for path in (own, script)} == {0o700}


def test_a_message_of_a_newer_format_is_stored_once_by_a_worker_that_reads_it(history, monkeypatch):
    readable = native.MESSAGE_FORMAT
    known, unknown = (
        otlp.message([otlp.span(f"format {number}")], {"gputrail.format": number})
        for number in (readable, readable + 1)
    )
    with monkeypatch.context() as older:
        older.setattr(native, "MESSAGE_FORMAT", readable - 1)
        history.ingest(known, unknown, b"not OTLP")
        assert history.maintain(STEADY).replayed == 0
    with monkeypatch.context() as killed:
        killed.setattr(Maintainer, "_replace", lambda *_: 1 / 0)  # between its two commits
        with pytest.raises(ZeroDivisionError):
            history.maintain(STEADY)
    history.maintain(STEADY)
    assert history.sql("select name from spans") == [(f"format {readable}",)]
    assert history.sql("select payload from rejected order by reason") == [
        (unknown,),
        (b"not OTLP",),
    ]
    assert history.sql("select batches from losses") == [(1,), (1,)]


def permissions(folder):
    found = [path.stat() for path in folder.rglob("*")]
    return {(stat.S_ISDIR(each.st_mode), stat.S_IMODE(each.st_mode), each.st_gid) for each in found}


def test_a_new_store_is_private_until_it_is_shared(history):
    recorder = Recorder()
    history.run(recorder, commits=2), history.maintain()
    own = history.folder.stat().st_gid
    assert stat.S_IMODE(history.folder.stat().st_mode) == 0o700
    assert permissions(history.folder) == {(True, 0o700, own), (False, 0o600, own)}

    others = [group for group in os.getgroups() if group != own]
    group = grp.getgrall()[-1].gr_gid if os.geteuid() == 0 else (others or [own])[0]
    modes.share(history.folder, str(group))
    history.wait(days=1), history.run(recorder, commits=2), history.maintain()
    assert permissions(history.folder) == {(True, 0o2770, group), (False, 0o660, group)}
    with pytest.raises(StoreError, match="there is no group"):
        modes.share(history.folder, "no such group")
