"""Reads OTLP files, as JSON or protobuf, into messages that the pipeline accepts.

`labels` replace the file's resource attributes of the same names. `note` is told what was left out.
A file that gives no span, or that passes a limit, raises TraceFileError.
"""

import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

from gputrail.producers.importers import otlp_json, otlp_protobuf
from gputrail.producers.importers.otlp_batches import Batch, Skipped, pack

# OTLP's first key, or a sign that comes sooner in another format.
_FIRST_SIGN = re.compile(rb'(%b)|"traceEvents"|"ph"\s*:|\0' % otlp_json.SIGNAL_KEY.encode())


def looks_like_json(head: bytes) -> bool:
    found = _FIRST_SIGN.search(head)
    return found is not None and found[1] is not None and not looks_like_protobuf(head)


def looks_like_protobuf(head: bytes) -> bool:
    return otlp_protobuf.has_its_shape(head)


def read_json(
    stream: BinaryIO,
    labels: dict[str, str],
    note: Callable[[str], None],
    is_stored: Callable[[Batch], bool] | None = None,
) -> Iterator[bytes]:
    """One document, JSON lines, or documents that follow each other."""
    skipped = Skipped()
    yield from pack(otlp_json.read_batches(stream, skipped), labels, skipped, is_stored)
    skipped.report(note)


def read_protobuf(
    stream: BinaryIO,
    labels: dict[str, str],
    note: Callable[[str], None],
    is_stored: Callable[[Batch], bool] | None = None,
) -> Iterator[bytes]:
    """One message, or messages that each have four bytes of length before them."""
    skipped = Skipped()
    yield from pack(otlp_protobuf.read_batches(stream, skipped), labels, skipped, is_stored)
    skipped.report(note)
