"""Reads a pickle as plain data. Python's unpickler is never used: even with no classes, a few
bytes can make it reserve gigabytes or hash a tuple for hours."""

import pickletools
from typing import Any

# A dump of 20,000 collectives with their stacks has under half of each.
_MAX_OPCODES = 8_000_000
_MAX_CONTAINERS = 1_000_000

_VALUES = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT", "NONE"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
}
_CONTAINERS = {
    *("EMPTY_LIST", "EMPTY_TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "TUPLE", "LIST"),
    *("EMPTY_DICT", "DICT"),
}
_CODE = {"GLOBAL", "STACK_GLOBAL", "INST", "OBJ", "EXT1", "EXT2", "EXT4", "PERSID", "BINPERSID"}


class NotPlainData(ValueError):
    """Its text says why, to follow "it is a pickle that"."""


def load(content: bytes) -> Any:
    """Returns what JSON could hold. A value may be there many times over, or inside itself."""
    try:
        return _load(content)
    except NotPlainData:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise NotPlainData("is damaged or cut off; copy it again") from None


def _load(content: bytes) -> Any:
    stack: list[Any] = []
    outer: list[list[Any]] = []  # the stacks below each open mark
    memo: dict[Any, Any] = {}
    containers = 0
    for count, (opcode, argument, _) in enumerate(pickletools.genops(content)):
        name = opcode.name
        containers += name in _CONTAINERS or name == "MARK"
        if count > _MAX_OPCODES or containers > _MAX_CONTAINERS or len(memo) > _MAX_CONTAINERS:
            raise NotPlainData("holds far more values than a dump does")
        if name in ("GET", "BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name in _VALUES:
            stack.append(argument)
        elif name in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if name == "MEMOIZE" else _checked_key(argument)] = stack[-1]
        elif name in ("NEWTRUE", "NEWFALSE"):
            stack.append(name == "NEWTRUE")
        elif name == "MARK":
            outer.append(stack)
            stack = []
        elif name in ("EMPTY_LIST", "EMPTY_TUPLE", "EMPTY_DICT"):
            stack.append({} if name == "EMPTY_DICT" else [])
        elif name in ("TUPLE1", "TUPLE2", "TUPLE3"):
            stack.append([stack.pop() for _ in range(int(name[-1]))][::-1])
        elif name in ("TUPLE", "LIST", "DICT"):
            items, stack = stack, outer.pop()
            stack.append(_with_items({}, items) if name == "DICT" else items)
        elif name == "APPEND":
            stack[-2].append(stack.pop())
        elif name == "APPENDS":
            items, stack = stack, outer.pop()
            stack[-1].extend(items)
        elif name == "SETITEM":
            _with_items(stack[-3], [stack.pop(-2), stack.pop()])
        elif name == "SETITEMS":
            items, stack = stack, outer.pop()
            _with_items(stack[-1], items)
        elif name in _CODE:
            raise NotPlainData(
                "names a class or a function, which could run code. Flight Recorder's never do"
            )
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise NotPlainData(f"holds more than numbers, text, lists and dicts ({name})")
    [value] = stack
    return value


def _with_items(target: dict[Any, Any], items: list[Any]) -> dict[Any, Any]:
    target.update(zip(map(_checked_key, items[::2]), items[1::2], strict=True))
    return target


def _checked_key(key: Any) -> Any:
    """Larger numbers could be chosen to have the same hash."""
    if not (isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**32)):
        raise NotPlainData("has a key that is neither text nor a small number")
    return key
