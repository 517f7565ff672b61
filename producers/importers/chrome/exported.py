"""Files that `gputrail export` wrote. A store that has a process does not take it from them."""

import json

from google.protobuf.message import DecodeError
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from gputrail.producers.importers.job import Job
from gputrail.producers.importers.loaded import Process
from gputrail.producers.importers.otlp.batches import Batch
from gputrail.schemas.store import attributes


def process_of(labels: bytes) -> Process:
    """From the labels that a Perfetto export gives each process."""
    try:
        given = dict(json.loads(labels))
    except (ValueError, TypeError, RecursionError):
        given = {}
    numbers = {key: value for key, value in given.items() if type(value) is int}
    texts = {key: value for key, value in given.items() if type(value) is str}
    kept = {
        attributes.SERVICE: texts.get("service"),
        attributes.VERSION: texts.get("version"),
        attributes.HOST: texts.get("host"),
    }
    return Process(numbers.get("pid"), None, numbers.get("rank"), kept, texts.get("process"))


def is_stored(job: Job, batch: Batch) -> bool:
    """Whether a batch is an OTLP export of a process that the store has.

    The recorder's own have a thread or a kind on their scopes, or are a heartbeat. They are
    numbered, and the pipeline knows which it has.
    """
    for group in batch.groups:
        is_heartbeat = any(b"gputrail.heartbeat" in span for span in group.spans[-1:])
        if is_heartbeat or b"thread.id" in group.owner or b"gputrail.kind" in group.owner:
            return False
    try:
        pairs = Resource.FromString(bytes(batch.owner)).attributes
    except DecodeError:
        return False
    found = any(p.key == attributes.PROCESS and job.is_stored(p.value.string_value) for p in pairs)
    job.was_known |= found
    return found
