"""What a test does when this machine lacks a service or a tool that it needs."""

import os

import pytest


def missing(reason):
    """Skip the test. In CI, which must have everything, fail it."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
