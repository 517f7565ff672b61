"""Made-up recorders, whose batches can be held back, and a reader of /metrics."""

import time
import uuid

from prometheus_client.parser import text_string_to_metric_families

from tests.support import otlp


class Recorder:
    def __init__(self, service="trainer", version="v1", host="h0", rank=None):
        self.resource = {
            "service.name": service,
            "service.version": version,
            "host.name": host,
            "gputrail.process": uuid.uuid4().hex,
        } | ({} if rank is None else {"gputrail.rank": rank})
        self._sequence = self._events = 0

    def batch(self, *spans, state="running", at_ns=None, uncounted=0, **lost):
        """`lost` has the totals since the process began. `uncounted` spans are no events."""
        heartbeat = otlp.span(
            "heartbeat",
            0,
            at_ns or time.time_ns(),
            kind="heartbeat",
            sequence=self._sequence,
            events_before=self._events,
            state=state,
            **{f"lost.{reason}": events for reason, events in lost.items()},
        )
        self._sequence += 1
        self._events += len(spans) - uncounted
        return otlp.message([*spans, heartbeat], self.resource)


def event(kind, name, duration_ns=1000, start_ns=None, attributes=None, **ours):
    span = otlp.span(name, duration_ns, start_ns or time.time_ns() - 10**9, kind=kind, **ours)
    span.trace_id, span.span_id = uuid.uuid4().bytes, time.time_ns().to_bytes(8)
    span.attributes.extend(otlp.key_values(attributes or {}))
    return span


def device_reading(uuid="GPU-a", device=0, start_ns=None, **figures):
    attributes = {"hw.id": uuid, "hw.name": "Made-up GPU"} | figures
    return event("sample", "gputrail.device", 0, start_ns, attributes, device=device)


def allocator_reading(start_ns=None, **figures):
    attributes = {"allocator": "torch"} | figures
    return event("sample", "gputrail.allocator", 0, start_ns, attributes, device=0)


class Scrape:
    def __init__(self, text):
        self.text = text
        families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in families for sample in family.samples]
        self.counters = {
            (sample.name, *sample.labels.items()): sample.value
            for family in families
            if family.type != "gauge"
            for sample in family.samples
        }
        series = [(sample.name, *sample.labels.items()) for sample in self.samples]
        assert len(series) == len(set(series))

    def by(self, metric, *labels, **wanted):
        """The sums of a metric by these labels."""
        sums = {}
        for sample in self.samples:
            if sample.name == f"gputrail_{metric}" and wanted.items() <= sample.labels.items():
                key = tuple(sample.labels[label] for label in labels)
                key = key[0] if len(key) == 1 else key
                sums[key] = sums.get(key, 0) + sample.value
        return sums

    def one(self, metric, **wanted):
        return self.by(metric, **wanted).get(())
