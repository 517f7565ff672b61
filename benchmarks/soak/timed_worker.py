"""`gputrail ingest`, printing when each commit of new batches ended and the seconds it took."""

import sys
import time
from functools import partialmethod
from typing import Any

from gputrail.cli.main import main
from gputrail.pipeline.maintenance.maintainer import Maintainer
from gputrail.sinks.storage.delta import DeltaStore

# Replaced files wait this long and not an hour, so that their number levels off within the soak.
_RETIRED_NS = 180 * 10**9

_commit = DeltaStore.commit


def _timed(store: DeltaStore, staging: Any, advances: Any, *rest: Any) -> bool:
    began = time.perf_counter()
    committed = _commit(store, staging, advances, *rest)
    if committed and advances:
        print("commit", time.time(), time.perf_counter() - began, flush=True)
    return committed


if __name__ == "__main__":
    DeltaStore.commit = _timed  # type: ignore[method-assign,assignment]
    Maintainer.run_round = partialmethod(Maintainer.run_round, _RETIRED_NS)  # type: ignore
    sys.argv[1:] = ["ingest"]
    main()
