"""No password or signature of a URL reaches the bytes of Prefect's database."""

import shutil
import uuid
from pathlib import Path

import pytest
from prefect import flow, task
from prefect.settings import get_current_settings

from shardmill import flows, tasks
from shardmill.errors import InputError
from shardmill.flows.pipeline import build
from shardmill.recipe import Recipe
from shardmill.tasks.execution.redaction import redacts_errors
from support.platform import Api, database_bytes, eventually
from support.runs import recipe_for
from support.web import serving


@pytest.fixture
def secret():
    return f"hunter-{uuid.uuid4().hex}"


@pytest.fixture
def recipe(photos, store, secret, tmp_path):
    archive = Path(shutil.make_archive(tmp_path / "photos", "zip", photos)).read_bytes()
    with serving({f"/photos.zip?sig={secret}": archive}) as site:
        url = site.url(f"/photos.zip?sig={secret}", host=f"me:{secret}@127.0.0.1")
        yield recipe_for(url, store, download={"allow_private": True})


def stored_with(text):
    """The database, once it has a text that is sent after all that matters."""
    home = get_current_settings().home
    return eventually(lambda: text.encode() in (stored := database_bytes(home)) and stored, text)


@flow
def users_own(recipe):
    return tasks.publish(tasks.write(tasks.ingest(tasks.list_sources(recipe))))


@pytest.mark.parametrize("start", [flows.run, build, lambda recipe: users_own(Recipe(**recipe))])
def test_a_run_reads_a_signed_url_that_prefect_never_sees(start, recipe, secret):
    result = start(recipe)
    assert result.counts == {"kept": 24}
    assert secret.encode() not in stored_with(result.uri)


def test_an_error_that_quotes_a_url_is_stored_without_its_secret(secret):
    import aiohttp
    from yarl import URL

    marker = uuid.uuid4().hex
    url = URL(f"https://example.com/{marker}?token={secret}")

    @task
    @redacts_errors
    def fetch(wrapped):
        error = aiohttp.ClientResponseError(aiohttp.RequestInfo(url, "GET", {}, url), (), status=403)
        if wrapped:
            raise InputError("The source can't be read.") from error
        raise error

    @flow
    def failing():
        return [fetch(wrapped, return_state=True).result(raise_on_failure=False) for wrapped in (True, False)]

    assert [type(error) for error in failing()] == [InputError, OSError]
    quoted = f"ClientResponseError: 403, message='', url='https://example.com/{marker}"
    in_log, in_state = f"client_exceptions.{quoted}", f"an exception OSError: {quoted}"
    assert secret.encode() not in stored_with(in_log) + stored_with(in_state)


def test_a_mapping_that_a_users_flow_sent_as_it_was_is_taken_back(recipe, secret, prefect_server):
    run = users_own(recipe, return_state=True).state_details.flow_run_id
    parameters = Api(prefect_server).run(run)["parameters"]
    assert parameters["recipe"]["sources"][0]["uri"].endswith("/photos.zip?sig=***")
    assert secret not in str(parameters)
