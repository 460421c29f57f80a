"""A user's steps in a run."""

import json
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from shardmill import flows
from shardmill.cli import main
from shardmill.errors import InputError
from shardmill.loaders import ShardLoader
from support.pictures import picture
from support.runs import NO_AUDIT, computed, recipe_for, rows_of, write_recipe

MODULE = """
import shardmill

@shardmill.step
def redness(batch, scale=1):
    if any(image.width == 13 for image in batch.images):
        raise ValueError("an unlucky width")
    if any(image.width == 14 for image in batch.images):
        raise SystemExit(3)
    return {"red": [scale * image.resize((1, 1)).getpixel((0, 0))[0] for image in batch.images]}

@shardmill.step
def describe(batch):
    rows = batch.rows.to_pylist()
    texts = [f"{row['label']} {row['red']}" for row in rows]
    return {"text": texts, "dim": [batch.features.shape[1]] * len(batch)}

@shardmill.step
def chatty(batch):
    print("Scoring a batch.")
    return {"one": [1] * len(batch)}
"""


@pytest.fixture
def step(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "colours.py").write_text(MODULE)
    return lambda name, **options: {"use": f"colours:{name}", "options": options, "folder": str(tmp_path)}


def test_a_step_costs_what_changed_and_its_columns_reach_everything(photos, store, model, step, tmp_path):
    picture(5, (13, 13)).save(photos / "dog/unlucky.jpg")
    picture(7, (14, 14)).save(photos / "dog/exit.jpg")
    recipe = recipe_for(photos, store, model, steps=[step("redness")], select={"where": "red > 120"})
    first = flows.run(recipe)

    rows = rows_of(first)
    assert first.counts == {"kept": 12, "failed": 2, "filtered": 12}
    assert first.stages["steps"]["computed"] == first.stages["ingest"]["computed"] == 26
    assert rows["dog/unlucky.jpg"]["reason"] == (
        "the step colours:redness raised ValueError: an unlucky width (colours.py, line 7)"
    )
    assert "raised SystemExit: 3" in rows["dog/exit.jpg"]["reason"]
    assert (rows["dog/000.jpg"]["status"], rows["dog/000.jpg"]["reason"]) == ("filtered", "red > 120")
    reds = {row["id"]: row["red"] for row in rows.values() if row["status"] == "kept"}
    (batch,) = ShardLoader(first.uri, image_size=8, num_workers=0, columns=["red"])
    assert dict(zip(batch["id"], map(int, batch["red"]), strict=True)) == reds
    with tarfile.open(next(Path(first.uri, "webdataset").glob("*.tar"))) as tar:
        records = [json.load(tar.extractfile(each)) for each in tar if each.name.endswith(".json")]
    assert sorted(record["red"] for record in records) == sorted(reds.values())

    (photos / "dog/unlucky.jpg").unlink()
    (photos / "dog/exit.jpg").unlink()
    picture(6).save(photos / "cat/new.jpg")
    assert flows.run(recipe).stages["steps"] | {"seconds": 0} == {"computed": 1, "reused": 24, "seconds": 0}

    (tmp_path / "colours.py").write_text(MODULE.replace("scale * ", "1000 + "))
    assert computed(flows.run(recipe, dry_run=True))["steps"] == 25
    edited = flows.run(recipe)
    assert set(computed(edited)) == {"steps", "select", "write", "publish"}
    assert rows_of(edited)["cat/000.jpg"]["red"] == 1000 + rows["cat/000.jpg"]["red"]


def test_a_step_that_reads_rows_and_vectors_follows_them(photos, store, model, step):
    recipe = recipe_for(photos, store, model, steps=[step("redness"), step("describe")], audit=NO_AUDIT)
    before = rows_of(flows.run(recipe))["cat/000.jpg"]
    (photos / "cat/000.jpg").rename(photos / "owl/moved.jpg")

    result = flows.run(recipe)

    assert (before["text"], before["dim"] > 0) == (f"cat {before['red']}", True)
    assert rows_of(result)["owl/moved.jpg"]["text"] == f"owl {before['red']}"
    assert result.stages["steps"]["computed"] == 1


def test_vectors_are_made_when_only_a_step_asks_for_them(photos, store, model, step, monkeypatch):
    from shardmill.recipe import Recipe
    from shardmill.recipe.stages import Embed

    monkeypatch.setattr(Recipe, "embedding", Embed(model=str(model), size=32, precision="fp32"))
    recipe = recipe_for(photos, store, steps=[step("redness"), step("describe")])
    assert "embed" not in computed(flows.run(recipe | {"steps": [step("redness")]}, until="steps"))
    assert computed(flows.run(recipe))["embed"] == 24
    assert computed(flows.run(recipe)) == {}


def test_a_step_sees_a_deep_image_again_when_its_levels_change(tmp_path, store, step):
    (scans := tmp_path / "scans/bone").mkdir(parents=True)
    Image.fromarray(np.full((32, 32), 1000, np.uint16)).save(scans / "a.png")
    recipe = recipe_for(scans.parent, store, steps=[step("redness")], select={"where": "red > 0"})
    for white, red in ((5000, 51), (3000, 85)):
        recipe["sources"][0]["levels"] = [0, white]
        assert rows_of(flows.run(recipe))["bone/a.png"]["red"] == red


def test_a_wrong_column_is_found_from_one_sample(photos, store, step):
    recipe = recipe_for(photos, store, steps=[step("redness")], select={"where": "rde > 1"})
    with pytest.raises(InputError, match=r"'rde'.*its columns are id, .*, red\."):
        flows.run(recipe)
    assert flows.run(recipe | {"select": {}}, dry_run=True).stages["ingest"]["reused"] == 1


def test_what_a_step_prints_stays_out_of_the_json(photos, store, step, tmp_path, capsys):
    recipe = write_recipe(tmp_path / "recipe.json", recipe_for(photos, store, steps=[step("chatty")]))
    main(["run", str(recipe), "--json"])
    printed = capsys.readouterr()
    assert json.loads(printed.out)["published"]
    assert "Scoring a batch." in printed.err
