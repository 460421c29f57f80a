"""A deployed run and the run that waits for it, when a machine dies or the server is away."""

import contextlib
import socket
import threading
import uuid
from urllib.parse import urlsplit

import pytest
from prefect import get_client
from prefect.concurrency import _leases
from prefect.flow_engine import run_flow
from prefect.settings import PREFECT_API_URL, temporary_settings

from shardmill.errors import ShardmillError
from shardmill.flows.decorator import shardmill_flow
from shardmill.tasks.execution import child_runs, heartbeats
from support.platform import PATIENCE, Api
from support.servers import free_port, wait_until

POLLS = 4


@pytest.fixture
def api(prefect_server, monkeypatch):
    monkeypatch.setattr(child_runs, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(child_runs, "_SILENT_POLLS", POLLS)
    monkeypatch.setattr(child_runs, "_STARTING_POLLS", POLLS)
    return Api(prefect_server)


@pytest.fixture
def name(api):
    """Of a deployment with one concurrency slot, and of its pool, which has no worker."""
    name = f"gpu-{uuid.uuid4().hex[:8]}"
    api.ask("POST", "/work_pools/", {"name": name, "type": "process"})
    flow = api.ask("POST", "/flows/", {"name": "shardmill"})
    deployment = {"name": name, "flow_id": flow["id"], "work_pool_name": name, "concurrency_limit": 1}
    api.ask("POST", "/deployments/", deployment)
    return name


@pytest.mark.parametrize(
    ("states", "why"),
    [([], "did not start"), (["PENDING"], "did not start"), (["PENDING", "RUNNING"], "no heartbeat")],
)
def test_a_run_whose_machine_died_is_crashed(api, name, states, why):
    run = api.start(name)
    for state in states:
        api.set_state(run, type=state)
    ended = child_runs.wait_for_child(uuid.UUID(run))
    assert (ended.name, api.run(run)["state_name"]) == ("Crashed", "Crashed")
    assert why in ended.message


def test_a_deleted_run_is_a_clear_error(api):
    with pytest.raises(ShardmillError, match="was deleted"):
        child_runs.wait_for_child(uuid.uuid4())


def forward(listener, port):
    def copy(source, target):
        with source, contextlib.suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)

    with contextlib.suppress(OSError):
        while near := listener.accept()[0]:
            far = socket.create_connection(("127.0.0.1", port))
            for ends in ((near, far), (far, near)):
                threading.Thread(target=copy, args=ends, daemon=True).start()


def test_neither_an_outage_nor_a_long_healthy_run_ends_the_wait(api, name, monkeypatch):
    run, port, polls = api.start(name), free_port(), []
    for state in ("PENDING", "RUNNING"):
        api.set_state(run, type=state)

    def between_polls(seconds):
        polls.append(seconds)
        if len(polls) == 3 * POLLS:  # Until now, connections were refused.
            listener = stack.enter_context(socket.create_server(("127.0.0.1", port)))
            threading.Thread(target=forward, args=[listener, urlsplit(api.url).port], daemon=True).start()
        if len(polls) > 3 * POLLS and not len(polls) % (POLLS // 2):
            api.ask("PATCH", f"/flow_runs/{run}/labels", {heartbeats.HEARTBEAT_LABEL: len(polls)})
        if len(polls) == 6 * POLLS:
            api.set_state(run, type="COMPLETED")

    monkeypatch.setattr(child_runs, "time", type("Clock", (), {"sleep": between_polls}))
    with (
        contextlib.ExitStack() as stack,
        temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{port}/api"}),
    ):
        assert child_runs.wait_for_child(uuid.UUID(run)).name == "Completed"


def test_a_run_sends_heartbeats_and_outlasts_a_server_that_forgot_its_lease(api, name, monkeypatch):
    monkeypatch.setattr(heartbeats, "_HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(_leases, "_RENEWAL_FRACTION", 0.0002)
    monkeypatch.setattr(_leases, "_RENEWAL_MAX_ATTEMPTS", 1)
    run = api.start(name)
    api.set_state(run, type="PENDING")
    lease = api.run(run)["state"]["state_details"]["deployment_concurrency_lease_id"]

    def beats():
        return api.run(run)["labels"].get(heartbeats.HEARTBEAT_LABEL, 0)

    @shardmill_flow("shardmill")
    def work():
        api.ask("POST", "/v2/concurrency_limits/decrement-with-lease", {"lease_id": lease})
        before = beats()
        wait_until(lambda: beats() > before + 5, "more heartbeats", PATIENCE)

    with get_client(sync_client=True) as client:
        flow_run = client.read_flow_run(uuid.UUID(run))
    assert run_flow(work, flow_run, return_type="state").name == "Completed"
