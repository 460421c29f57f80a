"""Captions, text search and the shipped steps in whole runs."""

import csv
import json
import shutil
import tarfile
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from shardmill import embed, flows, open_dataset
from shardmill.cli import main
from shardmill.embed.text.encoding import embed_phrases
from shardmill.errors import InputError
from shardmill.samples.features import FeatureSpec
from shardmill.samples.vectors import unit_rows
from shardmill.store.compaction import segment_folders
from shardmill.store.objects import Store
from shardmill.store.segments import read_index
from support.pictures import encoded, picture
from support.runs import NO_AUDIT, computed, recipe_for, rows_of
from support.towers import SIDE, WORDS, tiny_classifier, tiny_towers
from support.web import serving

PICTURES = [encoded(picture(seed), quality=95) for seed in range(12)]
EMBED = {"size": SIDE, "precision": "fp32"}


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    return tiny_towers(tmp_path_factory.mktemp("siglip"))


def cosines(model, images, texts):
    spec = FeatureSpec(model, **EMBED)
    resolved = embed.resolve(spec, "cpu")
    pictures = unit_rows(embed.load(spec, resolved, "cpu").embed(images))
    return pictures @ embed_phrases(spec, resolved, "cpu", texts).T


@pytest.fixture(scope="module")
def captions(towers):
    """For each picture, the text that the random model likes best and the one that it likes least."""
    rng = np.random.default_rng(0)
    texts = [" ".join([*rng.choice(WORDS, 2)] * 7) for _ in range(1500)]
    fits, best = cosines(towers, PICTURES, texts), []
    for row in fits:
        best.append(next(texts[place] for place in np.argsort(-row) if texts[place] not in best))
    return best, [texts[place] for place in fits.argmin(1)]


def cached_captions(store):
    names = [str(path.relative_to(store)) for path in store.glob("cache/captions/*/*.index.parquet")]
    assert {name.rpartition("/")[0] for name in names} <= set(segment_folders(Store(str(store))))
    segments = [(name.removesuffix(".index.parquet")) for name in names]
    sizes = [(store / f"{name}.pack").stat().st_size for name in segments]
    indexes = [read_index(Store(str(store)), *each) for each in zip(segments, sizes, strict=True)]
    return {key for index in indexes for key in index["key"].to_pylist()}


def test_captions_are_judged_once_and_can_be_reviewed_searched_and_forgotten(
    tmp_path, store, model, towers, captions, capsys
):
    good, bad = captions
    given = [[caption] for caption in good]
    given[:4] = [[bad[0]], [bad[1], good[1], "IMG_0001.jpg"], ["一只狗"], None]
    (tmp_path / "a").mkdir()
    for number, data in enumerate(PICTURES):
        (tmp_path / f"a/{number}.jpg").write_bytes(data)
    lines = [json.dumps({"path": f"a/{number}.jpg", "captions": own}) for number, own in enumerate(given)]
    (tmp_path / "list.jsonl").write_text("\n".join(lines))
    sources = [{"kind": "table", "uri": str(tmp_path / "list.jsonl")}]
    audit = NO_AUDIT | {"captions": "drop", "caption_model": towers}
    recipe = recipe_for(tmp_path, store, model, sources=sources, audit=audit)
    assert computed(flows.run(recipe, dry_run=True))["audit"] == 12

    first = flows.run(recipe)
    rows = rows_of(first)
    assert first.counts == {"kept": 11, "miscaptioned": 1}
    assert first.stages["embed"]["computed"] == 2 * 12
    assert (rows["a/0.jpg"]["status"], rows["a/1.jpg"]["captions"]) == ("miscaptioned", [good[1]])
    assert [name for name, row in rows.items() if row["caption_score"] is None] == ["a/2.jpg", "a/3.jpg"]
    with tarfile.open(next(Path(first.uri).glob("webdataset/*.tar"))) as shard:
        assert shard.extractfile(rows["a/1.jpg"]["id"] + ".txt").read().decode() == good[1]

    (tmp_path / "decisions.csv").write_text("id,decision\na/0.jpg,keep\na/1.jpg,keep\n")
    packs = set(store.glob("cache/captions/*/*"))
    reviewed = flows.run(recipe | {"audit": audit | {"decisions": str(tmp_path / "decisions.csv")}})
    assert (reviewed.counts, rows_of(reviewed)["a/1.jpg"]["captions"]) == ({"kept": 12}, given[1])
    assert "embed" not in computed(reviewed)
    assert flows.run(recipe, dry_run=True).version == first.version
    assert set(store.glob("cache/captions/*/*")) == packs

    dataset, ids = store / "datasets/photos", [row["id"] for row in rows.values()]
    fits = cosines(towers, PICTURES, ["a puppy"])[:, 0]
    main(["gc", "--store", str(store), "--keep-last", "1", "--keep-days", "0", "--yes"])
    assert {bad[0], *good[4:]} <= cached_captions(store)
    main(["forget", str(dataset), ids[5], "--yes"])
    assert cached_captions(store) & set(good[4:]) == set(good[4:]) - {good[5]}
    capsys.readouterr()
    main(
        ["similar", str(dataset), "--text", "a puppy", "--count", "20", "--json", "--sheet", f"{store}/s.png"]
    )
    matches = json.loads(capsys.readouterr().out)["matches"]
    expected = {ids[n]: pytest.approx(1 - fits[n], abs=2e-3) for n in range(12) if n != 5}
    assert {match["id"]: match["distance"] for match in matches} == expected
    assert matches == sorted(matches, key=lambda match: match["distance"])


