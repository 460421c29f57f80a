"""Each general format, opened by the reader that its users have."""

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import h5py
import lmdb
import numpy as np
import pyarrow as pa
import pytest

from shardmill.formats.lmdbdict_file import write_lmdbdict
from shardmill.samples.schema import with_columns
from support.pictures import encoded, picture
from support.versions import GENERAL_FORMATS, labelled, output, publish, sample_id, sample_table, vector_of

CLASSES = ["eel", "cat", "dog"]
BOX = {"label": "dog", "bbox": [8.0, 4.0, 32.0, 24.0], "polygons": [[8.0, 4.0, 40.0, 4.0, 40.0, 28.0]]}


@pytest.fixture(scope="module")
def samples():
    """Only one sample has each extra, so that a reader that guesses types from the first few would fail."""
    samples = labelled(40) + labelled(8, split="holdout", start=40)
    for number, sample in enumerate(samples):
        sample |= {"user.price": number / 2, "user.id": f"sku{number}"}
    samples[7] |= {"captions": ["A café", "two"], "objects": [BOX], "labels": ["dog"], "group": "g"}
    samples[7] |= {"user.stock": 3, "user.note": "new", "user.tags": ["x"]}
    samples[8] |= {"label": None, "data": encoded(picture(8), "PNG")}
    return samples


@pytest.fixture(scope="module")
def root(tmp_path_factory, samples):
    outputs = [output(format, shard_size="90KB", features=True) for format in GENERAL_FORMATS]
    return Path(publish(tmp_path_factory.mktemp("store"), samples, outputs, classes=CLASSES).uri)


@pytest.fixture(scope="module")
def expected(samples):
    return {
        sample_id(number): (sample["data"], CLASSES.index(sample["label"]) if sample["label"] else -1)
        for number, sample in enumerate(samples)
    }


@pytest.fixture
def load_dataset(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return lambda path, **options: datasets.load_dataset(str(path), cache_dir=str(tmp_path / "hf"), **options)


def read_tars(folder):
    webdataset = pytest.importorskip("webdataset")
    shards = sorted(map(str, folder.glob("*.tar")))
    return {one["__key__"]: one for one in webdataset.WebDataset(shards, shardshuffle=False)}


def test_webdataset_reads_the_tars(root, expected):
    found = read_tars(root / "webdataset")
    assert {key: (one["jpg"], int(one["cls"])) for key, one in found.items()} == expected
    rich, odd = found[sample_id(7)], found[sample_id(8)]
    assert (rich["txt"].decode(), odd["txt"]) == ("A café", b"")
    assert np.array_equal(np.load(io.BytesIO(rich["npy"])), vector_of(sample_id(7)))
    assert json.loads(odd["json"])["format"] == "png"
    record = json.loads(rich["json"])
    assert json.loads(record.pop("objects")) == [BOX]
    assert record == {
        "id": sample_id(7),
        "split": "train",
        "width": 64,
        "height": 48,
        "format": "jpeg",
        "label": "dog",
        "group": "g",
        "labels": ["dog"],
        "captions": ["A café", "two"],
        "price": 3.5,
        "user_id": "sku7",
        "stock": "3",
        "note": "new",
        "tags": '["x"]',
    }


def test_an_unlabelled_set_of_pngs_has_only_pngs_and_records(tmp_path):
    version = publish(tmp_path, [{"data": encoded(picture(number), "PNG")} for number in range(3)])
    for one in read_tars(Path(version.uri, "webdataset")).values():
        assert {name for name in one if not name.startswith("__")} == {"png", "json"}


def test_objects_follow_a_resize(tmp_path, samples, load_dataset):
    outputs = [output(format, resize=24) for format in ("webdataset", "huggingface")]
    root = Path(publish(tmp_path, [samples[7] | {"repeat": 2}], outputs).uri)
    in_tars = [
        json.loads(json.loads(one["json"])["objects"]) for one in read_tars(root / "webdataset").values()
    ]
    in_parquet = list(load_dataset(root / "huggingface")["train"]["objects"])
    assert len(in_tars) == len(in_parquet) == 2
    for (found,) in in_tars + in_parquet:
        assert (found["bbox"], found["polygons"]) == ([4, 2, 16, 12], [[4, 2, 20, 2, 20, 14]])


@pytest.mark.parametrize("format", ["webdataset", "huggingface"])
def test_datasets_keeps_versions_apart_in_its_cache(tmp_path, load_dataset, format):
    for caption in ("old", "new"):
        version = publish(tmp_path, [{"data": encoded(picture(0)), "captions": [caption]}], [output(format)])
        (row,) = load_dataset(Path(version.uri, format))["train"]
        assert row.get("json", row)["captions"] == [caption]


def test_timm_reads_the_tars(root, expected):
    pytest.importorskip("webdataset")
    from timm.data.readers.reader_wds import ReaderWds

    reader = ReaderWds(str(root / "webdataset"), split="train")
    assert len(reader) == 40
    assert sorted(label for _, label in reader) == sorted(label for _, label in list(expected.values())[:40])


def test_datasets_reads_the_tars(root, expected, load_dataset):
    splits = load_dataset(root / "webdataset")
    assert {name: len(split) for name, split in splits.items()} == {"train": 40, "holdout": 8}
    rows = {row["__key__"]: row for split in splits.values() for row in split}
    assert {key: row["cls"] for key, row in rows.items()} == {
        id: label for id, (_, label) in expected.items()
    }
    assert all(row["jpg"].size == (64, 48) for row in rows.values())
    assert rows[sample_id(7)]["json"]["captions"] == ["A café", "two"]


def test_datasets_reads_the_parquet(root, expected, load_dataset):
    splits = load_dataset(root / "huggingface")
    assert splits["holdout"].features["label"].names == CLASSES
    rows = {row["id"]: row for split in splits.values() for row in split}
    assert {id: row["label"] for id, row in rows.items()} == {
        id: label for id, (_, label) in expected.items()
    }
    rich, odd = rows[sample_id(7)], rows[sample_id(8)]
    assert odd["image"].tobytes() == picture(8).tobytes()
    assert (rich["captions"], rich["stock"], rich["tags"]) == (["A café", "two"], 3, ["x"])
    assert (odd["captions"], odd["stock"], odd["objects"]) == ([], None, [])
    assert np.array_equal(np.float32(rich["features"]), vector_of(sample_id(7)))


@pytest.mark.parametrize("format", GENERAL_FORMATS)
def test_columns_of_any_type_reach_the_output(tmp_path, monkeypatch, load_dataset, format):
    columns = {
        "score": (pa.array([0.5], pa.float32()), 0.5),
        "faces": (pa.array([[{"box": [1, 2], "name": None}]]), [{"box": [1, 2], "name": None}]),
        "tags": (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), [["a", 1]]),
        "grid": (pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 1, 2), "f4")), [1, 1]),
        "image.bytes": (pa.array([7]), 7),
    }
    table = with_columns(
        sample_table(labelled(1)), {f"user.{name}": pair[0] for name, pair in columns.items()}
    )
    monkeypatch.setattr("support.versions.sample_table", lambda _: table)
    folder = Path(publish(tmp_path, labelled(1), [output(format)]).uri, format)
    expected = {name: pair[1] for name, pair in columns.items()}
    if format == "huggingface":
        found, expected["tags"] = load_dataset(str(folder))["train"][0], [{"key": "a", "value": 1}]
    else:
        shard = next(folder.glob("train-000000.*")).read_bytes().decode("latin-1")
        record, _ = json.JSONDecoder().raw_decode(shard, re.search(r'\{"(file|id)":', shard).start())
        found = {name: json.loads(str(record[name])) for name in columns}
    assert {name: found[name] for name in columns} == expected


