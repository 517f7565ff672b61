"""Opens what Nsight Systems wrote: its SQLite export, or a report, which it has to export first."""

import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

from gputrail.producers.backends.detection import installed_tools
from gputrail.producers.importers.job import Job
from gputrail.producers.importers.loaded import Loaded
from gputrail.producers.importers.nsight.tables import Export
from gputrail.schemas import native
from gputrail.schemas.errors import TraceFileError

SQLITE_MAGIC = b"SQLite format 3\0"
REPORT_MAGIC = b"NVIDIA Tegra Profiler Report"


def load(path: Path, scratch: Path, trace: native.Trace, job: Job) -> Loaded:
    with path.open("rb") as file:
        if file.read(len(REPORT_MAGIC)) == REPORT_MAGIC:
            path = _export(path, scratch)
    try:
        with closing(
            sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)
        ) as database:
            database.text_factory = lambda text: text.decode(errors="replace")
            database.execute("PRAGMA trusted_schema = OFF")
            return Export(database, trace, job).load()
    except (sqlite3.Error, TypeError, OverflowError) as error:
        raise TraceFileError(
            f"its database is damaged or cut off ({error}); export it from the report again"
        ) from None


def _export(report: Path, scratch: Path) -> Path:
    nsys = installed_tools()["nsight"]
    if nsys is None:
        raise TraceFileError(
            "reading a report needs nsys on PATH. Or run `nsys export --type sqlite` where it is "
            "installed, and import that file"
        )
    # It goes by the suffix, and would take a name that begins with a dash for a flag.
    link, export = scratch / "report.nsys-rep", scratch / "report.sqlite"
    link.symlink_to(report.absolute())
    command = [nsys, "export", "--type", "sqlite", "--output", str(export), str(link)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode != 0 or not export.exists():
        said = " ".join((done.stderr or done.stdout).decode(errors="replace").split())[-300:]
        raise TraceFileError(f"nsys could not export it ({said}); it may need a newer nsys")
    return export
