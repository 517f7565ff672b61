"""Work that a thread does ahead of the one that uses it."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")


def made_ahead(make: Callable[[], _T], count: int, thread_name: str) -> Generator[_T, None, None]:
    """What `make` gives, until that is empty. Up to `count` wait; closing this ends the thread."""
    with ThreadPoolExecutor(1, thread_name) as thread:
        ahead = deque(thread.submit(make) for _ in range(count))
        while made := ahead.popleft().result():
            ahead.append(thread.submit(make))
            yield made
