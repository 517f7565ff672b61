"""Fails unless the library that it is given reads a stack as this Python does itself."""

import asyncio
import ctypes
import sys
import threading

read_stack = ctypes.CDLL(sys.argv[1]).read_stack
read_stack.restype = ctypes.c_char_p


def compare(thread_id):
    text, frame, line = read_stack(thread_id).decode(), sys._getframe(1), sys._getframe().f_lineno
    expected = [f"compare {__file__} {line}"]
    while frame is not None:
        expected.append(f"{frame.f_code.co_qualname} {frame.f_code.co_filename} {frame.f_lineno}")
        frame = frame.f_back
    assert text.splitlines() == expected, text


class Größe:
    def __init__(self, depth):
        if depth:
            Größe(depth - 1)
        else:
            compare(threading.get_native_id())


def generates():
    yield sorted([1, 300], key=lambda depth: Größe(depth) and depth)


async def main():
    for _ in range(20):  # until the interpreter has specialised the calls
        list(generates())


asyncio.run(main())
