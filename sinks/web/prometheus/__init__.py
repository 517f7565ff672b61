"""`/metrics`: running totals that follow the store's commits, as Prometheus reads them."""
