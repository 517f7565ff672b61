"""The shipper's other job: requests go from the control topic to the spool, and answers back."""

import math
import os
import threading
import time
from contextlib import suppress

from gputrail.pipeline.captures.control import Answers, ControlTopic, Withdrawal
from gputrail.pipeline.captures.mailbox import Mailbox
from gputrail.schemas.config.settings import Settings
from gputrail.schemas.errors import SpoolError
from gputrail.schemas.models.capture_requests import Answer, Request, Status

_ROUND_SECONDS = 0.2
_REPEAT_SECONDS = 3
_SWEEP_SECONDS = 30
_MAX_POSTED = 100
_ANSWERS_IN_A_MESSAGE = 64


class Relay:
    """All its state is in the spool, so another can take over in the middle of a capture."""

    def __init__(self, mailbox: Mailbox, settings: Settings) -> None:
        self._mailbox = mailbox
        self._host = os.uname().nodename
        self._sent: dict[str, list[Answer]] = {}
        self._repeated_at = self._swept_at = -math.inf
        self._topic = ControlTopic(settings, (Request, Withdrawal))

    def run(self, stopping: threading.Event) -> None:
        while not stopping.is_set():
            for message, age_s in self._topic.receive(_ROUND_SECONDS):
                if isinstance(message, Request):
                    self._post(message, message.wait_seconds - age_s)
                else:
                    self._mailbox.withdraw(message.capture)
            if time.monotonic() - self._swept_at >= _SWEEP_SECONDS:
                self._swept_at = time.monotonic()
                self._mailbox.sweep()
            self._send_answers()
        self._send_answers()  # how the job ended

    def _post(self, request: Request, seconds_left: float) -> None:
        if seconds_left > 0 and self._mailbox.posted() < _MAX_POSTED:
            with suppress(SpoolError):  # the shipper says what is wrong with the spool
                self._mailbox.post(request, seconds_left)
                self._topic.send(Answers(capture=request.capture, host=self._host))

    def _send_answers(self) -> None:
        """Sends the answers that changed, and repeats the running ones so a lost host shows."""
        repeating = time.monotonic() - self._repeated_at >= _REPEAT_SECONDS
        if repeating:
            self._repeated_at = time.monotonic()
        found = self._mailbox.answers()
        for capture, answers in found.items():
            sent = {answer.process: answer for answer in self._sent.get(capture, ())}
            due = [
                answer
                for answer in answers
                if answer != sent.get(answer.process)
                or (repeating and answer.status is Status.RUNNING)
            ]
            for first in range(0, len(due), _ANSWERS_IN_A_MESSAGE):
                some = due[first : first + _ANSWERS_IN_A_MESSAGE]
                self._topic.send(Answers(capture=capture, host=self._host, answers=some))
        self._sent = found

    def close(self) -> None:
        self._topic.close()
