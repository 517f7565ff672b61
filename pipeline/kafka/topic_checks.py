"""What `doctor` warns of in a cluster that answers. It changes nothing there."""

from contextlib import closing

from kafka import errors

from gputrail.pipeline.kafka.broker import broker_errors
from gputrail.pipeline.kafka.topics import GROUP_PREFIX, MOST_REPLICAS, Admin, Topic, no_leader
from gputrail.schemas.config.settings import Settings


def topic_warnings(settings: Settings) -> dict[str, str]:
    """Returns a warning for each of `leaders`, `replicas` and `readers` that has a problem."""
    with broker_errors(settings), closing(Admin(settings)) as admin:
        topic = admin.existing_topic()
        warnings = {
            "leaders": topic and _leaders(settings, topic),
            "replicas": topic and _replicas(settings, topic, admin),
            "readers": _readers(settings, admin),
        }
    return {part: warning for part, warning in warnings.items() if isinstance(warning, str)}


def _leaders(settings: Settings, topic: Topic) -> str | None:
    if not topic.leaderless:
        return None
    return (
        f"{no_leader(settings.kafka_topic, topic.leaderless)}. New batches go to the others, and "
        "what is in these waits for their brokers."
    )


def _replicas(settings: Settings, topic: Topic, admin: Admin) -> str | None:
    try:
        wanted = settings.kafka_replication or min(MOST_REPLICAS, admin.broker_count())
    except errors.KafkaError:  # as when the broker that was asked has just died
        return None
    if topic.replicas >= wanted:
        return None
    return (
        f"{settings.kafka_topic} has {topic.replicas} replica(s) where it could have {wanted}, so "
        "a broker's death can lose batches. Add more with kafka-reassign-partitions.sh."
    )


def _readers(settings: Settings, admin: Admin) -> str | None:
    name = settings.kafka_topic
    try:
        groups = admin.groups_that_read()
    except errors.KafkaError as error:
        return f"cannot tell which consumer groups read {name} ({type(error).__name__})"
    others = [g for g in groups if g != settings.kafka_group and not g.startswith(GROUP_PREFIX)]
    if not others:
        return None
    return (
        f"{name} is also read by the group(s) {', '.join(others)}, which get every kernel's span. "
        "If one feeds a tracing back end, give gputrail its own topic with GPUTRAIL_KAFKA_TOPIC."
    )
