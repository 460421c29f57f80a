"""Runs on a real two-node cluster. Each node has one core, and one has a GPU that is only a number."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.docs import ROOT
from support.models import tiny_model
from support.pictures import image_folder
from support.ray_cluster import CLIENT, HEAD, sandbox
from support.runs import command, recipe_for, shard_hashes, write_recipe
from support.servers import wait_until

pytestmark = pytest.mark.platform

OUTPUTS = [{"format": "webdataset", "shard_size": "20KB"}]
STEPS = [{"use": "custom_step:sharpness", "folder": str(ROOT / "examples")}]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    (hidden := folder / "not-shared").mkdir()
    with ThreadPoolExecutor() as pool, sandbox(folder) as cluster:
        prefect = pool.submit(cluster.start_prefect)
        head = ["--head", "--include-dashboard=false", "--ray-client-server-port=10001"]
        cluster.start_node("head", *head, hidden=hidden)
        cluster.gpu_node = cluster.start_node("gpu", f"--address={HEAD}", "--num-gpus=1", hidden=hidden)
        prefect.result()
        yield cluster


@pytest.fixture
def cluster(started):
    started.forget_notes()
    return started


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return image_folder(tmp_path_factory.mktemp("photos"), {"cat": 12, "dog": 8})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def local(started, photos, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    keys = recipe_for(photos, folder / "store", model, outputs=OUTPUTS, steps=STEPS)
    done = started.run(run_command(write_recipe(folder / "recipe.json", keys)))
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(**json.loads(done.stdout))


@pytest.fixture
def recipe(tmp_path, photos, model):
    compute = {"ray": HEAD, "part_size": 4}
    keys = recipe_for(photos, tmp_path / "store", model, outputs=OUTPUTS, steps=STEPS, compute=compute)
    return write_recipe(tmp_path / "recipe.json", keys)


def run_command(recipe, *settings):
    return command("run", recipe, "--json", *(f"--set={setting}" for setting in settings))


def assert_same(stdout, local):
    result = json.loads(stdout)
    assert result["version"] == local.version
    assert shard_hashes(result["uri"]) == shard_hashes(local.uri)
    assert len(shard_hashes(local.uri)) > 4
    graphs = [Path(uri, "neighbors.h5").read_bytes() for uri in (result["uri"], local.uri)]
    assert graphs[0] == graphs[1]


def of_stage(notes, stage):
    return [note for note in notes if note["task"].startswith(stage)]


def test_two_nodes_give_the_local_version_though_workers_are_killed(cluster, recipe, local):
    for stage in ("embed", "write webdataset"):
        cluster.order("kill", stage)
    done = cluster.run(run_command(recipe, "embed.device=cpu", "compute.part_size=1"))
    assert done.returncode == 0, done.stderr
    assert_same(done.stdout, local)
    notes = cluster.notes()
    assert [note["task"].split(":")[0] for note in notes if "action" in note] == ["embed", "write webdataset"]
    assert {note["SPY_NODE"] for note in notes if "part" in note["task"]} == {"head", "gpu"}
    assert {note["task"] for note in of_stage(notes, "neighbors: rows")} == {
        f"neighbors: rows {start} to {stop}" for start, stop in [(0, 16), (16, 20)]
    }
    assert len({note["task"] for note in of_stage(notes, "step custom_step:sharpness: part")}) == 20
    assert {note["OMP_NUM_THREADS"] for note in notes} == {"1"}
    assert not any(note["CUDA_VISIBLE_DEVICES"] for note in notes)


def test_gpu_tasks_get_a_gpu_and_load_the_model_once(cluster, recipe, local):
    done = cluster.run(run_command(recipe, f"compute.ray={CLIENT}"))
    assert done.returncode == 0, done.stderr
    assert_same(done.stdout, local)
    notes = cluster.notes()
    embeds = of_stage(notes, "embed: part")
    on_gpu = embeds + of_stage(notes, "neighbors")
    assert {(note["SPY_NODE"], note["CUDA_VISIBLE_DEVICES"]) for note in on_gpu} == {("gpu", "0")}
    assert not any(note["CUDA_VISIBLE_DEVICES"] for note in of_stage(notes, "ingest"))
    assert {note["task"] for note in embeds} == {"embed: parts 1 to 5 of 5"}
    # A process can't change GPUs, so none may serve two tasks.
    assert len({note["pid"] for note in on_gpu}) == len({note["task"] for note in on_gpu}) > 1
    assert list(Counter(note["pid"] for note in embeds if note["path"].endswith(".onnx")).values()) == [1]


SITE = """
import sys
from support.pictures import encoded, picture
from support.web import Reply, serving
with serving({f"/{n}.jpg": Reply(encoded(picture(n)), delay=0.1) for n in range(60)}) as site:
    print(site.url(), flush=True)
    sys.stdin.read()
    print(len(site.asked()), site.peak)
