"""Chooses each batch's partition: its process's own, unless that one takes no writes."""

import math
import random
import time
from typing import Any

from kafka.partitioner import DefaultPartitioner

_AVOID_SECONDS = 300


class Routing(DefaultPartitioner):  # type: ignore[misc]
    """Any partition will do, as the ledger takes a process's batches in any order."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._cluster: Any = None  # the producer's metadata, which it keeps up to date
        self._avoided_until: dict[int, float] = {}
        self._substitutes: dict[int, int] = {}  # kept, so that batches still mostly come in order
        self.last_choice = 0

    def partition(self, *message_and_cluster: Any) -> int:
        self._cluster = message_and_cluster[-1]
        own: int = super().partition(*message_and_cluster)
        usable = self.usable()
        if own in usable or not usable:
            self._substitutes[own] = own
        elif self._substitutes.get(own) not in usable:
            self._substitutes[own] = random.choice(list(usable))
        self.last_choice = self._substitutes[own]
        return self.last_choice

    def usable(self) -> set[int]:
        """The partitions that have a leader and are not avoided."""
        if self._cluster is None:
            return set()
        led = self._cluster.available_partitions_for_topic(self._topic) or ()
        now = time.monotonic()
        return {number for number in led if self._avoided_until.get(number, -math.inf) < now}

    def avoid(self, partition: int) -> None:
        """Avoids a partition that has a leader but takes no writes, as with too few replicas."""
        self._avoided_until[partition] = time.monotonic() + _AVOID_SECONDS
