"""Captures: agent/ runs in the recorded process, and topology/ drives a serving job's ranks."""
