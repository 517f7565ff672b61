-- One row per message or damaged file that was set aside, or per run of messages that Kafka had deleted.
CREATE VIEW rejected AS
SELECT
    -- When the worker came to it.
    arrived_ns,
    reason,
    -- The file, or the partition and offset.
    origin,
    -- What was wrong with it.
    detail,
    -- How many messages the row stands for; NULL if that cannot be known.
    message_count,
    -- The message, byte for byte, or Kafka's packed record batch if `detail` says so.
    payload
FROM _rejects;
