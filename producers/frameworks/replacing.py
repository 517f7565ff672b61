"""Replaces a library's functions, also in the modules that have imported them by name."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def replace_everywhere(replacements: dict[int, Callable[..., Any]]) -> None:
    """The keys are the ids of the functions to replace."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            names = vars(module)
            for name, value in names.copy().items():
                if id(value) in replacements:
                    names[name] = replacements[id(value)]
