"""The main job, from a folder to batches."""

import collections
import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import webdataset
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.sorting import FlowRunSort

from shardmill import flows
from shardmill.errors import InputError
from shardmill.knn import graph, search
from shardmill.loaders import ShardLoader
from shardmill.outcome import STAGES
from shardmill.recipe import Recipe
from shardmill.store.integrity import verify
from shardmill.store.versions import open_version
from support.pictures import image_folder, picture
from support.runs import NO_AUDIT, computed, recipe_for, rows_of, shard_hashes
from support.servers import wait_until
from support.web import serving


def test_a_folder_becomes_balanced_deduplicated_shards(photos, store, model):
    shutil.copy(photos / "cat/000.jpg", photos / "cat/copy.jpg")
    (photos / "dog/broken.jpg").write_bytes(b"not a picture")

    result = flows.run(recipe_for(photos, store, model, select={"per_class": 5}))

    assert result.counts == {"kept": 14, "failed": 1, "duplicate": 1, "unselected": 10}
    rows = rows_of(result)
    assert rows["cat/copy.jpg"]["duplicate_of"] == rows["cat/000.jpg"]["id"]
    assert rows["dog/broken.jpg"]["status"] == "failed" and rows["dog/broken.jpg"]["reason"]
    assert any("owl" in note for note in result.notes)
    assert any("k is 23, not 50" in note for note in result.notes)
    tars = sorted(map(str, Path(result.uri, "webdataset").glob("*.tar")))
    labels = [int(sample["cls"]) for sample in webdataset.WebDataset(tars, shardshuffle=False)]
    assert collections.Counter(labels) == {0: 5, 1: 5, 2: 4}
    batches = list(ShardLoader(store / "datasets/photos", batch_size=8, image_size=16, num_workers=0))
    kept = {row["id"] for row in rows.values() if row["status"] == "kept"}
    assert {name for batch in batches for name in batch["id"]} == kept
    assert (store / "datasets/photos/latest").read_text().strip() == result.version
    assert verify(open_version(result.uri)) == {}
    with h5py.File(Path(result.uri, "neighbors.h5")) as file:
        assert file["indices"].shape == (24, 23) and len(file["features"]) == 24


def _task_states_of_the_last_run():
    with get_client(sync_client=True) as client:
        runs = client.read_flow_runs(sort=FlowRunSort.START_TIME_DESC, limit=1)
        tasks = client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [run.id for run in runs]}))
    states = {task.name: task.state_name for task in tasks}
    return states if states.get("publish (cached)") == "Cached" else None


def test_a_second_run_computes_nothing_and_shows_every_stage_as_cached(photos, store, model):
    first = flows.run(recipe_for(photos, store, model))
    second = flows.run(Recipe(**recipe_for(photos, store, model)))

    assert computed(first) == dict.fromkeys(set(STAGES) - {"steps"}, 24)
    assert computed(second) == {}
    assert second.stages["ingest"]["reused"] == second.stages["embed"]["reused"] == 24
    assert (second.version, first.published, second.published) == (first.version, True, False)
    states = wait_until(_task_states_of_the_last_run, "the task runs")
    assert states == {f"{stage} (cached)": "Cached" for stage in STAGES}


def test_only_what_changed_is_read_and_embedded(photos, store, model, tmp_path):
    recipe = recipe_for(photos, store, model, neighbors={"k": 3})
    flows.run(recipe)
    picture(1001).save(photos / "cat/new.jpg")
    picture(1002).save(photos / "dog/001.jpg")
    (photos / "owl/000.jpg").rename(photos / "owl/renamed.jpg")
    (photos / "cat/005.jpg").unlink()

    result = flows.run(recipe)

    assert (result.stages["ingest"]["computed"], result.stages["embed"]["computed"]) == (3, 2)
    fresh = flows.run(
        recipe, store=tmp_path / "other", overrides=["compute.workers=1", "compute.part_size=5"]
    )
    assert fresh.version == result.version
    assert shard_hashes(fresh.uri) == shard_hashes(result.uri)
    assert Path(fresh.uri, "neighbors.h5").read_bytes() == Path(result.uri, "neighbors.h5").read_bytes()


def test_both_neighbour_searches_go_on_from_the_latest_version(photos, store, model, monkeypatch):
    recipe = recipe_for(photos, store, model, neighbors={"k": 2}, splits={"val": 0.3})
    flows.run(recipe)
    picture(1001).save(photos / "cat/new.jpg")
    carried, resumed = [], graph.resumed
    monkeypatch.setattr(graph, "resumed", lambda *given: carried.append(resumed(*given)) or carried[-1])

    flows.run(recipe)

    assert [each.stale.mean() < 0.5 for each in carried] == [True, True]


