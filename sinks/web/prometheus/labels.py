"""The values of labels."""

import hashlib

Labels = tuple[str, ...]

# The label of an overflow series, which sums up all that is past a limit on series.
OTHER = "(other)"

_MAX_CHARACTERS = 160


def label(value: object) -> str:
    """Cuts a long value, as kernels' names reach kilobytes. A digest keeps two such apart."""
    text = "" if value is None else str(value)
    if len(text) <= _MAX_CHARACTERS:
        return text
    digest = hashlib.blake2b(text.encode(), digest_size=4).hexdigest()
    return f"{text[: _MAX_CHARACTERS - 11]}...{digest}"
