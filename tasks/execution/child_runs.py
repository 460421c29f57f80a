"""Waiting for a run on another pool, through an outage of the server but not past the run's death."""

import contextlib
import time
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, State, WorkPoolStatus
from prefect.exceptions import ObjectNotFound
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from prefect.states import Cancelling, Crashed

from shardmill.errors import ShardmillError
from shardmill.tasks.execution.heartbeats import HEARTBEAT_LABEL

_POLL_SECONDS = 1
# Polls that the server answered, so that its outage is never taken for the child's silence.
_SILENT_POLLS = 180
# A machine may have to be rented, and an image pulled.
_STARTING_POLLS = 3600
_OUTAGE_POLLS = 3600


def wait_for_child(run_id: UUID) -> State[Any]:
    """The final state of a run on another pool. If this run is stopped first, so is that one."""
    with get_client(sync_client=True) as client:
        try:
            with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
                state = _watch(client, run_id)
        except ObjectNotFound as error:
            raise ShardmillError("The run on the GPU pool was deleted; run again to go on.") from error
        except BaseException:
            with contextlib.suppress(httpx.HTTPError), temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 2}):
                client.set_flow_run_state(
                    run_id, Cancelling(message="The run that started this one was stopped.")
                )
            raise
    return state


def _watch(client: SyncPrefectClient, run_id: UUID) -> State[Any]:
    last_sign: object = None
    silent = unanswered = 0
    while True:
        try:
            run = client.read_flow_run(run_id)
            state: Any = run.state
            if state.is_final():
                return state
            sign = (state.type, run.labels.get(HEARTBEAT_LABEL))
            silent = silent + 1 if sign == last_sign and not _is_queued(client, run) else 0
            last_sign, unanswered = sign, 0
            if why := _given_up(run, silent):
                client.set_flow_run_state(run_id, Crashed(message=why), force=True)
        except httpx.HTTPError as error:
            refused = isinstance(error, httpx.HTTPStatusError) and error.response.status_code in (401, 403)
            silent, unanswered = 0, unanswered + 1
            if refused or unanswered > _OUTAGE_POLLS:
                raise
        time.sleep(_POLL_SECONDS)


def _is_queued(client: SyncPrefectClient, run: FlowRun) -> bool:
    """Whether it waits behind other runs, or for someone to resume it or its pool."""
    if run.state and run.state.is_scheduled() and run.work_pool_name:
        return client.read_work_pool(run.work_pool_name).status != WorkPoolStatus.NOT_READY
    return bool(run.state and run.state.is_paused())


def _given_up(run: FlowRun, silent_polls: int) -> str | None:
    if run.state and (run.state.is_scheduled() or run.state.is_pending()):
        if silent_polls > _STARTING_POLLS:
            return f"The pool {run.work_pool_name} did not start this run in an hour; check its worker."
    elif silent_polls > _SILENT_POLLS:
        return "The GPU run sent no heartbeat for minutes; check its machine, and run again to resume."
    return None
