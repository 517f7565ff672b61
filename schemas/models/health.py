"""How a server's own pipeline is doing."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PipelineHealth:
    trouble: str | None  # why ingest or shipping is failing, while it is
    spool_batches: int
    spool_bytes: int
    spool_oldest_seconds: float  # the age of the oldest batch that waits; 0 if none does
    received_spans: int  # over HTTP, since the server started
    refused_spans: int
