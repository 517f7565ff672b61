"""`gputrail ingest`, printing when each commit of new batches ended and the seconds it took."""

import sys
import time
from typing import Any

from gputrail.cli.main import main
from gputrail.sinks.delta import DeltaStore

_commit = DeltaStore.commit


def _timed(store: DeltaStore, staging: Any, advances: Any, *rest: Any) -> bool:
    began = time.perf_counter()
    committed = _commit(store, staging, advances, *rest)
    if committed and advances:
        print("commit", time.time(), time.perf_counter() - began, flush=True)
    return committed


if __name__ == "__main__":
    DeltaStore.commit = _timed  # type: ignore[method-assign,assignment]
    sys.argv[1:] = ["ingest"]
    main()
