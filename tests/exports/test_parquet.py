import duckdb
import pytest

from gputrail.schemas.errors import ExportError
from tests.exports.samples import event, record_gpu_job, rows_of, store_events


def plain(file):
    return duckdb.connect().read_parquet(str(file)).order("all")


def test_plain_duckdb_reads_the_same_rows_and_columns_as_the_views(workspace, on_gpu, export):
    record_gpu_job(on_gpu, workspace)
    files = sorted(export("parquet", "it's plain").iterdir())
    assert len(files) == 12
    for file in files:
        columns = workspace.stored(f"select column_name, column_type from (describe {file.stem})")
        read = plain(file)
        assert list(zip(read.columns, map(str, read.types), strict=True)) == columns
        assert read.fetchall() == rows_of(workspace.store, f"from {file.stem}")

    for file in export("parquet", "one", "--version", "1", "--rank", 1, "--since", "1h").iterdir():
        assert plain(file).fetchall() == rows_of(
            workspace.store, f"from {file.stem} where version = '1'"
        )


def test_a_folder_that_holds_anything_is_left_alone(workspace, export, tmp_path):
    store_events(workspace, event("a", 0, 1))
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes").touch()
    with pytest.raises(ExportError, match="not an empty folder"):
        export("parquet", "mine")
    assert [file.name for file in (tmp_path / "mine").iterdir()] == ["notes"]
