"""Run a command with recording on, in it and in all its children."""

import logging
import os
import signal
import tempfile
from contextlib import ExitStack, suppress

from gputrail.pipeline.spool import Spool
from gputrail.producers.launch import recording_environment
from gputrail.schemas.errors import GputrailError
from gputrail.schemas.private_files import make_private_folder
from gputrail.schemas.settings import Settings, variable_of, variables_for_recorder

log = logging.getLogger(__name__)

_FORWARDED = {
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
}


class CannotRun(GputrailError):
    def __init__(self, program: str, error: OSError) -> None:
        fix = f"Try: python {program}" if program.endswith(".py") else "Check its name and PATH."
        super().__init__(f"cannot run {program!r}: {error.strerror}. {fix}")
        self.exit_code = 127 if isinstance(error, FileNotFoundError) else 126  # as shells do


def run(command: list[str], settings: Settings, service: str | None, version: str | None) -> int:
    """Returns the command's exit code, or minus the signal that ended it. Main thread only."""
    environment = dict(os.environ)
    recording = _spool_is_writable(settings)
    if recording:
        labels = {"service": service, "version": version}
        environment |= {variable_of(name): value for name, value in labels.items() if value}
        environment |= variables_for_recorder(settings)
        environment |= recording_environment(command)

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, we could not learn how it ended
    # Blocked before any thread is started, so that they all come to sigwaitinfo().
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED | {signal.SIGCHLD})
    with ExitStack() as afterwards:
        try:
            child = os.posix_spawnp(
                command[0],
                command,
                environment,
                setsigmask=before,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # which Python ignores
            )
            if recording and settings.kafka:
                from gputrail.app.ship import shipping_meanwhile

                afterwards.enter_context(shipping_meanwhile(settings))
            status = _wait(child)
        except OSError as error:
            raise CannotRun(command[0], error) from error
        finally:
            while signal.sigtimedwait(_FORWARDED, 0):  # those that were meant for the child
                pass
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        if recording:
            Spool(settings.spool).recover()
    return status


def _wait(child: int) -> int:
    while True:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        received = signal.sigtimedwait(_FORWARDED | {signal.SIGCHLD}, 1)
        if received is None or received.si_signo == signal.SIGCHLD:
            continue
        # The terminal sends Ctrl-C to the child too, and a second would cut its clean-up short.
        from_keyboard = received.si_pid == 0 and received.si_code > 0
        if not from_keyboard or received.si_signo == signal.SIGHUP:
            with suppress(ProcessLookupError):
                os.kill(child, received.si_signo)


def _spool_is_writable(settings: Settings) -> bool:
    """Checked here so that the warning comes once, and not from each child."""
    try:
        make_private_folder(settings.spool)
        tempfile.TemporaryFile(dir=settings.spool).close()
    except OSError as error:
        log.warning(
            "not recording: cannot use the spool (%s: %s). The program runs on; set --spool or "
            "GPUTRAIL_SPOOL to a folder that it can write.",
            settings.spool,
            error.strerror,
        )
        return False
    return True
