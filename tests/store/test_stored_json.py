"""Manifests, records and indexes that are damaged, edited, or of a newer format."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pytest

from shardmill.errors import DamagedError, InputError
from shardmill.formats.index import read_index
from shardmill.samples.schema import with_columns
from shardmill.store import gc
from shardmill.store.history import History, Record
from shardmill.store.integrity import export_version
from shardmill.store.objects import Store
from shardmill.store.tables import to_parquet
from shardmill.store.versions import open_version
from support.versions import labelled, publish

INDEX = "webdataset/_index.parquet"
EVERYTHING = {"keep_last": 1, "keep_days": 0, "unfinished_days": 0, "downloads_days": 0}
PACK = f"originals/packs/1/{0:020d}-00000000.pack"


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "store"))


@pytest.fixture
def version(store):
    return publish(store.url, labelled(2))


def rewrite(version, **fields):
    Path(version.file_uri("dataset.json")).write_text(json.dumps(version.manifest | fields))


@pytest.mark.parametrize("dataset", [None, "pets"])
@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("datasets/pets/00000000000000aa/dataset.json", b'{"format_version": 2}'),
        ("datasets/other/another-kind-of-name/dataset.json", b'{"format_version": 2}'),
        ("originals/packs/2/0.pack", b"x"),
    ],
)
def test_gc_refuses_a_store_with_anything_newer_and_deletes_nothing(store, version, path, content, dataset):
    History(store, "pets").save_record(version.version, Record(time.time(), [], [], {}))
    store.write(PACK, b"unused")
    policy = gc.Policy(**EVERYTHING, dataset=dataset)
    assert list(gc.collect(store, gc.Policy(**EVERYTHING), delete=False).sizes) == [PACK]
    store.write(path, content)
    with pytest.raises(InputError, match="has format version 2, and this shardmill reads up to 1"):
        gc.collect(store, policy, delete=True)
    assert store.read(path) and store.read(PACK)


def test_export_leaves_a_newer_export_alone(version, tmp_path):
    (target := Store(str(tmp_path / "copy"))).write("dataset.json", newer := b'{"format_version": 2}')
    with pytest.raises(InputError, match="format version 2"):
        export_version(version, target.url)
    assert target.read("dataset.json") == newer and not target.list("webdataset")


def test_export_goes_on_after_a_damaged_list_of_its_files(version, tmp_path):
    Store(str(tmp_path / "copy")).write(".unfinished-export.json", b"\0\0")
    assert export_version(version, str(tmp_path / "copy")).copied == len(version.files)


@pytest.mark.parametrize(
    "fields",
    [
        {"format_version": "1"},
        {"name": "../up"},
        {"classes": [["cat"]]},
        {"classes": ["\ud800"]},
        {"sources": {"test": []}},
        {"splits": None},
        {"categories": [{"name": "cat"}]},
        {"files": {"a": {"sha256": "0" * 64, "bytes": None}}},
        {"files": {"a": {"sha256": "../up", "bytes": 1}}},
        *(
            {"files": {path: {"sha256": "0" * 64, "bytes": 1}}}
            for path in ("a\0", "a" * 256, "/a", "a\\..\\b")
        ),
    ],
    ids=lambda fields: ascii(fields)[:30],
)
def test_a_manifest_of_another_shape_is_damaged(version, fields):
    rewrite(version, **fields)
    with pytest.raises(DamagedError, match="not a valid manifest"):
        open_version(version.uri)


@pytest.mark.parametrize("fields", [{"uses": [{}]}, {"uses": "ab"}, {"listed_at": float("inf")}])
def test_a_record_of_another_shape_frees_no_originals(store, version, fields):
    record = Record(1.0, [], [], {})._asdict() | fields
    store.write(History(store, "pets").record_path(version.version), json.dumps(record).encode())
    store.write(PACK, b"perhaps used")
    assert gc.collect(store, gc.Policy(**EVERYTHING), delete=True).sizes == {}


def with_index(version, data):
    (folder := Store(version.uri)).write(INDEX, data)
    rewrite(version, files=version.files | {INDEX: folder.measure(INDEX)})
    return open_version(version.uri)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("id", pa.scalar(7)),
        ("crc32", pa.scalar(None, pa.uint32())),
        ("file", "../../other.tar"),
        ("offset", -1),
        ("length", 2**40),
        ("label", pa.scalar(2, pa.int32())),
        ("height", pa.scalar(2**31 - 1, pa.int32())),
        ("width", pa.scalar(0, pa.int32())),
    ],
)
def test_an_index_is_held_to_its_manifest(version, column, value):
    index = with_columns(version.table(INDEX), {column: pa.repeat(value, 2)})
    with pytest.raises(DamagedError, match=r"_index\.parquet does not fit dataset\.json"):
        read_index(with_index(version, to_parquet(index)), "webdataset")


def test_an_index_must_be_parquet_and_may_have_more_columns(version):
    index = with_columns(version.table(INDEX), {"later": [1, None]})
    assert read_index(with_index(version, to_parquet(index)), "webdataset") == index
    with pytest.raises(DamagedError, match="not a valid table"):
        read_index(with_index(version, b"PAR1"), "webdataset")


@pytest.mark.parametrize("suffix", ["", "/latest"])
def test_a_dataset_opens_where_a_missing_object_is_reported_as_forbidden(store, version, monkeypatch, suffix):
    def read_without_listing(uri):
        if not Path(uri).is_file():
            raise PermissionError("Access Denied")
        return Path(uri).read_bytes()

    monkeypatch.setattr("shardmill.store.files.read_bytes", read_without_listing)
    assert open_version(store.uri(f"datasets/pets{suffix}")) == version
    with pytest.raises(InputError, match=r"Access Denied.*your credentials"):
        open_version(store.uri("datasets/cars"))


def test_the_code_for_accelerators_imports_without_pydantic():
    hidden = "import sys; sys.modules.update(pydantic=None, pydantic_core=None)"
    modules = "shardmill.knn, shardmill.embed, shardmill.loaders.prefetch"
    subprocess.run([sys.executable, "-c", f"{hidden}; import {modules}"], check=True)
