"""Readers of trace files. Each gives OTLP messages."""
