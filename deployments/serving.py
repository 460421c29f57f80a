"""Deployments that this process runs itself, on the configured server or on one that it starts."""

import asyncio
import contextlib
import signal
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from uuid import UUID

from filelock import FileLock, Timeout
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.schedules import CronSchedule
from prefect.runner import Runner
from prefect.settings import get_current_settings
from prefect.states import Crashed

from shardmill.deployments.schedules import set_schedule
from shardmill.errors import InputError, ShardmillError
from shardmill.flows import server
from shardmill.recipe import Recipe
from shardmill.recipe.secrets import exported

_USUAL_PORT = 4200
_POLL_SECONDS = 2
_SPARE_SLOTS = 4


def serve(
    recipes: Sequence[Recipe],
    schedule: CronSchedule | None,
    port: int | None,
    on_ready: Callable[[str | None, server.Server | None], None],
) -> None:
    """Run the deployments until SIGTERM or Ctrl-C. `on_ready` gets the UI's address and the server."""
    with contextlib.ExitStack() as stack:
        embedded = None
        if not server.is_configured():
            for recipe in recipes:
                stack.enter_context(_only_server_of(recipe.name))
            embedded = _start_server(port, recipes)
            stack.callback(embedded.stop)
        elif port is not None:
            raise InputError(
                "--port is for the embedded server, but PREFECT_API_URL names another; unset one."
            )
        # Imported while the server starts; each takes seconds.
        from shardmill.deployments.definitions import connected, dataset_deployment

        if embedded:
            stack.enter_context(embedded.in_use())
        # A run that waits for its concurrency slot is started now and then, and must not keep others out.
        runner = Runner(
            "shardmill",
            query_seconds=_POLL_SECONDS,
            prefetch_seconds=_POLL_SECONDS,
            limit=len(recipes) + _SPARE_SLOTS,
            pause_on_shutdown=False,
        )
        with connected() as client:
            for recipe in recipes:
                deployment = dataset_deployment(client, exported(recipe))
                deployment.work_pool_name = None
                deployment_id: UUID = runner.add_deployment(deployment)  # type: ignore[assignment]
                set_schedule(client, deployment_id, schedule)
                if embedded:
                    end_abandoned_runs(client, deployment_id)
        on_ready(embedded.url if embedded else get_current_settings().ui_url, embedded)
        asyncio.run(_run(runner, embedded))


@contextlib.contextmanager
def _only_server_of(name: str) -> Iterator[None]:
    try:
        held = FileLock(Path(get_current_settings().home, "shardmill-serving", f"{name}.lock")).acquire(0)
    except Timeout:
        raise InputError(f"Another `shardmill serve` already serves {name}; stop that one first.") from None
    with held:
        yield


def _start_server(port: int | None, recipes: Sequence[Recipe]) -> server.Server:
    stores = [str(recipe.store) for recipe in recipes]
    if port is None:
        with contextlib.suppress(InputError):
            return server.Server(full=True, port=_USUAL_PORT, stores=stores)
    return server.Server(full=True, port=port or 0, stores=stores)


def end_abandoned_runs(client: SyncPrefectClient, deployment_id: UUID) -> None:
    """A server keeps its leases in memory, so a run that was killed with it would hold its slot for ever."""
    unfinished = FlowRunFilter.model_validate(
        {
            "deployment_id": {"any_": [deployment_id]},
            "state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}},
        }
    )
    for run in client.read_flow_runs(flow_run_filter=unfinished):
        message = "`shardmill serve` was killed during this run. Retry goes on from there."
        client.set_flow_run_state(run.id, Crashed(message=message), force=True)
    if limit := client.read_deployment(deployment_id).global_concurrency_limit:
        client.update_global_concurrency_limit(limit.name, GlobalConcurrencyLimitUpdate(active_slots=0))


async def _run(runner: Runner, embedded: server.Server | None) -> None:
    # The runner takes SIGTERM by itself. It cancels the runs in progress, whose finished parts are kept.
    signal.signal(signal.SIGINT, runner.handle_sigterm)
    running = asyncio.create_task(runner.start())
    while not running.done():
        await asyncio.wait([running], timeout=1)
        if embedded and not embedded.is_running:
            running.cancel()
            await asyncio.wait([running])
            raise ShardmillError(f"The embedded Prefect server stopped; its log is {embedded.log}.")
    await running