"""


def test_a_host_keeps_its_limit_and_a_task_s_error_keeps_its_kind(cluster, tmp_path, model):
    tests = {"PYTHONPATH": str(Path(__file__).parents[1])}
    site = cluster.start([sys.executable, "-c", SITE], env=tests, stdin=subprocess.PIPE, **PIPES)
    url = site.stdout.readline().strip()
    (tmp_path / "urls.csv").write_text("url\n" + "".join(f"{url}/{n}.jpg\n" for n in range(60)))
    keys = recipe_for("", tmp_path / "store", model, compute={"ray": HEAD, "part_size": 1})
    keys |= {"sources": [{"kind": "table", "uri": "urls.csv"}]}
    keys |= {"download": {"per_host": 2, "allow_private": True}}
    done = cluster.run(run_command(write_recipe(tmp_path / "recipe.json", keys), "embed.device=cuda"))
    assert site.communicate("")[0].split() == ["60", "2"], done.stderr
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith("shardmill: device is 'cuda', but torch finds")
    assert "Traceback" not in done.stderr


INTERRUPTED = """
import sys, time
import ray
from shardmill import flows
ray.init(sys.argv[2])
try:
    flows.run(sys.argv[1])
except KeyboardInterrupt:
    for _ in range(600):
        if ray.available_resources().get("CPU") == 2:
            sys.exit("Every core is free.")
        time.sleep(0.1)
"""


def test_ctrl_c_stops_the_tasks_though_the_program_stays_connected(cluster, recipe):
    cluster.order("hold", "ingest")
    process = cluster.start([sys.executable, "-c", INTERRUPTED, recipe, HEAD], **PIPES)
    wait_until(lambda: any("action" in note for note in cluster.notes()), "a task to start", 600)
    os.killpg(process.pid, signal.SIGINT)
    assert "Every core is free." in process.communicate(timeout=200)[1]


def test_a_store_that_the_nodes_do_not_share_is_refused(cluster, recipe):
    store = cluster.folder / "not-shared" / "store"
    done = cluster.run([*run_command(recipe), "--store", store])
    assert done.returncode == 2
    assert f"does not see the store {store}; use S3" in done.stderr
    assert cluster.notes() == []


def test_a_whole_node_may_be_lost(cluster, recipe, local):
    """Last, since the node stays lost."""
    cluster.order("hold", "ingest", "gpu")
    process = cluster.start(run_command(recipe, "embed.device=cpu", "compute.part_size=2"), **PIPES)
    [held] = wait_until(lambda: [note for note in cluster.notes() if "action" in note], "a task there", 600)
    os.killpg(cluster.gpu_node.pid, signal.SIGKILL)
    cluster.run(["sh", "-c", f"kill -9 {held['pid']}"])  # a worker has a process group of its own
    stdout, stderr = process.communicate(timeout=900)
    assert process.returncode == 0, stderr
    assert_same(stdout, local)
