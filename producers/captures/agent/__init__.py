"""The profilers that run inside a recorded process during a timed capture."""
