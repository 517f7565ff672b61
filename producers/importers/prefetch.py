"""Makes the next items on another thread while the current one is used."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")


def prefetch(make: Callable[[], _T], count: int, thread_name: str) -> Generator[_T, None, None]:
    """Yield what `make` returns until that is empty, with up to `count` results waiting.

    Closing the generator ends the thread.
    """
    with ThreadPoolExecutor(1, thread_name) as thread:
        pending = deque(thread.submit(make) for _ in range(count))
        while item := pending.popleft().result():
            pending.append(thread.submit(make))
            yield item
