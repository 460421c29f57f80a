"""A store that the first release wrote. Every later release must pass these, with the fixture as it is."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from shardmill import flows
from shardmill.cli import main
from shardmill.errors import InputError
from shardmill.loaders import ShardDataset, ShardLoader
from shardmill.recipe import Recipe
from support.stored import BUCKET, CLASSES, FORMATS, SAMPLES, SIDE, pixels, vector
from support.web import serving

SHA256 = {
    "format-1.tar.xz": "caeecfc6b6cf41c03ac621c588c914b224296480154bd039fb78f30293fa8f63",
    "format-1.json": "4b47a769c6d766fdffc5b5720b66b1b9b8a3276067ae5a19a8abea7e486c9b77",
}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(stored, ids):
    by_id = {id: name for name, id in stored.ids.items()}
    return [by_id[id] for id in ids]


def recipe_here(stored):
    """The stored recipe, with its bucket swapped for the copy."""
    recipe = json.dumps(json.loads((stored.new / "dataset.json").read_text())["recipe"])
    return json.loads(recipe.replace(BUCKET, str(stored.root)))


@pytest.fixture
def web(monkeypatch):
    """Takes any request for the fixture's URLs, and has none of them."""
    with serving() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url())
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield proxy


@pytest.mark.parametrize("name", SHA256)
def test_the_fixture_is_the_one_that_was_stored(name):
    assert hashlib.sha256(Path(__file__).with_name(name).read_bytes()).hexdigest() == SHA256[name]


def test_both_versions_verify(stored, answer):
    for version in (stored.old, stored.new):
        checked = answer("verify", version)
        assert (checked["files"], checked["problems"]) == (len(contents(version)) - 1, {})


def test_inspect_shows_the_latest(stored, answer):
    shown = answer("inspect", stored.dataset)
    assert (shown["format_version"], shown["version"], shown["previous"]) == (
        1,
        stored.new.name,
        stored.old.name,
    )
    assert (shown["classes"], list(shown["outputs"])) == (CLASSES, FORMATS)
    assert shown["counts"] == {"kept": 8, "failed": 1, "filtered": 1, "duplicate": 1}
    assert shown["splits"] == {"train": 7, "val": 1}


def test_diff_finds_each_kind_of_change(stored, answer):
    changes = answer("diff", stored.old, stored.dataset)
    expected = {"added": "f", "removed": "dropped", "relabeled": "d", "moved": "e", "changed": "2"}
    for kind, name in expected.items():
        assert names(stored, [row["id"] for row in changes[kind]]) == [f"{name}.png"]


def test_an_export_is_the_version(stored):
    main(["export", str(stored.dataset), str(stored.root / "copy")])
    assert contents(stored.root / "copy").items() >= contents(stored.new).items()


def test_similar_ranks_by_the_stored_features(stored, answer):
    matches = answer("similar", stored.dataset, stored.ids["a.png"], "--count", 4)["matches"]
    assert names(stored, [match["id"] for match in matches]) == ["b.png", "c.png", "copy.png", "d.png"]
    distances = [np.linalg.norm(vector(seed) - vector(1)) for seed in (2, 3, 3, 4)]
    assert [match["distance"] for match in matches] == pytest.approx(distances)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("split", ["train", "val"])
def test_every_output_loads_exactly(stored, format, split):
    options = {"image_size": SIDE, "augment": False, "dtype": torch.uint8, "num_workers": 0}
    loader = ShardLoader(stored.dataset, split, format=format, **options)
    (batch,) = loader
    found = names(stored, batch["id"])
    assert sorted(found) == sorted(n for n, s in SAMPLES.items() if (s.status, s.split) == ("kept", split))
    assert loader.classes == CLASSES
    assert set(loader.samples["shop"].drop_null().to_pylist()) == {"north"}
    for row, sample in enumerate(SAMPLES[name] for name in found):
        assert np.array_equal(batch["image"][row].permute(1, 2, 0), pixels(sample.seed))
        assert np.array_equal(batch["features"][row], vector(sample.seed))
        named = {sample.label, *(box[0] for box in sample.boxes)} - {None}
        assert batch["label"][row] == (CLASSES.index(*named) if len(named) == 1 else -1)
        if split == "train":
            assert batch["labels"][row].tolist() == [name in named for name in CLASSES]
            assert batch["captions"][row] == list(sample.captions)
        assert batch["boxes"][row].tolist() == [[x, y, x + w, y + h] for _, x, y, w, h in sample.boxes]
        assert batch["box_labels"][row].tolist() == [CLASSES.index(box[0]) for box in sample.boxes]


