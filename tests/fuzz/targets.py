"""Each parser's valid input, and the ways to damage it."""

import csv
import gzip
import io
import json
import pickle
import tarfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from fuzz import checks
from fuzz.mutations import VALUES, changed_bytes, changed_columns, changed_tar_headers, changed_values

from support.sources import coco_document, hub_parquet, karpathy_document


class Target(NamedTuple):
    """`write(model)` is a valid input. `change(model, rng)` damages its structure."""

    check: Callable
    model: Any
    write: Callable = bytes
    change: Callable = changed_values

    def input(self, rng):
        way = rng.random()
        data = self.write(self.change(self.model, rng) if way < 0.6 else self.model)
        return changed_bytes(data, rng) if way > 0.55 else data


def _bytes(text):
    return text.encode(errors="surrogatepass")


def _each(value):
    return value if isinstance(value, list) else [value]


def _json(value):
    return json.dumps(value).encode()


def _json_lines(rows):
    return b"\n".join(map(_json, _each(rows)))


def _delimited(delimiter, rows):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(map(_each, _each(rows)))
    return _bytes(text.getvalue())


def _parquet(table):
    pq.write_table(table, data := io.BytesIO(), compression="none")
    return data.getvalue()


def _xml(value, tag="annotation"):
    if isinstance(value, list):
        return b"".join(_xml(inner, tag) for inner in value)
    if isinstance(value, dict):
        inner = b"".join(_xml(inner, name) for name, inner in value.items())
    else:
        inner = _bytes(escape(str(value)))
    return b"<%s>%s</%s>" % (_bytes(tag), inner, _bytes(tag))


def _tar(members, format=tarfile.PAX_FORMAT):
    """A dict is a member of JSON, and a list is a hard link."""
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", format=format) as tar:
        for name, value in members.items() if isinstance(members, dict) else ():
            info, content = tarfile.TarInfo(name), _bytes(value) if isinstance(value, str) else _json(value)
            if isinstance(value, list) and value:
                info.type, info.linkname, content = tarfile.LNKTYPE, ascii(value[0]).strip("'"), b""
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
        end = tar.offset + 2 * tarfile.BLOCKSIZE
    return data.getvalue()[:end]


def _zip(method, members):
    found = members.items() if isinstance(members, dict) else ()
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, value in found:
            archive.writestr(zipfile.ZipInfo(name), _json(value), method)
    return data.getvalue()


def _sparse_tar():
    info = tarfile.TarInfo("a.jpg")
    info.size, info.pax_headers = 2, {"GNU.sparse.map": "0,1,9,1", "GNU.sparse.size": "10", "size": "2"}
    return info.tobuf() + b"xy".ljust(3 * tarfile.BLOCKSIZE, b"\0")


def _binary_batch(labels):
    return b"".join(_json(label)[:2].ljust(3074, b"\0") for label in _each(labels))


def _settings(pairs):
    found = pairs.items() if isinstance(pairs, dict) else [("name", pairs)]
    return _bytes(
        "\n".join(f"{key}={text if isinstance(text, str) else json.dumps(text)}" for key, text in found)
    )


ROWS = [
    ["path", "label", "caption", "split", "note"],
    ["a.jpg", "cat", "one, two", "val", "1"],
    ["b", "3.0", 'a "b"\nc', "", ""],
    ["http://h/b.jpg?key=1", "", "x", "train", "é"],
]
RECORD = {"path": "a.jpg", "label": "cat", "caption": ["x"], "split": "val", "group": 1, "more": {"a": [1]}}
RECORDS = [RECORD, RECORD | {"path": "b.jpg"}]

COCO = coco_document(2) | {"licenses": [{"id": 1, "name": "CC", "url": "http://h"}]}
COCO["images"][0] |= {"file_name": "a.jpg", "license": 1}
COCO["annotations"][0] |= {"keypoints": [1, 2, 2], "segmentation": {"size": [48, 64], "counts": [3000, 72]}}
COCO["annotations"][1] |= {"segmentation": {"size": [48, 64], "counts": "hm2X2"}}
COCO["annotations"].append({"id": 1, "image_id": 1, "caption": "a dog"})
KARPATHY = karpathy_document(("train", "val"))
KARPATHY["images"][0] |= {"filepath": "", "filename": "a.jpg"}
BOX = {"name": "dog", "difficult": 0, "bndbox": {"xmin": 1, "ymin": 2, "xmax": 30, "ymax": 15}}
VOC = {"filename": "a.jpg", "size": {"width": 64, "height": 48}, "object": [BOX, BOX | {"name": "cat"}]}

PIXELS = np.zeros((1, 3072), np.uint8)
BATCH = {"data": PIXELS, "labels": [1], "coarse_labels": np.array([2])}
ARRAYS = [PIXELS[:0], PIXELS[0], PIXELS.T, PIXELS.astype(float), np.array(1), np.array([[2**64 - 1]]), b"x"]
_changed_arrays = partial(changed_values, values=VALUES + 3 * ARRAYS)

SHARD = {
    "a.jpg": "x",
    "a.cls": "1",
    "a.txt": "a cat",
    "a.json": RECORD | {"labels": ["a"], "captions": ["b"]},
}
SHARD |= {"b" * 101 + ".png": "y", "c.jpg": ["a.jpg"]}

