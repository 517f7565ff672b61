"""What the programs of these tests begin with."""

import textwrap

_PRELUDE = """
import ctypes, threading
from gputrail.producers.backends.nvtx_profiler import NvtxProfiler
from gputrail.producers.backends.renderdoc_profiler import RenderDocProfiler
sys.stdout.reconfigure(line_buffering=True)

def attempt(*calls):
    for call in calls:
        try:
            call()
            print("ok")
        except gputrail.ProfilerError as error:
            print(f"{type(error).__name__}: {error}")

def in_threads(*functions):
    threads = [threading.Thread(target=function) for function in functions]
    [thread.start() for thread in threads], [thread.join() for thread in threads]

def variable(library, name):
    return ctypes.c_int.in_dll(library, name)

def is_mapped(name):
    return name in open("/proc/self/maps").read()
"""

CAPTURES = "from spans where name = 'renderdoc capture' order by start_ns"


def program(*parts):
    return _PRELUDE + "\n".join(map(textwrap.dedent, parts))


def outcomes(done):
    """The printed lines, with each error cut to its class."""
    return [line.split(":")[0] for line in done.stdout.splitlines()]
