"""A regular package, so that no installed one called `tests` is found in its place."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