RECIPE = {
    "name": "shop",
    "sources": [
        {"kind": "table", "uri": "t.csv", "root": "~/img", "columns": {"path": "key"}, "only": ["train"]},
        {"kind": "coco", "uri": "img", "annotations": ["a.json"], "split": "val"},
    ],
    "classes": ["cat", "dog"],
    "splits": {"val": 0.1},
    "download": {"timeout": 30, "max_bytes": "64MB"},
    "embed": {"model": "timm/resnet18", "features": {"uri": "v.npy"}},
    "select": {"per_class": 10, "filters": {"max_aspect": 3}},
    "outputs": [{"format": "webdataset", "shard_size": "2MB"}, {"format": "icgan", "k_nn": 5}],
    "store": "store",
}
BOX_ROWS = [["path", "x", "y", "w", "h", "label"], ["a.jpg", 9, 9, 2, 3, "cat"], ["a.jpg", 1, 2, 3, 4, "dog"]]
CLASS_ROWS = [["path", "cat", "dog"], ["a.jpg", 1, 0], ["b.jpg", 1, 1]]
YOLO_LINES = [[0, 0.5, 0.5, 0.2, 0.2], [1, 0.1, 0.1, 0.5, 0.1, 0.5, 0.5]]
YOLO = {"train": ["."], "nc": 2, "names": {"0": "cat", "1": "dog"}, "kpt_shape": [1, 3]}
SETTINGS = {"sources.1": RECIPE["sources"][1], "outputs.0.shard_size": "1MB", "select.apply_to": ["train"]}
SETTINGS |= {"splits.val": 0.1, "audit.decisions": "~/d.csv", "keep_days": 3}


def _source(kind, name, *arguments):
    return Target(partial(checks.source, kind, name), *arguments)


def _table(name, *arguments):
    return _source("table", name, *arguments)


def _stored(store, path):
    return Path(checks.pets(store).file_uri(path)).read_bytes()


# Each makes its target, given a folder for a store.
TARGETS = {
    "csv": lambda _: _table("t.csv", ROWS, partial(_delimited, ",")),
    "tsv": lambda _: _table("t.tsv", ROWS, partial(_delimited, "\t")),
    "text": lambda _: _table("t.txt", [["a.jpg", 1], ["b.jpg", 2]], partial(_delimited, " ")),
    "boxes": lambda _: _table("t.csv", BOX_ROWS, partial(_delimited, ",")),
    "no header": lambda _: _table("t.csv", BOX_ROWS[1:], partial(_delimited, ",")),
    "class columns": lambda _: _table("t.csv", CLASS_ROWS, partial(_delimited, ",")),
    "yolo": lambda _: _source("yolo", "a.txt", YOLO_LINES, partial(_delimited, " ")),
    "data.yaml": lambda _: _source("yolo", "data.yaml", YOLO, lambda fields: yaml.safe_dump(fields).encode()),
    "jsonl": lambda _: _table("t.jsonl", RECORDS, _json_lines),
    "json.gz": lambda _: _table("t.json.gz", RECORDS, lambda rows: gzip.compress(_json(rows), mtime=0)),
    "parquet": lambda _: _table("t.parquet", pa.Table.from_pylist(RECORDS), _parquet, changed_columns),
    "init": lambda _: Target(
        partial(checks.recognised, "t.csv"), [["photo", "n"], ["a.jpg", 1]], partial(_delimited, ";")
    ),
    "huggingface": lambda _: _source(
        "huggingface",
        "h.parquet",
        pq.read_table(io.BytesIO(hub_parquet([0, 1], ["a", "b"], text=["x", "y"], note=[1, 2]))),
        _parquet,
        changed_columns,
    ),
    "coco": lambda _: _source("coco", "coco.json", COCO, _json),
    "karpathy": lambda _: _source("karpathy", "captions.json", KARPATHY, _json),
    "voc": lambda _: _source("voc", "a.xml", VOC, _xml),
    "cifar": lambda _: _source(
        "cifar", "data_batch_1", BATCH, partial(pickle.dumps, protocol=2), _changed_arrays
    ),
    "cifar.bin": lambda _: _source("cifar", "train.bin", [1, 2], _binary_batch),
    "webdataset": lambda _: _source("webdataset", "s.tar", SHARD, _tar),
    "tar": lambda _: _source(
        "webdataset", "s.tar", _tar(SHARD, tarfile.GNU_FORMAT), bytes, changed_tar_headers
    ),
    "sparse tar": lambda _: _source("folder", "s.tar", _sparse_tar(), bytes, changed_tar_headers),
    "tar.gz": lambda _: _source(
        "folder", "s.tar.gz", _tar(SHARD), partial(gzip.compress, mtime=0), changed_tar_headers
    ),
    "zip": lambda _: _source("folder", "a.zip", SHARD, partial(_zip, zipfile.ZIP_DEFLATED)),
    "bzip2 zip": lambda _: _source("folder", "a.zip", SHARD, partial(_zip, zipfile.ZIP_BZIP2)),
    "lzma zip": lambda _: _source("folder", "a.zip", SHARD, partial(_zip, zipfile.ZIP_LZMA)),
    "stored zip": lambda _: _source("folder", "a.zip", SHARD, partial(_zip, zipfile.ZIP_STORED)),
    "recipe": lambda _: Target(checks.recipe, RECIPE, lambda recipe: yaml.safe_dump(recipe).encode()),
    "set": lambda _: Target(checks.overrides, SETTINGS, _settings),
    "index": lambda store: Target(
        checks.index, pq.read_table(io.BytesIO(_stored(store, checks.INDEX))), _parquet, changed_columns
    ),
    "manifest": lambda store: Target(checks.manifest, json.loads(_stored(store, "dataset.json")), _json),
    "record": lambda _: Target(
        checks.record, {"listed_at": 1.5, "uses": ["cache/a"], "classes": ["a"], "sources": {"a": 1}}, _json
    ),
    "state": lambda store: Target(checks.state, checks.saved_state(store), _json),
}
