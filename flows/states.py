"""The states that runs end in: a failure that says its cause, and runs that are no longer wanted."""

import functools
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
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
    if not (context and context.flow_run and context.flow_run.auto_scheduled):
        return
    this = context.flow_run
    due = FlowRunFilter.model_validate(
        {
            "deployment_id": {"any_": [this.deployment_id]},
            "state": {"type": {"any_": ["SCHEDULED"]}},
            "expected_start_time": {"before_": datetime.now(UTC)},
            "tags": {"all_": ["auto-scheduled"]},
        }
    )
    kept = 0
    while runs := context.client.read_flow_runs(flow_run_filter=due, offset=kept):
        for run in runs:
            # A schedule may have parameters of its own, and a run that has run before is someone's retry.
            same_work = run.parameters == this.parameters and not run.run_count
            skipped = Cancelled(name="Skipped", message="Another scheduled run did this one's work.")
            state = context.client.set_flow_run_state(run.id, skipped).state if same_work else None
            kept += not (state and state.is_cancelled())


def wait_for_child(run_id: UUID) -> State[Any]:
    """The final state of a run on another pool. If this run is stopped first, so is that one."""
    with get_client(sync_client=True) as client:
        try:
            while not ((state := client.read_flow_run(run_id).state) and state.is_final()):
                time.sleep(_POLL_SECONDS)
        except BaseException:
            client.set_flow_run_state(
                run_id, Cancelling(message="The run that started this one was stopped.")
            )
            raise
    return state
