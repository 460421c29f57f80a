"""Nothing is lost: damage, faults at each write, kills, and two runs at once."""

import errno
import json
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from shardmill import flows
from shardmill.errors import ShardmillError
from shardmill.store.integrity import verify
from shardmill.store.objects import Store
from shardmill.store.versions import open_version
from support.pictures import encoded, image_folder, picture
from support.runs import command, computed, recipe_for, rows_of, shard_hashes, write_recipe
from support.web import serving

SMALL_SHARDS = [{"format": "webdataset", "shard_size": "60KB"}]


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0xFF
    path.write_bytes(data)


def assert_latest_is_whole(store):
    if (store / "datasets/photos/latest").exists():
        assert verify(open_version(store / "datasets/photos")) == {}


@pytest.mark.parametrize("harm", [flip_a_byte, Path.unlink])
@pytest.mark.parametrize("pattern", ["*.pack", "*.parquet", "*.npy", "done.json"])
def test_damaged_or_missing_cache_objects_are_rebuilt(photos, store, model, harm, pattern):
    recipe = recipe_for(photos, store, model)
    first = flows.run(recipe)
    expected = shard_hashes(first.uri)
    shutil.rmtree(store / "datasets")
    for path in (store / "cache").rglob(pattern):
        harm(path)

    again = flows.run(recipe, refresh=["neighbors"] if pattern == "*.pack" else [])

    assert (again.version, shard_hashes(again.uri)) == (first.version, expected)


def test_lost_published_files_are_rebuilt_with_their_recorded_hashes(photos, store, model):
    recipe = recipe_for(photos, store, model, outputs=[*SMALL_SHARDS, {"format": "lmdb"}, {"format": "hdf5"}])
    version = open_version(flows.run(recipe).uri)
    tars = sorted(Path(version.uri, "webdataset").glob("*.tar"))

    tars[1].unlink()
    assert 0 < flows.run(recipe).stages["write"]["computed"] < 24
    assert verify(version) == {}

    flip_a_byte(tars[0])
    assert list(verify(version)) == [f"webdataset/{tars[0].name}"]
    flows.run(recipe, refresh="write")
    assert verify(version) == {}

    shutil.rmtree(store / "cache")
    for path in version.files:
        Path(version.uri, path).unlink()
    flows.run(recipe)
    assert verify(version) == {}


def test_a_shard_that_comes_out_otherwise_is_not_repaired(photos, store):
    recipe = recipe_for(photos, store)
    version = open_version(flows.run(recipe).uri)
    shard = "webdataset/train-000000.tar"
    version.files[shard]["sha256"] = "0" * 64
    Path(version.uri, "dataset.json").write_text(json.dumps(version.manifest))
    Path(version.uri, shard).unlink()
    with pytest.raises(ShardmillError, match=r"\.tar is lost.*recorded hash"):
        flows.run(recipe)
    assert not Path(version.uri, shard).exists()


def test_a_lost_table_is_rebuilt_after_the_source_moved(photos, store, tmp_path):
    Path(flows.run(recipe_for(photos, store)).uri, "samples.parquet").unlink()
    assert flows.run(recipe_for(photos.rename(tmp_path / "moved"), store)).counts == {"kept": 24}
    assert_latest_is_whole(store)


def test_a_version_that_a_power_cut_emptied_comes_back_with_its_class_numbers(photos, store):
    flows.run(recipe_for(photos, store))
    first = flows.run(recipe_for(image_folder(photos, {"ant": 2}, seed=9), store))
    shards = shard_hashes(first.uri)
    for path in Path(first.uri).rglob("*.*"):
        path.write_bytes(b"")

    again = open_version(flows.run(recipe_for(photos, store)).uri)

    assert (again.version, again.classes) == (first.version, ["cat", "dog", "owl", "ant"])
    assert len(again.table()) == 26 and shard_hashes(again.uri) == shards
    assert all(entry["bytes"] for entry in again.files.values())


@pytest.mark.parametrize(
    ("written", "lost"),
    [(r"cache/embed/.*index", "cache/embed/**/*.index.parquet"), (r".*/report.html", "datasets/**/*.tar")],
)
def test_what_vanishes_in_mid_run_is_made_again(photos, store, model, monkeypatch, written, lost):
    put, once = Store._put, [lost]

    def then_lose(self, path, content, *, replace):
        put(self, path, content, replace=replace)
        if re.match(written, path) and once:
            next(store.glob(once.pop())).unlink()

    monkeypatch.setattr(Store, "_put", then_lose)
    assert flows.run(recipe_for(photos, store, model)).counts == {"kept": 24}
    assert not once
    assert_latest_is_whole(store)


