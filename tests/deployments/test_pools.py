"""A Prefect server on Postgres, two process pools with real workers, and SeaweedFS."""

import contextlib
import sys
from datetime import UTC, datetime

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from shardmill.cli import main
from shardmill.store import files
from shardmill.store.versions import open_version
from support.models import tiny_model
from support.pictures import image_folder
from support.platform import PATIENCE, Api, eventually, own_environment, postgres
from support.runs import recipe_for, write_recipe
from support.servers import free_port, is_listening, running

pytestmark = pytest.mark.platform

PREFECT = [sys.executable, "-m", "prefect"]
EVERY_FIVE_SECONDS = "* * * * * */5"


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("prefect")
    with postgres() as database:
        port = free_port()
        command = [*PREFECT, "server", "start", "--no-ui", "--host", "127.0.0.1", "--port", port]
        environment = own_environment(
            tmp_path / "server",
            PREFECT_SERVER_DATABASE_CONNECTION_URL=database,
            PREFECT_SERVER_DATABASE_TIMEOUT=str(PATIENCE),
            PREFECT_SERVER_DATABASE_CONNECTION_TIMEOUT=str(PATIENCE),
        )
        with running(command, log := tmp_path / "server.log", env=environment) as server:
            eventually(lambda: server.poll() is not None or is_listening(port), "the server")
            assert server.poll() is None, log.read_text()
            api = Api(f"http://127.0.0.1:{port}/api")
            api.ask("GET", "/ready")
            yield api


@contextlib.contextmanager
def worker(pool, api, folder):
    environment = own_environment(
        folder / pool,
        PREFECT_API_URL=api.url,
        PREFECT_WORKER_QUERY_SECONDS="2",
        PREFECT_WORKER_PREFETCH_SECONDS="0",
    )
    with running([*PREFECT, "worker", "start", "--pool", pool], folder / f"{pool}.log", env=environment):
        yield


def stages_of(api, run, last):
    """Tasks are recorded in the background, so wait for the last."""
    eventually(lambda: any(name.startswith(last) for name in api.tasks(run["id"])), f"the task {last}")
    return {name.split(":")[0].split()[0] for name in api.tasks(run["id"])}


def deploy(api, recipe, *flags):
    with temporary_settings({PREFECT_API_URL: api.url}):
        main(["deploy", str(recipe), "--pool", "cpu", *flags])


def test_a_recipe_over_the_server_s_limit_is_refused_in_one_line(api, tmp_path, capsys):
    classes = [f"{number:0200d}" for number in range(3000)]
    recipe = recipe_for(tmp_path, tmp_path / "store", name="large", classes=classes)
    with pytest.raises(SystemExit):
        deploy(api, write_recipe(tmp_path / "recipe.json", recipe))
    assert capsys.readouterr().err.endswith("raise its PREFECT_SERVER_API_MAX_PARAMETER_SIZE.\n")


def test_a_schedule_builds_a_version_over_two_pools(api, seaweedfs_bucket, tmp_path):
    photos = image_folder(tmp_path / "photos", {"cat": 8, "dog": 6})
    fs, folder = files.filesystem(f"{seaweedfs_bucket}/photos")
    fs.put(str(photos), folder, recursive=True)
    store = f"{seaweedfs_bucket}/store"
    recipe = recipe_for(f"{seaweedfs_bucket}/photos", store, tiny_model(tmp_path / "model"))
    deploy(
        api, write_recipe(tmp_path / "recipe.json", recipe), "--gpu-pool", "gpu", "--cron", EVERY_FIVE_SECONDS
    )
    deployment = api.deployment("photos")

    def gpu_runs():
        return api.runs("photos", flow="shardmill-features")

    def scheduled_runs(state):
        return [run for run in api.runs("photos") if run["state_name"] == state]

    def overdue():
        return [
            run for run in api.runs("photos") if run["expected_start_time"] < datetime.now(UTC).isoformat()
        ]

    eventually(lambda: len(overdue()) > 1, "runs to come due")
    with worker("cpu", api, tmp_path), worker("gpu", api, tmp_path):
        eventually(lambda: gpu_runs() or scheduled_runs("Failed"), "a scheduled run to reach the GPU pool")
        api.ask(
            "PATCH",
            f"/deployments/{deployment['id']}/schedules/{deployment['schedules'][0]['id']}",
            {"active": False},
        )
        (first,) = [run for run in api.runs("photos") if run["run_count"]]
        first = api.ended(first["id"])
        assert first["state_name"] == "Completed", first["state"]["message"]
        assert first["auto_scheduled"]
        assert scheduled_runs("Skipped")

        (child,) = gpu_runs()
        assert (first["work_pool_name"], child["work_pool_name"]) == ("cpu", "gpu")
        assert stages_of(api, child, "neighbors") == {"embed", "neighbors"}
        on_cpu = stages_of(api, first, "publish")
        assert on_cpu >= {"list", "ingest", "audit", "select", "write", "publish"}
        assert not any(name.startswith("embed: part") for name in api.tasks(first["id"]))
        version = open_version(f"{store}/datasets/photos")
        assert version.table().num_rows == 14
        assert files.exists(f"{version.uri}/webdataset/train-000000.tar")

        # With nothing new, no GPU is rented. One of the runs that came due meanwhile may go first.
        assert api.ended(api.start("photos"))["state_name"] == "Completed"
        assert len(gpu_runs()) == 1
        assert len(scheduled_runs("Completed")) <= 3

        api.ask("PATCH", "/work_pools/gpu", {"is_paused": True})
        cancelled = api.start("photos", parameters={"refresh": ["embed"]})
        waiting = eventually(lambda: gpu_runs()[1:], "a second run on the GPU pool")[0]
        api.set_state(cancelled, type="CANCELLING")
        assert api.ended(cancelled)["state_name"] == "Cancelled"
        assert api.ended(waiting["id"])["state_name"] == "Cancelled"
