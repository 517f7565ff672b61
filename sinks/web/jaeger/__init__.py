"""Jaeger's query API, which Grafana's trace views call."""
