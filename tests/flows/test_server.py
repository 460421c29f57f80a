"""Which Prefect server a run uses, and what it says when one refuses."""

import os
import subprocess
import sys
import uuid

import httpx
import pytest

from shardmill import flows
from shardmill.errors import ShardmillError
from shardmill.flows import server
from shardmill.flows.states import wait_for_child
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


def test_a_deleted_run_on_the_gpu_pool_is_a_clear_error():
    with pytest.raises(ShardmillError, match="was deleted"):
        wait_for_child(uuid.uuid4())
