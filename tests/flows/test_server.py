"""Which Prefect server a run uses, and what it says when one refuses."""

import asyncio
import os
import subprocess
import sys
import warnings

import httpx
import pytest
from prefect.settings import get_current_settings

from shardmill import flows
from shardmill.errors import ShardmillError
from shardmill.flows import server
from support.runs import recipe_for


def test_a_server_named_in_a_settings_file_ends_the_one_started_on_a_guess(prefect_server, tmp_path):
    (tmp_path / "prefect.toml").write_text(f'api.url = "{prefect_server}"')
    script = """
from shardmill.flows import server
server.start_early()
(guess,) = server.lifecycle._embedded
print(server.embedded(), guess.is_running)
"""
    environment = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    said = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert said.split() == ["None", "False"]


def test_the_embedded_server_takes_a_recipe_of_any_size(photos, store):
    classes = ["cat", "dog", "owl", *(f"{number:0200d}" for number in range(3000))]
    assert flows.run(recipe_for(photos, store, classes=classes)).counts == {"kept": 24}


@pytest.mark.parametrize(
    ("status", "text", "fix"),
    [
        (401, "Unauthorized", "PREFECT_API_AUTH_STRING"),
        (422, "Flow run parameters must be less than 524,288 bytes", "PREFECT_SERVER_API_MAX_PARAMETER_SIZE"),
    ],
)
def test_a_refusal_names_its_fix(prefect_server, status, text, fix):
    answer = httpx.Response(status, text=text, request=httpx.Request("POST", f"{prefect_server}/flow_runs/"))
    with pytest.raises(ShardmillError, match=fix), server.answering():
        answer.raise_for_status()


def test_other_users_can_neither_ask_the_server_nor_read_its_database(prefect_server):
    assert httpx.post(f"{prefect_server}/flow_runs/filter", trust_env=False).status_code == 401
    stored = list(get_current_settings().home.glob("prefect.db*"))
    assert stored
    assert {path.stat().st_mode & 0o077 for path in stored} == {0}


def test_the_password_is_the_users_own_or_new_and_is_on_no_command_line(monkeypatch):
    first = server.Server(full=False)
    monkeypatch.setenv("PREFECT_SERVER_API_AUTH_STRING", "me:hunter2")
    second = server.Server(full=False)
    for each in (first, second):
        each.stop()
        assert each.password not in " ".join(each._process.args)
    assert first.password not in (os.environ["PREFECT_API_AUTH_STRING"], second.password)
    assert second.password == "me:hunter2"


def test_a_run_under_a_running_event_loop_warns_of_nothing(prefect_server, photos, store, monkeypatch):
    # The shared server stands in for this process's own, which would take seconds to start.
    own = server.Server(full=False)
    own.stop()
    own.api_url, own.password, own.wait = prefect_server, os.environ["PREFECT_API_AUTH_STRING"], lambda: None
    monkeypatch.setattr(server, "embedded", lambda: own)

    async def cell():
        return flows.run(recipe_for(photos, store))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        assert asyncio.run(cell()).counts == {"kept": 24}
    assert [str(each.message) for each in caught if each.category is RuntimeWarning] == []
