"""Dumps of PyTorch's Flight Recorder, which become reports of stalls for `gputrail hangs`."""