def test_the_text_to_image_recipe_takes_urls_to_captioned_shards_in_one_pass(
    tmp_path, store, towers, captions
):
    recipe = yaml.safe_load((files("shardmill.deployments") / "text_to_image.yaml").read_text())
    pages = {f"/a/{number}.jpg": data for number, data in enumerate(PICTURES)}
    pages["/a/small.jpg"] = encoded(picture(99, (16, 16)))
    texts = [captions[1][0], "", "click to enlarge", *captions[0][3:], "一只狗", "a dead link"]
    with serving(pages) as site:
        with (tmp_path / "pairs.csv").open("w", newline="") as file:
            urls = map(site.url, [*pages, "/a/gone.jpg"])
            csv.writer(file).writerows([("url", "caption"), *zip(urls, texts, strict=True)])
        recipe |= {"store": str(store), "embed": EMBED | {"model": towers}}
        recipe["sources"][0]["uri"] = str(tmp_path / "pairs.csv")
        recipe["download"]["allow_private"] = True
        recipe["select"]["filters"] |= {"min_side": 32, "blurry": False}
        result = flows.run(recipe)
        recipe["steps"][0]["options"]["watermark"] = "a company logo"
        changed = flows.run(recipe)

    assert result.counts == {"kept": 9, "failed": 1, "filtered": 2, "miscaptioned": 2}
    with tarfile.open(next(Path(result.uri).glob("webdataset/*.tar"))) as shard:
        written = [shard.extractfile(each).read().decode() for each in shard if each.name.endswith(".txt")]
    assert sorted(written) == sorted(captions[0][3:])
    assert len(list(store.glob("cache/embed/*"))) == 1
    assert ("embed" in computed(changed), computed(changed)["steps"]) == (False, 10)
    expected = cosines(towers, PICTURES, ["a company logo", recipe["steps"][0]["options"]["document"]])
    row, dataset = rows_of(changed)["a/7.jpg"], open_dataset(changed.uri)
    assert [row["watermark"], row["document"]] == pytest.approx(expected[7], abs=1e-4)
    assert row["best_prompt"] == ["watermark", "document"][expected[7].argmax()]
    assert dataset.searches_text
    found = {match["id"]: match["distance"] for match in dataset.similar(text="a company logo", count=20)}
    assert found[row["id"]] == pytest.approx(1 - expected[7, 0], abs=2e-3)
    with pytest.raises(InputError, match="can't read '一只狗'"):
        dataset.similar(text="一只狗")


