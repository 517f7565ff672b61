"""`/metrics`: counters in memory that follow the store's commits, for Prometheus to scrape."""
