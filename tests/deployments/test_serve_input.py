"""What `shardmill serve` refuses, before it starts anything."""

import signal
import socket

import pytest
from filelock import FileLock
from prefect.settings import PREFECT_API_URL, PREFECT_HOME, temporary_settings

from shardmill.cli import main
from support.pictures import image_folder
from support.runs import recipe_for, write_recipe


@pytest.fixture
def recipe(tmp_path):
    photos = image_folder(tmp_path / "photos", {"cat": 1})
    return write_recipe(tmp_path / "recipe.json", recipe_for(photos, tmp_path / "store"))


@pytest.fixture
def refusal(tmp_path, capsys):
    def refuse(*arguments, server=""):
        settings = {PREFECT_API_URL: server, PREFECT_HOME: tmp_path}
        with temporary_settings(settings), pytest.raises(SystemExit) as ending:
            main(["serve", *map(str, arguments)])
        assert ending.value.code == 2
        return capsys.readouterr().err

    handler = signal.getsignal(signal.SIGTERM)
    yield refuse
    signal.signal(signal.SIGTERM, handler)


def test_no_recipe(refusal):
    assert "at least one recipe" in refusal()


@pytest.mark.parametrize("cron", ["nightly", "61 * * * *", "", "0 2 30 2 *"])
def test_a_bad_schedule(refusal, recipe, cron):
    assert "--cron" in refusal(recipe, "--cron", cron)


def test_two_recipes_of_one_name(refusal, recipe):
    assert "both named photos" in refusal(recipe, recipe.parent / "photos")


def test_a_busy_port(refusal, recipe):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} can't be used" in refusal(recipe, "--port", port)
        assert "--port is for the embedded" in refusal(recipe, "--port", 1, server=f"http://127.0.0.1:{port}")


def test_a_dataset_that_is_being_served(refusal, recipe, tmp_path):
    with FileLock(tmp_path / "shardmill-serving" / "photos.lock"):
        assert "already serves photos" in refusal(recipe)
