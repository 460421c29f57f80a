"""What the embedded server keeps in its database, and how it shares it."""

import contextlib
import sqlite3
import threading

import httpx
import pytest
from prefect import flow, task
from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from shardmill.errors import InputError
from shardmill.flows import server
from shardmill.flows.decorator import shardmill_flow
from shardmill.flows.server.database import claim_if_new
from shardmill.flows.server.own_runs import EMBEDDED_VARIABLE, KEEP_VARIABLE
from shardmill.tasks.support.artifacts import show_summary
from support.platform import PATIENCE, Api, eventually


def database():
    return contextlib.closing(
        sqlite3.connect(get_current_settings().home / "prefect.db", PATIENCE, check_same_thread=False)
    )


def rows_of(run):
    """How many tasks, log lines and artifacts a run has."""
    with database() as connection:
        return [
            connection.execute(f"SELECT count(*) FROM {table} WHERE flow_run_id = ?", [run]).fetchone()[0]
            for table in ("task_run", "log", "artifact")
        ]


def work():
    task(lambda: show_summary("history", None, [], []), name="summary")()
    return flow_run.id


theirs = flow(work, name="theirs")


@shardmill_flow("shardmill")
def ours(calls_theirs: bool = False):
    return (work(), theirs()) if calls_theirs else work()


def test_a_run_that_is_submitted_while_another_writes_waits_for_its_turn(prefect_server):
    api = Api(prefect_server)
    flow_id = api.ask("POST", "/flows/", {"name": "waiting"})["id"]
    deployment = api.ask("POST", "/deployments/", {"name": "waiting", "flow_id": flow_id})
    url = f"{prefect_server}/deployments/{deployment['id']}/create_flow_run"
    auth = tuple(get_current_settings().api.auth_string.get_secret_value().split(":", 1))
    with database() as other:
        other.execute("BEGIN IMMEDIATE")
        (release := threading.Timer(1, other.commit)).start()
        answer = httpx.post(url, json={}, auth=auth, timeout=PATIENCE, trust_env=False)
        release.join()
    assert answer.status_code == 201
    api.ask("DELETE", f"/flow_runs/{answer.json()['id']}")


def test_only_old_runs_of_our_flows_on_an_embedded_server_are_deleted(prefect_server, monkeypatch):
    api = Api(prefect_server)
    users_own = theirs()
    with monkeypatch.context() as patch:
        patch.delenv(EMBEDDED_VARIABLE)
        on_their_server = ours()
    parent, child = ours(calls_theirs=True)
    retried, old, last = ours(), ours(), ours()
    api.ask("POST", f"/flow_runs/{retried}/set_state", {"state": {"type": "RUNNING"}, "force": True})
    kept = [users_own, on_their_server, parent, child, retried, last]
    eventually(lambda: all(all(rows_of(run)) for run in [old, *kept]), "the runs to be recorded")

    def routine_events(run):
        related = {"id": [f"prefect.flow-run.{run}"]}
        chosen = {"event": {"prefix": ["prefect.task-run.", "prefect.artifact"]}, "related": related}
        return api.ask("POST", "/events/filter", {"filter": chosen})["total"]

    eventually(lambda: routine_events(child) >= 5, "the events")
    assert routine_events(on_their_server) == 0

    monkeypatch.setenv(KEEP_VARIABLE, "1")
    second = server.Server(full=False)
    try:
        second.wait()
        eventually(lambda: rows_of(old) == [0, 0, 0], "the old run to go")
    finally:
        second.stop()
    left = api.ask("POST", "/flow_runs/filter", {"flow_runs": {"id": {"any_": [old, *kept]}}})
    assert {run["id"] for run in left} == set(kept)
    assert all(all(rows_of(run)) for run in kept)
    api.ask("DELETE", f"/flow_runs/{retried}")


def test_a_database_is_ours_only_if_we_made_it(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "theirs.db")) as connection:
        connection.execute("CREATE TABLE flow_run (id)")
    before = (tmp_path / "theirs.db").read_bytes()
    assert [claim_if_new(tmp_path / name, 1) for name in ["theirs.db", "new.db"] * 2] == [False, True] * 2
    assert (tmp_path / "theirs.db").read_bytes() == before


def test_a_bad_number_of_runs_names_its_variable(monkeypatch):
    monkeypatch.setenv(KEEP_VARIABLE, "-1")
    with pytest.raises(InputError, match=KEEP_VARIABLE):
        server.Server(full=False)