def test_stored_loader_states_resume(stored):
    assert len(stored.loaders) > len(FORMATS)
    for saved in stored.loaders:
        loader = ShardLoader(stored.dataset, batch_size=2, image_size=SIDE, num_workers=0, **saved["options"])
        loader.load_state_dict(saved["state"])
        assert [[batch["id"] for batch in loader] for _ in range(2)] == [saved["rest"], saved["next"]]


def test_the_stored_recipes_are_valid(stored):
    for version in (stored.old, stored.new):
        recipe = json.loads((version / "dataset.json").read_text())["recipe"]
        assert Recipe(**recipe).neighbors.k == 3


def test_a_new_run_builds_on_the_originals_and_gc_spares_what_is_pinned(stored, answer, web, prefect_server):
    before = contents(stored.old) | contents(stored.store / "originals")
    result = flows.run(recipe_here(stored), overrides=["outputs=[{format: webdataset, resize: 8}]"])
    assert result.published
    assert web.requests == []
    shown = answer("inspect", stored.dataset)
    assert (shown["version"], shown["previous"], shown["classes"]) == (
        result.version,
        stored.new.name,
        CLASSES,
    )
    columns = ["id", "sha256", "split", "label", "status"]
    old, new = (pq.read_table(f"{uri}/samples.parquet", columns=columns) for uri in (stored.new, result.uri))
    assert new.to_pylist() == old.to_pylist()

    freed = answer("gc", "--store", stored.store, "--keep-last", 1, "--keep-days", 0, "--yes")
    assert freed["versions"] == [f"shapes/{stored.new.name}"]
    assert (contents(stored.old) | contents(stored.store / "originals")).items() >= before.items()


def test_gc_finds_nothing_to_free(stored, answer):
    before = contents(stored.store)
    assert answer("gc", "--store", stored.store, "--keep-last", 1, "--keep-days", 0, "--yes")["bytes"] == 0
    assert contents(stored.store).items() >= before.items()


def test_the_dataset_is_a_source(stored, prefect_server):
    checks = dict.fromkeys(("duplicates", "leaks", "labels", "outliers"), "ignore")
    recipe = {"name": "again", "sources": [{"kind": "webdataset", "uri": stored.dataset}], "audit": checks}
    result = flows.run(recipe, store=stored.root / "another")
    assert (result.counts, result.splits) == ({"kept": 8}, {"train": 7, "val": 1})
    assert pq.read_table(f"{result.uri}/objects.parquet").num_rows == 3


NEWER = "format version 1000"


@pytest.fixture
def newer(stored):
    """The latest version is of a format that keeps nothing but its number."""
    (stored.root / "recipe.json").write_text(json.dumps(recipe_here(stored)))
    (stored.new / "dataset.json").write_text('{"format_version": 1000}')
    return stored


@pytest.mark.parametrize(
    "command",
    [
        "inspect {dataset}",
        "verify {dataset}",
        "diff {old} {dataset}",
        "export {dataset} {root}/copy",
        "pin {dataset}",
        "similar {dataset} {ids[a.png]}",
        "gc --store {store} --keep-last 1 --keep-days 0 --yes",
        "init {dataset} --out {root}/new.yaml",
        "run {root}/recipe.json",
        "run {root}/recipe.json --dry-run",
        "run {dataset} --store {root}/another",
    ],
)
def test_every_command_refuses_a_newer_format_by_name(newer, command, capsys, web, prefect_server):
    def lasting():
        return [contents(newer.store / folder) for folder in ("datasets", "originals", "records", "pins")]

    before = lasting()
    with pytest.raises(SystemExit) as ending:
        main([word.format_map(vars(newer)) for word in command.split()])
    assert (ending.value.code, NEWER in capsys.readouterr().err) == (2, True)
    assert lasting() == before


def test_every_loader_refuses_a_newer_format_by_name(newer):
    from shardmill.compat.detection import COCODataset
    from shardmill.compat.efficientvit import ImageNetDataProvider

    for opener in (ShardLoader, ShardDataset, ImageNetDataProvider, lambda uri: COCODataset("", uri, True)):
        with pytest.raises(InputError, match=NEWER):
            opener(str(newer.dataset))
