"""Run a command with recording on, in it and in all its children."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from gputrail.app.job import Job
from gputrail.app.own_command import own_command
from gputrail.app.run_ingest import SummaryRequest, ingesting_meanwhile
from gputrail.pipeline.spool.files import Spool
from gputrail.producers.launch.environment import record_exit, record_launch, recording_environment
from gputrail.producers.launch.runs import LAUNCH_VARIABLE
from gputrail.producers.launch.tracer_providers import OTEL_FILE_PREFIX, OTEL_VARIABLE
from gputrail.schemas.config.settings import Settings, variable_of, variables_for_recorder
from gputrail.schemas.store.private_files import make_private_folder

log = logging.getLogger(__name__)


def run(
    command: list[str],
    settings: Settings,
    service: str | None,
    version: str | None,
    *,
    delivers: bool = True,
) -> int:
    """Returns the command's exit code, or minus the signal that ended it. Main thread only.

    If it `delivers`, the events go on to the store or the broker while the command runs.
    What went to the store is then summed up on stderr, where a hang is told at once.
    """
    explain_command = own_command("explain", settings, "store")  # before the variables are set
    hangs_command = own_command("hangs", settings, "store")
    added: dict[str, str] = {}
    if recording := _spool_is_writable(settings):
        os.environ.update(_variables_for_destination(settings))
        if settings.kafka is None and not settings.names_a_store:
            _warn_if_left_to_no_shipper(Spool(settings.spool))
        labels = {"service": service, "version": version}
        added = {variable_of(name): value for name, value in labels.items() if value}
        added |= variables_for_recorder(settings) | recording_environment(command)

    with ExitStack() as delivery:
        if recording and settings.otel:
            added |= delivery.enter_context(_asking_for_spans())
        job = Job(command, os.environ | added)
        if recording:
            record_launch(added)
        rounds = None
        if recording and delivers and settings.kafka:
            from gputrail.app.ship import shipping_meanwhile

            delivery.enter_context(shipping_meanwhile(settings))
        elif recording and delivers:
            rounds = delivery.enter_context(
                ingesting_meanwhile(settings, added[LAUNCH_VARIABLE], hangs_command)
            )
        status = job.wait()
        if recording:
            record_exit(status, job.was_terminated)
        if rounds and status == 0:
            rounds.note_success()
        if rounds and not settings.quiet and not job.was_terminated:
            rounds.summary_request = SummaryRequest(added[LAUNCH_VARIABLE], explain_command)
        with job.afterwards(), delivery.pop_all():
            if recording:
                Spool(settings.spool).recover()
    return status


@contextmanager
def _asking_for_spans() -> Iterator[dict[str, str]]:
    """Yield the variable that turns --otel on in the job, and warn if no process acted on it."""
    try:
        descriptor, path = tempfile.mkstemp(prefix=OTEL_FILE_PREFIX)
        os.close(descriptor)
    except OSError:  # there is no folder for temporary files, which costs only the warning
        yield {OTEL_VARIABLE: "on"}
        return
    try:
        yield {OTEL_VARIABLE: path}
    finally:
        was_left = False
        with suppress(OSError):
            os.unlink(path)
            was_left = True
    if was_left:
        log.warning(
            "--otel stored no spans, as no Python process on this host made a TracerProvider of "
            "opentelemetry-sdk. Put `opentelemetry-instrument` before the command, or turn on the "
            "server's own tracing."
        )


def _warn_if_left_to_no_shipper(spool: Spool) -> None:
    claim = spool.claimant()
    if claim and not spool.is_served(claim):
        log.warning(
            "this spool goes to %s, and no shipper is running, so the events wait there. Start "
            "`gputrail ship`, or take the spool back with `gputrail ingest --once`.",
            claim,
        )


def _variables_for_destination(settings: Settings) -> dict[str, str]:
    """Name the job's topic or store. The default store is not, so a later shipper gets the job."""
    names = ["kafka", "kafka_topic"] if settings.kafka else []
    if settings.names_a_store:
        names.append("store")
    return {variable_of(name): str(getattr(settings, name)) for name in names}


def _spool_is_writable(settings: Settings) -> bool:
    """This is checked here so that the warning comes once, and not from each child."""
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
