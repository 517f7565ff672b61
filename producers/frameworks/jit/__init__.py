"""Hooks in just-in-time compilers, which record each compile and its stages.

To add a compiler, write `<package>_hook.py` with an `attach()` (numba_hook.py is an example). List
it in COMPILERS in schemas/models/jit_vocabulary.py, and in COMPILER_PACKAGES in ../attach.py. For
GPUTRAIL_DISABLE, add `jit_<package>` to kOptionalSources in native/recorder/session/settings.h.
"""