def test_a_changed_select_or_decision_reruns_nothing_before_it(photos, store, model, tmp_path):
    recipe = recipe_for(photos, store, model)
    first = flows.run(recipe)
    assert set(computed(flows.run(recipe, overrides=["select.per_class=3"]))) == {
        "select",
        "write",
        "publish",
    }

    rows = rows_of(first)
    decisions = tmp_path / "decisions.csv"
    decisions.write_text(
        f"id,decision,label\n{rows['cat/001.jpg']['id']},relabel,owl\n{rows['dog/002.jpg']['id']},drop,\n"
        "missing/today.jpg,drop,\n"
    )
    reviewed = flows.run(recipe, overrides=[f"audit.decisions={decisions}"])

    assert set(computed(reviewed)) == {"select", "write", "publish"}
    assert rows_of(reviewed)["cat/001.jpg"]["label"] == "owl"
    assert rows_of(reviewed)["dog/002.jpg"]["status"] == "filtered"
    # For the next download, though it decides on no sample of this version.
    assert '["missing/today.jpg","drop","",""]' in Path(reviewed.uri, "report.html").read_text()


def test_a_moved_source_keeps_its_version_and_its_vectors(photos, store, model, tmp_path):
    first = flows.run(recipe_for(photos, store, model))
    moved = flows.run(recipe_for(photos.rename(tmp_path / "elsewhere"), store, model))
    assert moved.version == first.version
    assert "embed" not in computed(moved)


def test_refresh_computes_a_stage_again(photos, store, model):
    first = flows.run(recipe_for(photos, store, model))
    again = flows.run(recipe_for(photos, store, model), refresh=["embed", "audit"])
    assert computed(again) == {"embed": 24, "audit": 24}
    assert again.version == first.version


def test_a_leak_drops_the_training_copy_and_so_does_avoid(tmp_path, store, model):
    photos = image_folder(tmp_path / "photos", {"Train/cat": 8, "Train/dog": 8, "valid/cat": 3})
    shutil.copy(photos / "valid/cat/000.jpg", photos / "Train/cat/leak.jpg")
    benchmark = image_folder(tmp_path / "benchmark", {"any": 2}, seed=5)
    shutil.copy(benchmark / "any/000.jpg", photos / "Train/dog/taken.jpg")

    audit = {"avoid": [{"kind": "folder", "uri": str(benchmark)}]}
    result = flows.run(recipe_for(photos, store, model, audit=audit))

    assert result.splits == {"train": 16, "val": 3}
    assert {name for name, row in rows_of(result).items() if row["status"] == "leak"} == {
        "cat/leak.jpg",
        "dog/taken.jpg",
    }
    assert open_version(result.uri).classes == ["cat", "dog"]


def test_no_model_is_loaded_when_nothing_needs_features(photos, store, monkeypatch):
    monkeypatch.setattr("shardmill.embed.check_model", lambda model: pytest.fail(f"{model} was wanted"))
    overrides = [*(f"audit.{check}=ignore" for check in NO_AUDIT), "select.total=6", "select.strategy=first"]
    result = flows.run(photos, store=store, overrides=overrides)
    assert (result.name, result.counts["kept"]) == ("photos", 6)
    assert result.stages["embed"]["computed"] == result.stages["embed"]["reused"] == 0


def test_one_image_is_a_dataset(tmp_path, store, model):
    result = flows.run(recipe_for(image_folder(tmp_path / "one", {".": 1}), store, model))
    assert result.counts == {"kept": 1}


def test_your_own_vectors_stand_in_for_a_model(photos, store, tmp_path):
    keys = sorted(path.relative_to(photos).as_posix() for path in photos.rglob("*.jpg"))
    vectors = np.random.default_rng(0).normal(size=(23, 6)).astype(np.float32)
    with h5py.File(tmp_path / "own.h5", "w") as file:
        file["vectors"], file["keys"] = vectors[::-1], keys[:23][::-1]
    features = {"uri": str(tmp_path / "own.h5"), "column": "vectors", "key": "keys"}
    recipe = recipe_for(photos, store, embed={"features": features}, neighbors={"k": 4})

    result = flows.run(recipe | {"outputs": [{"format": "hdf5", "features": True}]})

    assert "no vector" in rows_of(result)[keys[23]]["reason"]
    with h5py.File(Path(result.uri, "neighbors.h5")) as file:
        assert np.array_equal(file["indices"], search(vectors, 4, metric="cosine").indices)


def test_too_many_failures_publish_nothing(photos, store):
    for path in (photos / "cat").iterdir():
        path.write_bytes(b"junk")
    (photos / "dog/000.jpg").write_bytes(b"junk")
    avoid = [{"kind": "folder", "uri": str(image_folder(photos.parent / "benchmark", {"any": 9}, seed=3))}]
    with pytest.raises(InputError, match=r"13 of 24 images failed.*max_failed"):
        flows.run(recipe_for(photos, store, audit=NO_AUDIT | {"avoid": avoid}))
    assert not (store / "datasets").exists()
    assert flows.run(recipe_for(photos, store, max_failed=0.6)).counts == {"kept": 11, "failed": 13}


def test_a_source_that_shrinks_leaves_latest_alone(photos, store):
    first = flows.run(recipe_for(photos, store))
    shutil.rmtree(photos / "cat")
    for _ in range(2):
        with pytest.raises(InputError, match="lost 12 of its 24 usable images"):
            flows.run(recipe_for(photos, store), until="ingest")
    assert open_version(store / "datasets/photos").version == first.version