def test_a_file_changed_behind_its_time_stamp_is_caught_when_written(photos, store):
    path = photos / "cat/bitmap.bmp"
    picture(1).save(path)
    before = rows_of(flows.run(recipe_for(photos, store)))["cat/bitmap.bmp"]["sha256"]
    stat = path.stat()
    picture(2).save(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    result = flows.run(recipe_for(photos, store, outputs=SMALL_SHARDS))

    assert rows_of(result)["cat/bitmap.bmp"]["sha256"] != before
    assert result.stages["ingest"]["computed"] == 1


def text_of(path):
    if path.suffix == ".parquet":
        return str(pq.read_table(path).to_pylist())
    return str(path.read_bytes()) if path.is_file() else ""


def test_downloads_outlive_their_urls_and_the_cache(tmp_path, store):
    with serving({f"/{n}.jpg?X-Amz-Signature=hush-hush": encoded(picture(n)) for n in range(5)}) as site:
        urls = [site.url(f"/{n}.jpg?X-Amz-Signature=hush-hush") for n in range(6)]
        (tmp_path / "urls.csv").write_text("url,label\n" + "".join(f"{url},a\n" for url in urls))
        sources = [{"kind": "table", "uri": str(tmp_path / "urls.csv")}]
        recipe = recipe_for(None, store, sources=sources, download={"allow_private": True}, keep_last=1)
        first = flows.run(recipe)
    signed = {path.relative_to(store).parts[:2] for path in store.rglob("*") if "hush-hush" in text_of(path)}
    assert signed == set()
    shutil.rmtree(store / "cache")

    again = flows.run(recipe, overrides=["outputs.0.format=folder"])

    assert first.counts == again.counts == {"kept": 5, "failed": 1}
    assert "hush-hush" not in str(open_version(again.uri).table().to_pylist())
    assert not any(b"hush-hush" in path.read_bytes() for path in Path(again.uri).rglob("*.*"))


def test_a_fault_at_each_write_in_turn_loses_nothing(photos, store, tmp_path, model, monkeypatch):
    """Each run starts from what the last one left, and its disk fills up one write later."""
    recipe = recipe_for(photos, store, model, outputs=SMALL_SHARDS, compute={"workers": 1})
    flows.run(recipe)
    picture(99).save(photos / "cat/new.jpg")
    undisturbed = flows.run(recipe, store=shutil.copytree(store, tmp_path / "undisturbed"))
    put, refused, full = Store._put, set(), threading.Event()

    def fill_up(self, path, content, *, replace):
        # Segments, leases and the write stage's inputs may get new names in each run.
        write = re.sub(r"\d{20}-\w{8}|(?<=-)[0-9a-f]{32}|(?<=/)[0-9a-f]{16}(?=-)", "*", path)
        if not full.is_set() and write not in refused:
            refused.add(write)
            full.set()
        if full.is_set():
            raise OSError(errno.ENOSPC, "No space left on device")
        put(self, path, content, replace=replace)

    monkeypatch.setattr(Store, "_put", fill_up)
    result = None
    while result is None:
        full.clear()
        try:
            result = flows.run(recipe)
        except (OSError, ShardmillError) as error:
            assert "No space left" in str(error)
        assert_latest_is_whole(store)

    assert len(refused) > 40
    assert open_version(store / "datasets/photos").version == undisturbed.version
    assert shard_hashes(result.uri) == shard_hashes(undisturbed.uri)


def test_a_fault_that_passes_is_retried(photos, store, monkeypatch):
    put, faults = Store._put, ["tar"]

    def flaky(self, path, content, *, replace):
        if path.endswith(".tar") and faults:
            raise ConnectionResetError(faults.pop())
        put(self, path, content, replace=replace)

    monkeypatch.setattr(Store, "_put", flaky)
    assert flows.run(recipe_for(photos, store)).counts == {"kept": 24}
    assert not faults


@pytest.fixture
def long_job(tmp_path):
    photos = image_folder(tmp_path / "many", {"cat": 200, "dog": 200})
    recipe = recipe_for(photos, tmp_path / "store", outputs=SMALL_SHARDS, compute={"part_size": 10})
    recipe["outputs"] = [{"format": "webdataset", "shard_size": "100KB"}]
    return recipe, write_recipe(tmp_path / "recipe.yaml", recipe)


def start(recipe_file):
    return subprocess.Popen(
        command("run", recipe_file), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def stop_at(process, store, pattern, how):
    while process.poll() is None and not any(store.glob(pattern)):
        time.sleep(0.002)
    process.send_signal(how)
    return process.communicate(timeout=60)[1]


def test_kills_and_ctrl_c_keep_finished_parts_and_change_no_byte(long_job, store, tmp_path):
    recipe, recipe_file = long_job
    stopped = start(recipe_file)
    said = stop_at(stopped, store, "cache/ingest/**/*.index.parquet", signal.SIGINT)
    assert stopped.returncode == 1 and "finished parts are kept" in said and "Traceback" not in said
    assert 0 < flows.run(recipe, dry_run=True).stages["ingest"]["reused"] < 400

    for pattern in ("datasets/*/*/webdataset/*.tar", "datasets/*/*/report.html"):
        stop_at(start(recipe_file), store, pattern, signal.SIGKILL)
        assert_latest_is_whole(store)

    result, undisturbed = flows.run(recipe), flows.run(recipe, store=tmp_path / "undisturbed")
    assert "ingest" not in computed(result)
    assert (result.version, shard_hashes(result.uri)) == (undisturbed.version, shard_hashes(undisturbed.uri))
    assert_latest_is_whole(store)


def test_two_runs_at_once_on_embedded_servers_agree(long_job, store, monkeypatch):
    monkeypatch.delenv("PREFECT_API_URL")
    processes = [start(long_job[1]) for _ in range(2)]
    outputs = [process.communicate(timeout=300) for process in processes]

    assert [process.returncode for process in processes] == [0, 0], outputs
    version = open_version(store / "datasets/photos")
    assert verify(version) == {}
    for summary, progress in outputs:
        assert f"{version.uri}/report.html" in summary
        starts = ("Reading", "ingest", "write")
        assert all(line.startswith(starts) for line in progress.split("\n") if line), progress
