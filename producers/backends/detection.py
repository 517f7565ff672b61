"""Finds the tools that are attached to this process, and those installed on this machine.

Every recording process imports this, so all else is imported only for a tool that is there.
"""

import sys

from gputrail.producers.warning import warn_once
from gputrail.schemas import native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gputrail.producers.backends.profiler import GpuProfiler

_PROGRAMS = {"nsight": ("nsys",), "renderdoc": ("renderdoccmd", "qrenderdoc")}
_OFF_THE_PATH = {
    "nsight": ("/usr/local/cuda/bin/nsys", "/opt/nvidia/nsight-systems*/*/bin/nsys"),
    "renderdoc": (),
}

_has_detected = False


def _renderdoc_is_mapped() -> bool:
    try:
        with open("/proc/self/maps", "rb") as maps:
            return b"/librenderdoc.so" in maps.read()
    except OSError:
        return False


def _attached_tools() -> "list[GpuProfiler]":
    found: list[GpuProfiler] = []
    if not native.is_disabled("nsight") and native.other_nvtx_tool() is not None:
        from gputrail.producers.backends.nvtx_profiler import NvtxProfiler

        found.append(NvtxProfiler())
    if not native.is_disabled("renderdoc") and _renderdoc_is_mapped():
        from gputrail.producers.backends.renderdoc_profiler import RenderDocProfiler

        if (profiler := RenderDocProfiler()).is_available():
            found.append(profiler)
    return found


def attach_detected() -> None:
    """Make the back end of each attached tool active, once for a run. Trouble gives a warning."""
    global _has_detected
    if _has_detected or not native.is_recording():
        return
    _has_detected = True
    try:
        if found := _attached_tools():
            from gputrail.producers.backends.registry import set_detected

            set_detected(tuple(found))
    except Exception as error:  # such as a Python that was built without ctypes
        warn_once("detection", f"an attached tool is left out: {error!r}. The program runs on.")


def detach_detected() -> None:
    """Undo attach_detected(), while the recorder can still take RenderDoc's last captures."""
    global _has_detected
    _has_detected = False
    try:
        if backends := sys.modules.get("gputrail.producers.backends.registry"):
            backends.set_detected(())
        if renderdoc := sys.modules.get("gputrail.producers.backends.renderdoc_profiler"):
            renderdoc.note_captures()
    except Exception as error:
        warn_once("detection", f"an attached tool was not let go: {error!r}. The program runs on.")


def installed_tools() -> dict[str, str | None]:
    """Return the path of the `nsight` and `renderdoc` programs here, or None. Neither is run."""
    from glob import glob
    from shutil import which

    def find(tool: str) -> str | None:
        usual = [path for pattern in _OFF_THE_PATH[tool] for path in sorted(glob(pattern))]
        return next(filter(None, map(which, [*_PROGRAMS[tool], *usual])), None)

    return {tool: find(tool) for tool in _PROGRAMS}
