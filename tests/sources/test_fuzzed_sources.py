"""Each damaged file is either listed or refused with an InputError. SHARDMILL_FUZZ_ROUNDS makes it longer."""

import contextlib
import json
import os
import random
import shutil
import zipfile

import pytest

from shardmill.errors import InputError
from shardmill.store.tables import to_parquet
from support.sources import (
    cifar_batch,
    coco_document,
    hub_parquet,
    karpathy_document,
    tar_bytes,
    voc_files,
    write_files,
    zip_bytes,
)

ROUNDS = int(os.environ.get("SHARDMILL_FUZZ_ROUNDS", "30"))
MARKS = [
    b'"',
    b",",
    b"\n",
    b"\0",
    b"\xff\xff\xff\xff",
    b"../",
    b"-1",
    b"1e999",
    b"\\ud800",
    b"{",
    b"<",
    b"\t",
]
VALUES = [
    None,
    True,
    -1,
    2**70,
    1.5,
    float("nan"),
    "",
    "x",
    "../\0",
    [],
    [[]],
    [None],
    [1, "a"],
    {},
    {"a": {}},
]
SHARD = {"a.jpg": "x", "a.cls": "1", "a.json": '{"label": "cat", "n": [1]}', "b" * 120 + ".png": "y"}
COCO = coco_document(2)
COCO["annotations"][0] |= {"keypoints": [1, 2, 2], "segmentation": {"size": [48, 64], "counts": [3000, 72]}}
RECORD = {"path": "a.jpg", "label": "cat", "caption": ["x"], "split": "val", "group": 1, "more": {"a": 1}}
FILES = {
    "t.csv": ("table", b'path,label,caption,split\na.jpg,cat,"one, two",val\nhttp://h/b.jpg,,x,\n'),
    "t.txt": ("table", b"a.jpg 1\nb.jpg 2\n"),
    "t.jsonl": ("table", f"{json.dumps(RECORD)}\n".encode() * 2),
    "coco.json": ("coco", json.dumps(COCO).encode()),
    "karpathy.json": ("karpathy", json.dumps(karpathy_document()).encode()),
    "a.xml": ("voc", voc_files()["Annotations/a.xml"].encode()),
    "data_batch_1": ("cifar", cifar_batch([1], protocol=4)),
    "s.tar": ("webdataset", tar_bytes(SHARD)[:6144]),
    "s.tar.gz": ("webdataset", tar_bytes(SHARD, "gz")),
    "a.zip": ("folder", zip_bytes(SHARD)),
    "stored.zip": ("folder", zip_bytes(SHARD, zipfile.ZIP_STORED)),
    "h.parquet": ("huggingface", hub_parquet([0, 1], ["a", "b"], note=["x", "y"])),
}


def with_bytes_changed(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        # Headers and trailers hold the structure.
        near = rng.randrange(min(len(content), 200) + 1)
        at = rng.choice([near, len(content) - near, rng.randrange(len(content) + 1)])
        new = rng.choice([rng.choice(MARKS), rng.randbytes(1), b""])
        content[at : at + rng.choice([len(new), len(new), 0, 9])] = new
    return bytes(content)


def with_values_changed(node, rng, share):
    if rng.random() < share:
        return rng.choice(VALUES)
    if isinstance(node, dict):
        return {
            key: with_values_changed(value, rng, share) for key, value in node.items() if rng.random() > share
        }
    return [with_values_changed(value, rng, share) for value in node] if isinstance(node, list) else node


def lists_or_refuses(list_, folder, name, kind, content):
    write_files(folder, {name: content, "a.jpg": "x"})
    source = {"kind": kind, "uri": folder if kind in ("coco", "karpathy", "voc") else folder / name}
    with contextlib.suppress(InputError):
        listing = list_(source | ({"annotations": folder / name} if kind in ("coco", "karpathy") else {}))
        assert to_parquet(listing.samples) and to_parquet(listing.objects)
        assert all((row["status"] == "failed") == bool(row["reason"]) for row in listing.samples.to_pylist())
        assert all(row["uri"] or row["reason"] for row in listing.samples.to_pylist())
    shutil.rmtree(folder)


@pytest.mark.parametrize("name", FILES)
def test_changed_bytes(list_, data, name):
    kind, content = FILES[name]
    for seed in range(ROUNDS):
        lists_or_refuses(
            list_, data / str(seed), name, kind, with_bytes_changed(content, random.Random(seed))
        )


@pytest.mark.parametrize(
    ("kind", "document"),
    [
        ("coco", COCO),
        ("karpathy", karpathy_document()),
        ("table", [RECORD] * 2),
        ("webdataset", RECORD | {"labels": ["a"], "captions": ["b"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_changed_json_values(list_, data, kind, document):
    for seed in range(ROUNDS):
        content = json.dumps(with_values_changed(document, random.Random(seed), 0.04 * (1 + seed % 4)))
        if kind == "webdataset":
            content = tar_bytes({"a.jpg": "x", "a.json": content})
        lists_or_refuses(list_, data / str(seed), "file.json", kind, content)