def test_h5py_reads_the_shards(root, expected):
    found = {}
    for path in root.glob("hdf5/*.h5"):
        with h5py.File(path) as file:
            assert list(file["classes"].asstr()) == CLASSES
            for row, id in enumerate(file["ids"].asstr()):
                found[id] = file["images"][row].tobytes(), file["labels"][row]
                assert json.loads(file["records"][row])["id"] == id
                assert np.array_equal(file["features"][row], vector_of(id))
    assert found == expected


def test_lmdb_reads_the_shards(root, expected):
    found = {}
    for path in root.glob("lmdb/*.lmdb"):
        with (
            lmdb.open(str(path), subdir=False, readonly=True, lock=False) as database,
            database.begin() as reading,
        ):
            found |= dict(reading.cursor())
    assert {
        id: (found[f"{id}.jpg".encode()], int(found[f"{id}.cls".encode()])) for id in expected
    } == expected


def test_lmdbdict_reads_the_shards(root, expected):
    lmdbdict = pytest.importorskip("lmdbdict").lmdbdict
    found = {}
    for path in root.glob("lmdb/*.lmdb"):
        database = lmdbdict(str(path))
        found |= {key: database[key] for key in database.keys()}  # noqa: SIM118
        database.env.close()
    assert {id: (found[f"{id}.jpg"], int(found[f"{id}.cls"])) for id in expected} == expected


def test_a_large_lmdb_grows_and_repeats_in_another_process(tmp_path):
    items = "((str(n * 7919 % 3001), bytes([n % 256]) * (n * n % 60_000 + 1)) for n in range(3000))"
    write_lmdbdict(tmp_path / "here", eval(items))
    program = f"import sys, shardmill.formats.lmdbdict_file as m; m.write_lmdbdict(sys.argv[1], {items})"
    environment = os.environ | {"PYTHONHASHSEED": "7", "MALLOC_PERTURB_": "90"}
    subprocess.run([sys.executable, "-c", program, tmp_path / "there"], check=True, env=environment)
    assert (tmp_path / "here").stat().st_size > 1 << 26
    same = (tmp_path / "here").read_bytes() == (tmp_path / "there").read_bytes()
    assert same


def test_image_folder_reads_the_folders(root, samples):
    from torchvision.datasets import ImageFolder

    dataset = ImageFolder(root / "folder/train")
    found = {Path(path).read_bytes(): dataset.classes[label] for path, label in dataset.samples}
    assert found == {sample["data"]: sample["label"] for sample in samples[:40] if sample["label"]}
    records = [json.loads(line) for line in (root / "folder/train-000000.jsonl").read_text().splitlines()]
    assert all((root / "folder" / record["file"]).is_file() for record in records)
    assert np.array_equal(
        np.load(root / "folder/train-000000.npy"), [vector_of(one["id"]) for one in records]
    )


def test_image_folder_sees_odd_classes_apart(tmp_path):
    from torchvision.datasets import ImageFolder

    classes = ["Cat", "cat", "../up", "a/b", ".", "nul"]
    samples = labelled(6, classes)
    samples[0]["data"] = encoded(picture(0), "GIF")
    folder = Path(publish(tmp_path, samples, [output("folder")], classes=classes).uri, "folder")
    dataset = ImageFolder(folder / "train")
    assert len(dataset) == len({name.lower() for name in dataset.classes}) == 6
    names = dict(zip(json.loads((folder / "_info.json").read_text())["folders"], classes, strict=True))
    found = {Path(path).stem: names[dataset.classes[label]] for path, label in dataset.samples}
    assert found == {sample_id(number): name for number, name in enumerate(classes)}