def test_a_new_class_goes_at_the_end(photos, store):
    flows.run(recipe_for(photos, store))
    image_folder(photos, {"ant": 2}, seed=9)
    result = flows.run(recipe_for(photos, store))
    assert open_version(result.uri).classes == ["cat", "dog", "owl", "ant"]
    assert any("ant" in note for note in result.notes)


def test_a_store_inside_the_source_is_not_listed(photos):
    recipe = recipe_for(photos, photos / "store", outputs=[{"format": "folder"}])
    assert flows.run(recipe).version == flows.run(recipe).version


def test_a_dry_run_writes_nothing_and_foretells_the_run(photos, store, model):
    recipe = recipe_for(photos, store, model, select={"per_class": 4})
    assert (
        computed(flows.run(recipe, dry_run=True)).items() >= {"ingest": 24, "embed": 24, "write": 12}.items()
    )
    assert not store.exists()

    first = flows.run(recipe)
    unchanged = flows.run(recipe, dry_run=True)
    assert (computed(unchanged), unchanged.version, unchanged.bytes_to_write) == ({}, first.version, 0)
    assert set(computed(flows.run(recipe, overrides=["select.seed=1"], dry_run=True))) == {
        "select",
        "write",
        "publish",
    }

    picture(7).save(photos / "cat/new.jpg")
    before = sorted(store.rglob("*"))
    preview = flows.run(recipe, dry_run=True)
    assert sorted(store.rglob("*")) == before
    result = flows.run(recipe)
    for stage in ("ingest", "embed"):
        assert preview.stages[stage] == result.stages[stage] | {"seconds": 0}
    written = sum(path.stat().st_size for path in Path(result.uri, "webdataset").glob("*.tar"))
    assert written / 2 < preview.bytes_to_write < written * 2


def test_a_sole_label_counts_among_the_labels_of_a_multi_label_dataset(photos, store, tmp_path):
    picture(99).save(tmp_path / "both.jpg")
    (tmp_path / "more.jsonl").write_text('{"path": "both.jpg", "label": ["cat", "dog"]}')
    sources = [{"kind": "folder", "uri": photos}, {"kind": "table", "uri": tmp_path / "more.jsonl"}]
    result = flows.run(recipe_for(photos, store, sources=sources))
    (batch,) = ShardLoader(result.uri, image_size=8, num_workers=0)
    found = {
        label: tuple(row)
        for label, row in zip(batch["label"].tolist(), batch["labels"].tolist(), strict=True)
    }
    assert found == {0: (1, 0, 0), 1: (0, 1, 0), 2: (0, 0, 1), -1: (1, 1, 0)}


def test_a_json_file_is_a_recipe_only_if_it_has_sources(photos, tmp_path):
    from shardmill.preflight.recipes import load_recipe

    (tmp_path / "list.json").write_text(json.dumps([{"path": str(photos / "cat/000.jpg"), "label": "cat"}]))
    assert [source.kind for source in load_recipe(tmp_path / "list.json").sources] == ["table"]
    (tmp_path / "recipe.json").write_text(json.dumps(recipe_for(photos, tmp_path / "store")))
    assert [source.kind for source in load_recipe(tmp_path / "recipe.json").sources] == ["folder"]


def test_a_json_recipe_is_fetched_once(photos, store):
    from shardmill.preflight.recipes import load_recipe

    with serving({"/recipe.json": json.dumps(recipe_for(photos, store)).encode()}) as site:
        assert load_recipe(site.url("/recipe.json")).name == "photos"
    assert len(site.requests) == 1


def test_keep_last_bounds_the_store(photos, store, model):
    sizes = []
    for night in range(4):
        picture(night).save(photos / "cat/tonight.jpg")
        result = flows.run(recipe_for(photos, store, model, keep_last=2))
        # How many files of verdicts are in use depends on what tonight's picture resembles.
        sizes.append(sum(path.is_file() and "verdicts" not in path.parts for path in store.rglob("*")))
    assert len([path for path in (store / "datasets/photos").iterdir() if path.is_dir()]) == 2
    assert sizes[3] <= sizes[2]
    assert verify(open_version(result.uri)) == {}
    (newer := store / "datasets/other/0123456789abcdef").mkdir(parents=True)
    (newer / "dataset.json").write_text('{"format_version": 1000}')
    again = flows.run(recipe_for(photos, store, model, keep_last=1))
    assert computed(again) == {}
    assert "keep_last deleted nothing" in again.notes[-1]


def test_the_knn_flow_reads_and_writes_s3(bucket, tmp_path):
    from shardmill.flows.knn import knn
    from shardmill.store.files import local_copy
    from shardmill.store.objects import Store

    x = np.random.default_rng(0).normal(size=(30, 5))
    np.save(tmp_path / "x.npy", x)
    Store(bucket).write("x.npy", tmp_path / "x.npy")
    with local_copy(knn(f"{bucket}/x.npy", k=3)["out"]) as path, h5py.File(path) as file:
        assert np.array_equal(file["indices"], search(x, 3).indices)
    with pytest.raises(InputError, match="also an input"):
        knn(f"{bucket}/x.npy", f"{bucket}/x.npy", k=3)
