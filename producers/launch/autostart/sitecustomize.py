"""Starts the recorder in each Python process under `gputrail run`, which puts this on PYTHONPATH.

It takes itself off sys.path again, and runs the sitecustomize that it hid, if there is one.
"""

import os
import sys


def _name_this_pythons_cupti() -> None:
    """Prefer this Python's CUPTI, as a toolkit's older one would break a framework's import."""
    import glob

    folders = [glob.escape(folder) for folder in sys.path if os.path.isabs(folder)]
    found = [
        path for folder in folders for path in glob.glob(f"{folder}/nvidia/*/lib/libcupti.so.*")
    ]
    if len(found) == 1:
        os.environ.setdefault("GPUTRAIL_CUPTI", found[0])


def _record() -> None:
    try:
        import gputrail

        gputrail._start_under_run()
    except Exception as error:
        _name_this_pythons_cupti()
        sys.stderr.write(
            f"gputrail: not recording Python's ranges and steps in {sys.executable} ({error}). "
            "Install the same release of gputrail there. "
            "NVTX and the GPU are recorded without it.\n"
        )


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    try:
        _run_the_hidden_sitecustomize()
    finally:
        _record()
