"""Reads Kafka's record batches in bounded memory.

A broker limits a batch's size only as it is compressed, and a megabyte of zstd can hold 30 GB.
kafka-python unpacks each batch whole, and many in one poll. So our consumers hand over their
batches still packed, and `records_of` unpacks one record at a time.
"""

import gzip
import io
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import lz4.frame
import snappy
import zstandard
from kafka import KafkaConsumer
from kafka.codec import snappy_decode
from kafka.consumer.fetcher import Fetcher
from kafka.record.default_records import DefaultRecord, DefaultRecordBatch

from gputrail.schemas.store.losses import Loss

_SKIP_BYTES = 1 << 20
_DAMAGE = (
    *(ValueError, EOFError, OSError, zlib.error, zstandard.ZstdError, snappy.UncompressError),
    RuntimeError,  # lz4's
)


@dataclass(frozen=True, slots=True)
class Record:
    offset: int
    key: bytes | None
    value: bytes


@dataclass(frozen=True, slots=True)
class Unread:
    """Records that were not unpacked."""

    offset: int
    count: int
    loss: Loss
    detail: str
    batch: bytes  # all of it, as the broker has it


class _Packed:
    """A batch that shows kafka-python one record, at its last offset, whose value is the batch."""

    def __init__(self, batch: DefaultRecordBatch, fetch_offset: int) -> None:
        self.batch = batch
        self.first_offset: int = max(batch.base_offset, fetch_offset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.batch, name)

    def __len__(self) -> int:
        return int(self.batch.size_in_bytes)

    def __iter__(self) -> Iterator[DefaultRecord]:
        yield DefaultRecord(len(self), self.batch.last_offset, 0, 0, None, self, [])


def keep_packed(consumer: KafkaConsumer) -> None:
    """From now on, give each thing that it polls to `first_offset` and `records_of`."""

    def partition_records(fetch_offset: int, partition: Any, batches: Any, **options: Any) -> Any:
        def next_batch() -> Any:
            batch = batches.next_batch()
            if isinstance(batch, DefaultRecordBatch) and not batch.is_control_batch:
                return _Packed(batch, fetch_offset)
            return batch  # or one in a format from before Kafka 0.11, which the client unpacks

        packed = SimpleNamespace(next_batch=next_batch)
        return Fetcher.PartitionRecords(fetch_offset, partition, packed, **options)

    consumer._fetcher.PartitionRecords = partition_records


def first_offset(polled: Any) -> int:
    """Its last is `polled.offset`."""
    return polled.value.first_offset if isinstance(polled.value, _Packed) else int(polled.offset)


def records_of(polled: Any, max_bytes: int) -> Iterator[Record | Unread]:
    if not isinstance(polled.value, _Packed):
        yield Record(polled.offset, polled.key, polled.value or b"")
        return
    batch, first = polled.value.batch, polled.value.first_offset
    packed = bytes(batch._buffer)
    left = batch.records_count
    try:
        stream = _unpacking(batch.compression_type, packed[batch.HEADER_STRUCT.size :])
        while left > 0:
            record = _RecordReader(stream)
            offset = batch.base_offset + record.offset_delta
            if offset >= first and record.size_bytes > max_bytes:
                detail = f"it unpacks to {record.size_bytes:,} bytes, over {max_bytes >> 20} MB"
                yield Unread(offset, 1, Loss.TOO_LARGE, detail, packed)
            elif offset >= first:
                yield Record(offset, record.field(), record.field() or b"")
            left -= 1
            if left:
                record.skip_rest()
    except _DAMAGE as error:
        detail = f"its record batch cannot be unpacked ({error})"
        yield Unread(max(first, batch.next_offset - left), left, Loss.UNDECODABLE, detail, packed)


def _unpacking(codec: int, packed: bytes) -> io.BufferedIOBase:
    match codec:
        case DefaultRecordBatch.CODEC_NONE:
            return io.BytesIO(packed)
        case DefaultRecordBatch.CODEC_GZIP:
            return gzip.GzipFile(fileobj=io.BytesIO(packed))
        case DefaultRecordBatch.CODEC_SNAPPY:  # which cannot pack more than 22 bytes into one
            return io.BytesIO(snappy_decode(packed))
        case DefaultRecordBatch.CODEC_LZ4:
            frames: io.BufferedIOBase = lz4.frame.LZ4FrameFile(io.BytesIO(packed))
            return frames
        case DefaultRecordBatch.CODEC_ZSTD:
            raw: Any = zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
            return io.BufferedReader(raw)
    raise ValueError(f"its compression, number {codec}, is unknown")


class _RecordReader:
    """A record is its length, attributes, time, offset, key, value and headers."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream
        self._left = 5  # the most that its length can take
        self.size_bytes = self._left = self._varint()
        self._read(1)
        self._varint()
        self.offset_delta = self._varint()

    def field(self) -> bytes | None:
        """The key, and then the value."""
        size = self._varint()
        return None if size < 0 else self._read(size)

    def skip_rest(self) -> None:
        while self._left:
            self._read(min(self._left, _SKIP_BYTES))

    def _read(self, size: int) -> bytes:
        if size > self._left or len(data := self._stream.read(size)) < size:
            raise ValueError("a record is cut short")
        self._left -= size
        return data

    def _varint(self) -> int:
        zigzag = 0
        for shift in range(0, 70, 7):
            (byte,) = self._read(1)
            zigzag |= (byte & 0x7F) << shift
            if byte < 0x80:
                return (zigzag >> 1) ^ -(zigzag & 1)
        raise ValueError("a number is too long")
