"""Kafka: the shipper that writes batches to a topic, and the source that reads them."""
