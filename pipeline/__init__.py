"""From the spool to the store, directly or through Kafka."""
