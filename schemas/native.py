"""The compiled extension, which all other modules import from here. `_native.pyi` has its types.

The extension has no source file, so import-linter would read an import statement for it as an
import of the whole package.
"""

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gputrail._native import *  # noqa: F403

_extension = import_module("gputrail._native")
globals().update((name, value) for name, value in vars(_extension).items() if name[0] != "_")

# The folder of the extension, which also holds lib/ and include/.
PREFIX = str(_extension.__file__).rpartition("/")[0]
