"""The commands of docs/s3.md, with a real S3 server and a real broker."""

import pytest

from tests.support import s3
from tests.support.live import terminate, wait_for_spans
from tests.support.manual import examples, start_shell

pytestmark = pytest.mark.heavy


@examples("s3.md", commands="gputrail ingest")
def test_a_worker_fills_a_store_on_s3(bucket, kafka, broker, commands):
    bucket.python("gputrail.start(); gputrail.mark('stored')")
    bucket.cli("ship", "--once")
    script = commands.replacing(
        {
            "KEY_ID=...": f"KEY_ID={s3.KEY}",
            "ACCESS_KEY=...": f"ACCESS_KEY={s3.SECRET}",
            "s3://profiles/cluster-a": bucket.store,
            "broker1:9092": broker.address(),
        }
    )
    worker = start_shell(bucket, script, GPUTRAIL_KAFKA="", GPUTRAIL_COMMIT_SECONDS="0.2")
    wait_for_spans(bucket, 1, worker)
    terminate(worker)
    assert str(bucket.store) in worker.stdout.read()
