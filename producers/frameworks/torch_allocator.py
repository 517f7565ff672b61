"""Reads the counters of PyTorch's CUDA allocator once a second, on a thread of its own."""

import atexit
import os
import threading

import torch

from gputrail.producers.warning import warn_once
from gputrail.schemas import native

INTERVAL_SECONDS = 1.0


def _sample() -> None:
    # False in a forked child too, where CUDA cannot be used.
    if not (native.is_recording() and torch.cuda.is_initialized()):
        return
    for device in range(torch.cuda.device_count()):
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        if reserved["peak"] or reserved["allocated"] or stats["num_ooms"]:
            native.sample(
                "gputrail.allocator",
                device,
                allocator="torch",
                allocated_bytes=allocated["current"],
                reserved_bytes=reserved["current"],
                peak_allocated_bytes=allocated["peak"],
                retries=stats["num_alloc_retries"],
                out_of_memory=stats["num_ooms"],
            )


class AllocatorGauges:
    """The thread starts when the program initialises CUDA, so one that never does has none."""

    def __init__(self) -> None:
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None
        self._pid = 0
        torch.cuda._lazy_call(self._start)

    def _start(self) -> None:
        if self._ended.is_set():
            return
        try:  # or the error would come out of the program's first use of CUDA
            thread = threading.Thread(target=self._run, name="gputrail-allocator", daemon=True)
            thread.start()
        except RuntimeError as error:
            _give_up(repr(error))
            return
        self._thread, self._pid = thread, os.getpid()
        atexit.register(self.remove)

    def _run(self) -> None:
        try:
            # The other back ends ask the driver, which can spoil another thread's graph capture.
            if (backend := torch.cuda.get_allocator_backend()) != "native":
                _give_up(f"its back end is {backend}")
                return
            while not self._ended.wait(INTERVAL_SECONDS):
                _sample()
            _sample()  # a job that dies of lack of memory does so between two readings
        except Exception as error:
            _give_up(repr(error))

    def remove(self) -> None:
        if self._thread is None:
            self._ended.set()
        elif self._pid == os.getpid():  # a fork may have left the event's lock held
            atexit.unregister(self.remove)
            self._ended.set()
            self._thread.join(INTERVAL_SECONDS)


def _give_up(reason: str) -> None:
    warn_once("torch allocator", f"PyTorch's CUDA allocator is not read: {reason}.")
