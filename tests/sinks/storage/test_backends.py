"""What a new backend gets without code of its own."""

import errno
import io

import pyarrow as pa
import pytest

from gputrail.pipeline.spool import destinations
from gputrail.schemas.errors import StoreError
from gputrail.schemas.store import locations, tables
from gputrail.schemas.store.rows import RowKind
from gputrail.sinks.query import database
from gputrail.sinks.storage import backends
from gputrail.sinks.storage.backends.folder import Folder
from gputrail.sinks.storage.delta import DeltaStore
from gputrail.sinks.storage.staging import Staging
from tests.support import otlp


def test_duckdb_reads_a_new_scheme_through_its_backend(workspace, monkeypatch):
    workspace.send(otlp.message([otlp.span("stored")]))
    workspace.deliver()
    [file] = [file for file in DeltaStore(workspace.store).data_files() if file.kind == "spans"]
    for module in (locations, database):
        monkeypatch.setattr(module, "URL_SCHEMES", ("s3", "new"))
    monkeypatch.setattr(backends, "backend_of", lambda _: Folder(workspace.folder))

    url = str(locations.parse_location("new://bucket/store") / file.relative)
    assert url.startswith("new://bucket/store/row_kind=spans/")
    with database.Database({RowKind.SPANS: [url]}) as connection:
        assert connection.sql("select name from spans").fetchall() == [("stored",)]


@pytest.mark.parametrize("scheme", locations.URL_SCHEMES)
def test_the_recorder_addresses_its_batches_to_each_scheme(workspace, scheme):
    url = f"{scheme}://bucket/store"
    workspace.python("gputrail.start(), gputrail.mark('m')", GPUTRAIL_STORE=url)
    [file] = workspace.spool.glob(f"*/{destinations.FILE}")
    assert file.read_text() == f"store {url}", "see destination() in session/settings.cpp"


def test_a_disk_that_fills_at_a_files_footer_is_an_outage(workspace, monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            if self.tell() and bytes(data) == b"PAR1":
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    def full_file(path, mode):
        path.touch()
        return pa.PythonFile(Full(), "w")

    DeltaStore.open_or_create(workspace.store)
    monkeypatch.setattr("gputrail.sinks.storage.backends.folder._arrow_file", full_file)
    with Staging(workspace.store) as staging:
        staging.write(RowKind.REJECTS, pa.Table.from_pylist([{"reason": "x"}], tables.REJECTS))
        with pytest.raises(StoreError, match="No space left"):
            staging.finish()
