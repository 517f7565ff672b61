"""Label values, and the keys under which their series are kept."""

import hashlib
import json

# What has no series of its own is summed under this.
OTHER = "(other)"

_MAX_CHARACTERS = 160


def label(value: object) -> str:
    """Kernels' names reach kilobytes. Two that are cut alike stay apart, by a digest."""
    text = "" if value is None else str(value)
    if len(text) <= _MAX_CHARACTERS:
        return text
    digest = hashlib.blake2b(text.encode(), digest_size=4).hexdigest()
    return f"{text[: _MAX_CHARACTERS - 11]}...{digest}"


def key_of(*values: object) -> str:
    return json.dumps(values)


def labels_of(key: str) -> list[str]:
    return [label(value) for value in json.loads(key)]
