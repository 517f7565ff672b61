"""A worker's source for messages that are at hand: an imported file's, or those of a replay."""

from collections.abc import Callable, Iterator

from gputrail.pipeline.source import Message, Source


class SingleCommitSource(Source):
    """Gives all its messages to one commit, so they are stored whole or not at all.

    `messages` is called again if the commit was overtaken. Set it anew to give more.
    """

    def __init__(self, messages: Callable[[], Iterator[Message]] | None = None) -> None:
        self.messages = messages

    def read(self, seconds: float) -> Iterator[Message]:
        assert self.messages is not None
        return self.messages()

    def acknowledge(self) -> None:
        self.messages = None

    def rewind(self) -> None:
        pass

    def caught_up(self) -> bool:
        return self.messages is None
