"""Kafka's topics: making one, and asking who leads and who reads it."""

import logging
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kafka import KafkaAdminClient, errors

from gputrail.pipeline.kafka.broker import connect
from gputrail.schemas.config.settings import Settings

log = logging.getLogger(__name__)

MOST_REPLICAS = 3
GROUP_PREFIX = "gputrail-"  # with its id, the name of a store's own consumer group

# Kafka deletes whole segments, so a partition holds up to one more than its retention.
_SEGMENTS_IN_A_PARTITION = 8
_LEAST_SEGMENT_BYTES = 2 << 20  # a record batch must fit in one
_MOST_SEGMENT_BYTES = 1 << 30

_RETRY_SECONDS = 0.1
_NO_LEADER = -1


@dataclass(frozen=True)
class Topic:
    id: str  # new when a topic is deleted and made again, and its offsets start over
    partitions: list[int]
    leaders: dict[int, int]  # the broker of each partition that has one
    replicas: int  # of the partition with the fewest

    @property
    def leaderless(self) -> list[int]:
        return [partition for partition in self.partitions if partition not in self.leaders]


def no_leader(topic: str, partitions: Collection[int]) -> str:
    numbers = ", ".join(map(str, sorted(partitions)))
    return f"no broker serves partition(s) {numbers} of the topic {topic}"


class Admin:
    """Each call blocks for up to the timeout, and raises kafka-python's errors."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._name = settings.kafka_topic
        self._client = connect(KafkaAdminClient, settings)

    def topic(self) -> Topic:
        """Describes the topic as it is now, and first creates it if it is missing."""
        if topic := self.existing_topic():
            return topic
        self._create()
        deadline = time.monotonic() + self._settings.kafka_timeout_seconds
        while (topic := self.existing_topic()) is None:
            if time.monotonic() > deadline:
                raise errors.UnknownTopicOrPartitionError(self._name)
            time.sleep(_RETRY_SECONDS)
        return topic

    def existing_topic(self) -> Topic | None:
        found = self._describe()
        if found["error_code"] == errors.UnknownTopicOrPartitionError.errno:
            return None
        if found["error_code"]:
            raise errors.for_code(found["error_code"])()
        leaders = {each["partition_index"]: each["leader_id"] for each in found["partitions"]}
        return Topic(
            str(found.get("topic_id") or self._name),
            sorted(leaders),
            {partition: broker for partition, broker in leaders.items() if broker != _NO_LEADER},
            min((len(each["replica_nodes"]) for each in found["partitions"]), default=0),
        )

    def broker_count(self) -> int:
        return len(self._client.describe_cluster()["brokers"])

    def groups_that_read(self) -> list[str]:
        """The consumer groups that have an offset in the topic, or a member that asked for it."""
        listed = self._client.list_groups()
        names = [
            group["group_id"] for group in listed if group["protocol_type"] in ("consumer", "")
        ]
        return sorted(filter(self._reads, names))

    def close(self) -> None:
        self._client.close()

    def _reads(self, group: str) -> bool:
        with suppress(errors.GroupAuthorizationFailedError):
            offsets = self._client.list_group_offsets(group)[group]
            if any(partition.topic == self._name for partition in offsets):
                return True
            members = self._client.describe_groups([group])[group]["members"]
            subscriptions = (member["member_metadata"] for member in members)
            return any(
                isinstance(wanted, dict) and self._name in wanted["topics"]
                for wanted in subscriptions
            )
        return False

    def _describe(self) -> dict[str, Any]:
        """Any broker can answer, so another is asked if one has just died."""
        deadline = time.monotonic() + self._settings.kafka_timeout_seconds
        while True:
            try:
                found: dict[str, Any] = self._client.describe_topics([self._name])[0]
                return found
            except errors.RetriableError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(_RETRY_SECONDS)

    def _create(self) -> None:
        """The cluster is left to refuse replicas, as it also counts brokers that are restarting."""
        asked = self._settings.kafka_replication
        for replicas in [asked] if asked else range(MOST_REPLICAS, 0, -1):
            try:
                self._client.create_topics({self._name: self._new_topic(replicas)})
                log.info("created the topic %s, with %d replica(s)", self._name, replicas)
                return
            except errors.TopicAlreadyExistsError:
                return
            except errors.InvalidReplicationFactorError:
                if asked or replicas == 1:
                    raise

    def _new_topic(self, replicas: int) -> dict[str, Any]:
        share_bytes = self._settings.kafka_retention_bytes // self._settings.kafka_partitions
        segment_bytes = share_bytes // _SEGMENTS_IN_A_PARTITION
        segment_bytes = min(max(segment_bytes, _LEAST_SEGMENT_BYTES), _MOST_SEGMENT_BYTES)
        configs = {
            # By its sender's clock, a batch could be refused, or be past retention on arrival.
            "message.timestamp.type": "LogAppendTime",
            # Writes go on with one broker dead. Of three, what was acknowledged is still on two.
            "min.insync.replicas": 2 if replicas > 2 else 1,
            "retention.bytes": max(share_bytes - segment_bytes, segment_bytes),
            "segment.bytes": segment_bytes,
        }
        return {
            "num_partitions": self._settings.kafka_partitions,
            "replication_factor": replicas,
            "configs": {name: str(value) for name, value in configs.items()},
        }
