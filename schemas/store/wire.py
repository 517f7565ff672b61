"""Protobuf's wire format: varints, and fields that have a length."""


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def frame(tag: int, content: bytes | memoryview) -> bytes:
    return b"".join((varint(tag), varint(len(content)), content))


def read_varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    """Returns a number's low 64 bits and where it ends. Raises IndexError if it is cut short."""
    number = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number & (2**64 - 1), at
    raise ValueError("a number is longer than ten bytes")