def test_shipped_steps_take_models_beside_the_recipe(photos, store, towers, tmp_path):
    from transformers import pipeline

    safety = tiny_classifier(tmp_path / "safety", ["normal", "Not Safe"])
    tiny_classifier(tmp_path / "beauty", ["score"])
    shutil.copytree(towers, tmp_path / "towers")
    steps = [
        {"use": "shardmill.steps:classifier", "options": {"model": "safety"}},
        {"use": "shardmill.steps:classifier", "options": {"model": "beauty", "name": "beauty"}},
        {"use": "shardmill.steps:prompts", "options": {"model": "towers", "puppy": "a puppy"}},
    ]
    select = {"where": "not_safe > 0", "strategy": "top", "by": "puppy", "total": 5}
    recipe = recipe_for(photos, store, steps=steps, select=select, embed=EMBED | {"model": towers})
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    result = flows.run(tmp_path / "recipe.yaml")
    assert flows.run(tmp_path / "recipe.yaml", dry_run=True).version == result.version

    rows, image = rows_of(result), Image.open(photos / "cat/000.jpg")
    answers = pipeline("image-classification", safety, device="cpu")(image)
    row = rows["cat/000.jpg"]
    assert (row["top_label"], row["top_score"]) == (answers[0]["label"], pytest.approx(answers[0]["score"]))
    assert {each["label"]: each["score"] for each in answers} == pytest.approx(
        {"normal": row["normal"], "Not Safe": row["not_safe"]}, abs=1e-5
    )
    assert len({row["beauty"] for row in rows.values()}) == 24
    ranked = sorted(rows.values(), key=lambda row: -row["puppy"])
    assert [row["status"] for row in ranked] == ["kept"] * 5 + ["unselected"] * 19
    assert len(list(store.glob("cache/embed/*"))) == 1


def test_a_dataset_without_text_vectors_names_the_settings(photos, store, model):
    (photos / "list.csv").write_text("path,caption\ncat/000.jpg,a cat\ncat/001.jpg,b.jpg\n")
    sources = [{"kind": "table", "uri": str(photos / "list.csv")}]
    result = flows.run(recipe_for(photos, store, model, sources=sources))
    assert any("--set audit.captions=flag" in note for note in result.notes)
    dataset = open_dataset(result.uri)
    assert not dataset.searches_text
    with pytest.raises(InputError, match=r"embed\.model=google/siglip.*audit\.captions=flag"):
        dataset.similar(text="a cat")
    with pytest.raises(InputError, match="either by an image"):
        dataset.similar()

    audit = NO_AUDIT | {"captions": "flag", "caption_model": "none"}
    rows = rows_of(flows.run(recipe_for(photos, store, sources=sources, audit=audit)))
    assert [row["flags"] for row in rows.values()] == [[], ["miscaptioned"]]
    with pytest.raises(InputError, match="can't compare pictures with text"):
        flows.run(recipe_for(photos, store, audit=audit | {"caption_model": model}))


def test_siglip_finds_swapped_captions_in_coco(data_dir, tmp_path, store):
    annotations = json.loads((data_dir / "coco/annotations/captions_val2017.json").read_text())
    names = {image["id"]: image["file_name"] for image in annotations["images"]}
    given = {names[each["image_id"]]: each["caption"] for each in annotations["annotations"]}
    paths, texts = list(given), list(given.values())
    texts[:5] = texts[25:30]
    with (tmp_path / "list.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "caption"), *zip(paths, texts, strict=True)])
    sources = [{"kind": "table", "uri": str(tmp_path / "list.csv"), "root": str(data_dir / "coco/val2017")}]
    result = flows.run(recipe_for(tmp_path, store, sources=sources, audit=NO_AUDIT | {"captions": "flag"}))
    flagged = {number for number, row in enumerate(rows_of(result).values()) if row["flags"]}
    # A swapped caption may happen to suit its new picture.
    assert flagged <= set(range(5))
    assert len(flagged) >= 4
    nearest = open_dataset(result.uri).similar(text=texts[40], count=3)
    assert paths[40] in [Path(match["source"]).name for match in nearest]
