"""Timed captures: asking for them, and what runs inside a process meanwhile."""
