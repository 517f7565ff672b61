import signal
import subprocess
import threading
from dataclasses import replace

import pytest

from gputrail.pipeline.maintenance.maintainer import THOROUGH, Maintainer
from gputrail.pipeline.maintenance.plan import Limits
from gputrail.schemas.errors import StoreError
from gputrail.sinks.storage.delta import DeltaStore
from tests.pipeline.maintenance.test_damage import flip_a_bit
from tests.support.fleet import Recorder, event

ALL_APART = replace(THOROUGH, apart_over=Limits(spans=1))


class Children(list):
    on_start = staticmethod(lambda child: None)


@pytest.fixture
def children(monkeypatch):
    started, start = Children(), subprocess.Popen

    def watched(*arguments, **options):
        started.append(child := start(*arguments, **options))
        started.on_start(child)
        return child

    monkeypatch.setattr(subprocess, "Popen", watched)
    return started


def test_every_view_answers_as_before(history, children):
    history.run(recorder := Recorder(), Recorder(), commits=3)
    history.ingest(recorder.batch(*(event("marker", f"{n:0100}") for n in range(2000))))
    before = history.answers()
    history.wait(days=1)
    assert history.maintain(ALL_APART).merged > len(history.files()) == len(children)
    assert history.answers() == before
    assert history.faults() == []


def test_a_damaged_file_that_it_meets_is_set_aside(history, children, caplog):
    history.run(Recorder(), commits=3)
    flip_a_bit(file := history.files("spans")[1])
    assert history.maintain(ALL_APART).set_aside == 1
    assert file.path.name in caplog.text
    assert children


def test_its_death_is_named_and_leaves_the_store_as_it_was(history, children):
    history.run(Recorder(), commits=3)
    before = history.files(), history.on_disk()
    children.on_start = lambda child: child.kill()
    with pytest.raises(StoreError, match="ended with code -9"):
        history.maintain(ALL_APART)
    assert (history.files(), history.on_disk()) == before


def test_a_stop_ends_it_even_if_it_hangs(history, children):
    history.run(Recorder(), commits=3)
    stopping = threading.Event()

    def hang(child):
        child.send_signal(signal.SIGSTOP)
        threading.Timer(0.3, stopping.set).start()

    children.on_start = hang
    assert Maintainer(DeltaStore(history.folder), ALL_APART, stopping).run_round().merged == 0
    assert [child.returncode for child in children] == [-signal.SIGKILL]
