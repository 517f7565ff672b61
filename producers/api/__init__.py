"""The Python side of the recording API: start and stop, decorators, and the span processor."""
