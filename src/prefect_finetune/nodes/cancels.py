"""Learning of a cancel. A worker signals the runs that it started; one in a terminal has to ask the server."""

import logging
import time
import uuid
from contextlib import AbstractContextManager

import httpx
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import StateType
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run

from prefect_finetune.errors import Cancelled
from prefect_finetune.report.progress import log, trial_context
from prefect_finetune.scores.progress import hearing_progress

_ASKING_SECONDS = 3
_SIGNAL_SECONDS = 20
"""For a worker to pass on a cancel. One that takes longer is taken for dead."""


def _is_cancelled() -> bool:
    try:
        with get_client(sync_client=True) as client:
            run = client.read_flow_run(uuid.UUID(flow_run.id))
    except ObjectNotFound:
        return True
    if run.state_type == StateType.CANCELLING and run.deployment_id:
        # The worker's signal ends this wait. If it found the run stopping already, Prefect could take it for a crash.
        trial_context.get().stop.wait(_SIGNAL_SECONDS)
    return run.state_type in (StateType.CANCELLING, StateType.CANCELLED)


class CancelWatch:
    def __init__(self) -> None:
        self._due = time.monotonic()
        self._is_cut_off = False

    def require_not_cancelled(self) -> None:
        """This may be called often. It asks the server every few seconds."""
        if reason := trial_context.get().reason_to_stop:
            raise reason
        if time.monotonic() < self._due:
            return
        try:
            if _is_cancelled():
                raise Cancelled.by_a_person()
            self._is_cut_off = False
        except httpx.HTTPError:
            if not self._is_cut_off:
                log("The Prefect API is out of reach. The job goes on.", logging.WARNING)
            self._is_cut_off = True
        self._due = time.monotonic() + _ASKING_SECONDS


def heeding_cancels() -> AbstractContextManager[None]:
    """Have a cancel end the work that is done in this process, such as asking a paid endpoint."""
    watch = CancelWatch()
    return hearing_progress(lambda *_: watch.require_not_cancelled())
