"""The gauges of the store's size, and of its limits."""

import math
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from gputrail.sinks.storage.delta import DeltaStore
from gputrail.sinks.storage.space import space_of


def space_families(store: DeltaStore) -> Iterator[Metric]:
    store.refresh()
    space = space_of(store)
    sizes = GaugeMetricFamily(
        "gputrail_store_bytes", "The size of the files that queries read.", labels=["data"]
    )
    for data, size in {"raw": space.raw, "windows": space.windows, "totals": space.totals}.items():
        sizes.add_metric([data], size)
    yield sizes
    if math.isfinite(space.cap):
        yield GaugeMetricFamily("gputrail_store_cap_bytes", "The store's size cap.", space.cap)
        yield GaugeMetricFamily(
            "gputrail_store_room_bytes",
            "The size cap, or what the disk allows if less.",
            space.limit,
        )
