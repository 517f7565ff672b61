"""Timed captures: what runs inside the recorded process during one."""
