"""Real Spark in local mode, with Delta Lake's connector."""

import os
import shutil
import subprocess
import sys

from tests.support.environments import environment
from tests.support.missing import missing

SPARK, DELTA = "4.0.1", "4.0.1"

# Spark would listen on the host's own address, and serve a page on all of them.
_SETTINGS = {
    "spark.master": "local[2]",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.sql.shuffle.partitions": "2",
    "spark.databricks.delta.snapshotPartitions": "2",
}


def _commands(folder):
    if not (shutil.which("java") and shutil.which("mvn")):
        missing("Spark needs Java 17 and Maven")
    yield [sys.executable, "-m", "venv", "--without-pip", folder]
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    yield [*pip, "install", "--quiet", "--no-compile", "--no-cache-dir", f"pyspark=={SPARK}"]
    [jars] = folder.glob("lib/*/site-packages/pyspark/jars")
    for name in ("delta-spark_2.13", "delta-storage"):
        wanted = [f"-Dartifact=io.delta:{name}:{DELTA}", f"-DoutputDirectory={jars}"]
        yield ["mvn", "-B", "-q", "dependency:copy", *wanted]


def run_spark(program, folder, **variables):
    """Returns what a PySpark program prints."""
    python = environment(f"spark{SPARK}", _commands) / "bin" / "python"
    settings = "".join(f"--conf {name}={value} " for name, value in _SETTINGS.items())
    variables |= {"PYSPARK_SUBMIT_ARGS": f"{settings}pyspark-shell", "PYSPARK_PYTHON": str(python)}
    variables |= {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_DIRS": str(folder)}
    done = subprocess.run(
        [python, "-c", program],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout
