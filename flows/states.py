"""The states that runs end in: a failure that says its cause, and runs that are no longer wanted."""

import functools
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Cancelling, Failed

from shardmill.errors import ShardmillError
from shardmill.store.files import redact

P = ParamSpec("P")
T = TypeVar("T")

_POLL_SECONDS = 1


def fails_with_its_cause(function: Callable[P, T]) -> Callable[P, T]:
    """For a flow. Its caller still gets the error, but the UI shows no preamble before the cause."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            on_purpose = isinstance(error, ShardmillError)
            cause = redact(str(error) if on_purpose else f"{type(error).__name__}: {error}")
            get_run_logger().error(cause, exc_info=not on_purpose)
            return Failed(message=cause, data=error)

    return call


def skip_missed_runs() -> None:
    """A scheduled run lists the sources as they are now, so it stands for all the others that are due."""
    context = FlowRunContext.get()
    if context and (this := context.flow_run) and this.auto_scheduled and this.deployment_id:
        with get_client(sync_client=True) as client:
            for run in due_runs(client, this.deployment_id):
                if run.parameters == this.parameters:  # a schedule may have its own
                    skip(client, run, "Another scheduled run did this one's work.")


def due_runs(client: SyncPrefectClient, deployment_id: UUID) -> list[FlowRun]:
    """The runs that a schedule made, whose time has come, and that have never started."""
    due = FlowRunFilter.model_validate(
        {
            "deployment_id": {"any_": [deployment_id]},
            "state": {"type": {"any_": ["SCHEDULED"]}},
            "expected_start_time": {"before_": datetime.now(UTC)},
        }
    )
    runs: list[FlowRun] = []
    while page := client.read_flow_runs(flow_run_filter=due, offset=len(runs)):
        runs += page
    return [run for run in runs if run.auto_scheduled and not run.run_count]


def skip(client: SyncPrefectClient, run: FlowRun, why: str) -> None:
    client.set_flow_run_state(run.id, Cancelled(name="Skipped", message=why))


def wait_for_child(run_id: UUID) -> State[Any]:
    """The final state of a run on another pool. If this run is stopped first, so is that one."""
    with get_client(sync_client=True) as client:
        try:
            while not ((state := client.read_flow_run(run_id).state) and state.is_final()):
                time.sleep(_POLL_SECONDS)
        except ObjectNotFound as error:
            raise ShardmillError("The run on the GPU pool was deleted; run again to go on.") from error
        except BaseException:
            client.set_flow_run_state(
                run_id, Cancelling(message="The run that started this one was stopped.")
            )
            raise
    return state
