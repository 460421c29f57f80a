"""Scheduled runs that are no longer wanted."""

from datetime import UTC, datetime
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.states import Cancelled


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
