"""A deployed run shows that it is alive, and outlasts an outage of the server."""

import contextlib
import contextvars
import itertools
import threading
from collections.abc import Iterator
from typing import Any
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

HEARTBEAT_LABEL = "shardmill.heartbeat"
_HEARTBEAT_SECONDS = 15
_LEASE_SECONDS = 300
# Each waits twice as long as the last, so these cover eight minutes.
_RETRIES = 8


@contextlib.contextmanager
def heartbeats() -> Iterator[None]:
    """For the body of a flow. A run that no deployment started has nobody to tell."""
    context = FlowRunContext.get()
    if not (context and (run := context.flow_run) and run.deployment_id):
        yield
        return
    client, ended = context.client, threading.Event()
    renew = client.renew_concurrency_lease

    def renew_if_possible(lease_id: UUID, lease_duration: float) -> Any:
        with contextlib.suppress(httpx.HTTPError):
            return renew(lease_id, lease_duration)

    # Prefect ends a run whose renewal fails, and a restarted server has forgotten its leases by default.
    # The slot is still released when the run ends, and the store is safe under two runs at once.
    client.renew_concurrency_lease = renew_if_possible  # type: ignore[method-assign]
    threading.Thread(
        target=contextvars.copy_context().run, args=[_beat, client, run, ended], daemon=True
    ).start()
    try:
        with temporary_settings(
            {PREFECT_CLIENT_MAX_RETRIES: max(_RETRIES, PREFECT_CLIENT_MAX_RETRIES.value())}
        ):
            yield
            client.api_healthcheck()  # Waits for the server, which is about to be sent the final state.
    finally:
        ended.set()


def _beat(client: SyncPrefectClient, run: FlowRun, ended: threading.Event) -> None:
    """Prefect's own heartbeats are events, three minutes apart, which a setting can turn off."""
    lease = run.state and run.state.state_details.deployment_concurrency_lease_id
    with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
        for count in itertools.count():
            with contextlib.suppress(httpx.HTTPError):
                client.update_flow_run_labels(run.id, {HEARTBEAT_LABEL: count})
                if lease:  # Prefect renews it only 75 s before it expires.
                    client.renew_concurrency_lease(lease, _LEASE_SECONDS)
            if ended.wait(_HEARTBEAT_SECONDS):
                return
