"""Hooks into PyTorch, CuPy and other libraries. Each waits until the program imports its library.

To add a framework, write `<package>_hooks.py` with an `instrument_<package>()` that never raises
(cupy_hooks.py is an example), and add it to FRAMEWORK_HOOKS in attach.py. For
GPUTRAIL_DISABLE to know its name, list that in native/recorder/session/settings.h.
To add a compiler, see jit/__init__.py.
"""
