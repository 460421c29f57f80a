import json

import pytest
import yaml

from shardmill.cli.init import init
from shardmill.errors import InputError
from shardmill.recipe.loading import read_recipe
from shardmill.sources import list_recipe, recognise
from shardmill.store.objects import Store
from support.sources import (
    cifar_batch,
    coco_document,
    hub_parquet,
    karpathy_document,
    rows,
    tar_bytes,
    voc_files,
    write_files,
    zip_bytes,
)

PHOTOS = dict.fromkeys(["cat/1.jpg", "dog/1.jpg"], "x")
COCO = {
    f"annotations/instances_{name}.json": json.dumps(coco_document(1))
    for name in ("train2017", "val2017", "test2017")
}
COCO |= {"train2017/0001.jpg": "x", "val2017/0001.jpg": "x"}
SHARD = tar_bytes({"a.jpg": "x", "a.cls": "0"})
CASES = {
    "folder": (PHOTOS | {"notes.csv": "path,label\ncat/1.jpg,x", "info.json": "{}"}, "", "folder", 2),
    "zipped folder": ({"p.zip": zip_bytes(PHOTOS)}, "p.zip", "folder", 2),
    "tars of classes": ({"cat.tar": tar_bytes({"1.jpg": "x"})}, "", "folder", 1),
    "table": ({"t.csv": "url\nhttp://h/1"}, "t.csv", "table", 1),
    "unknown column": ({"t.csv": "Export\nart;Foto\ncat;http://h/1\n"}, "t.csv", "table", 1),
    "unknown field": ({"t.jsonl": '{"n": 1, "src": "http://h/1"}'}, "t.jsonl", "table", 1),
    "labels beside images": ({"labels.csv": "filename,label\n1.jpg,cat", "img/1.jpg": "x"}, "", "table", 1),
    "cifar": ({"c.tar.gz": tar_bytes({"c/test_batch": cifar_batch([1])}, "gz")}, "c.tar.gz", "cifar", 1),
    "coco": (COCO, "", "coco", 2),
    "coco file": (
        {k: v for k, v in COCO.items() if "val" in k},
        "annotations/instances_val2017.json",
        "coco",
        1,
    ),
    "voc": (voc_files(), "", "voc", 3),
    "karpathy": (
        {"d.json": json.dumps(karpathy_document(["val"])), "pictures/0.jpg": "x"},
        "",
        "karpathy",
        1,
    ),
    "tars": ({"0.tar": SHARD, "0.parquet": ""}, "", "webdataset", 1),
    "tar": ({"0.tar": SHARD}, "0.tar", "webdataset", 1),
    "huggingface": ({"data/train.parquet": hub_parquet([0], ["a"])}, "", "huggingface", 1),
}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SHARDMILL_STORE", raising=False)


@pytest.mark.parametrize("case", CASES)
def test_init_writes_a_recipe_that_lists(data, tmp_path, case):
    members, path, kind, count = CASES[case]
    write_files(data, members)
    init(str(data / path), name="set")
    recipe = read_recipe("set.yaml")
    listing = list_recipe(recipe, Store(recipe.store), previous_classes=[])
    assert {source.kind for source in recipe.sources} == {kind}
    assert rows(listing, "status") == ["kept"] * count
    assert (recipe.classes or []) == listing.classes
    assert str(tmp_path) not in (tmp_path / "set.yaml").read_text()


def test_class_names_stay_text_for_any_yaml_reader(data, tmp_path):
    names = sorted(["007", "no", "a: b", "#1", "null", "café", "1e3", 'it\'s "x"', "\x85", "~"])
    write_files(data, {f"{name}/1.jpg": "x" for name in names})
    init("data")
    assert yaml.safe_load((tmp_path / "data.yaml").read_text())["classes"] == names
    assert read_recipe("data.yaml").classes == names
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "data.yaml"]


def test_init_never_overwrites(data, tmp_path):
    write_files(tmp_path, {"data.yaml": "mine", "data/1.jpg": "x"})
    with pytest.raises(InputError, match=r"data\.yaml exists already"):
        init("data")
    assert (tmp_path / "data.yaml").read_text() == "mine"


def test_a_bare_folder_is_one_folder_source(data):
    assert recognise(str(write_files(data, PHOTOS))) == [{"kind": "folder", "uri": str(data)}]


KAGGLE = dict.fromkeys(["train_images/a.jpg", "train_images/b.jpg", "test_images/a.jpg"], "x")
KAGGLE |= {"train.csv": "id,label\na,cat\nb,dog", "sample_submission.csv": "id,label\na,cat"}
BOTH = [("train", "cat"), ("train", "dog")]
LAYOUTS = {
    "a competition": (KAGGLE, "", [*BOTH, ("test", None)]),
    "its table alone": (KAGGLE, "train.csv", BOTH),
    "a table of a few": (
        {"1.jpg": "x", "2.jpg": "x", "t.csv": "file,label\n1.jpg,cat"},
        "",
        [("train", None)] * 2,
    ),
    "a folder with one zip": ({"p.zip": zip_bytes(PHOTOS)}, "", BOTH),
    "a zip with notes": ({"p.zip": zip_bytes(PHOTOS | {"cat/1.txt": "blurry"})}, "p.zip", BOTH),
}


@pytest.mark.parametrize("case", LAYOUTS)
def test_no_image_is_lost_or_mislabelled_by_recognition(list_, data, case):
    members, path, expected = LAYOUTS[case]
    listing = list_(*recognise(str(write_files(data, members) / path)))
    assert rows(listing, "split", "label") == expected
    assert set(rows(listing, "status")) == {"kept"}


def test_init_says_when_images_are_missing(data, capsys):
    init(str(write_files(data, {"t.csv": "path\n1.jpg\n2.jpg", "1.jpg": "x"}) / "t.csv"))
    assert f"1 of them will fail, such as {data}/2.jpg (the file is missing)" in capsys.readouterr().out
