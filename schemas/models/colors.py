"""The colour of a range or a marker."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import ClassVar


class ProfilerColor(tuple[int, int, int, int]):
    """Red, green, blue and alpha, each from 0 to 255. With no arguments it is CYAN."""

    __slots__ = ()

    RED: ClassVar[ProfilerColor]
    GREEN: ClassVar[ProfilerColor]
    BLUE: ClassVar[ProfilerColor]
    YELLOW: ClassVar[ProfilerColor]
    CYAN: ClassVar[ProfilerColor]
    MAGENTA: ClassVar[ProfilerColor]
    ORANGE: ClassVar[ProfilerColor]

    def __new__(cls, r: int = 0, g: int = 255, b: int = 255, a: int = 255) -> ProfilerColor:
        if not all(isinstance(channel, int) and 0 <= channel <= 255 for channel in (r, g, b, a)):
            raise ValueError(f"a colour's channels are integers from 0 to 255, not {(r, g, b, a)}")
        return super().__new__(cls, (r, g, b, a))

    @property
    def r(self) -> int:
        return self[0]

    @property
    def g(self) -> int:
        return self[1]

    @property
    def b(self) -> int:
        return self[2]

    @property
    def a(self) -> int:
        return self[3]

    def __getnewargs__(self) -> tuple[int, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        return f"ProfilerColor(r={self.r}, g={self.g}, b={self.b}, a={self.a})"


ProfilerColor.RED = ProfilerColor(255, 0, 0)
ProfilerColor.GREEN = ProfilerColor(0, 255, 0)
ProfilerColor.BLUE = ProfilerColor(0, 0, 255)
ProfilerColor.YELLOW = ProfilerColor(255, 255, 0)
ProfilerColor.CYAN = ProfilerColor(0, 255, 255)
ProfilerColor.MAGENTA = ProfilerColor(255, 0, 255)
ProfilerColor.ORANGE = ProfilerColor(255, 165, 0)
