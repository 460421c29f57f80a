"""What is done with an input, in the child process. Each goes on to use what it parsed, as a run would."""

import functools
import json
import shutil
import tempfile

import pyarrow as pa

from shardmill.formats import read_kept
from shardmill.formats.records import record_layout, records, to_json
from shardmill.recipe.loading import make_recipe, read_recipe
from shardmill.sources import recognise
from shardmill.store import gc
from shardmill.store.history import History
from shardmill.store.integrity import verify
from shardmill.store.keys import key_of, table_key
from shardmill.store.objects import Store
from shardmill.store.tables import to_parquet
from shardmill.store.versions import open_version
from support.sources import listed, write_files
from support.versions import labelled, publish

INDEX = "webdataset/_index.parquet"


def source(kind, name, data, folder):
    root = write_files(folder / "data", {name: data, "a.jpg": "x", "b.jpg": "y"})
    if kind == "yolo":
        write_files(root, {"b.txt": "0 .5 .5 .2 .2"})
    options = {"kind": kind, "uri": root if kind in ("coco", "karpathy", "voc", "yolo") else root / name}
    if kind in ("coco", "karpathy"):
        options["annotations"] = root / name
    listing = listed(folder / "store", options)
    samples = listing.samples
    for row in samples.select(["status", "reason", "uri"]).to_pylist():
        assert (row["status"] != "kept") == bool(row["reason"]) and (row["uri"] or row["reason"])
    assert key_of(table_key(samples), table_key(listing.objects), listing.categories) and to_parquet(samples)
    shapes = pa.table({name: pa.nulls(len(samples)) for name in ("width", "height", "format")})
    assert all(map(to_json, records(record_layout(samples, True), samples, shapes, listing.objects)))


def recognised(name, data, folder):
    root = write_files(folder / "data", {name: data, "images/a.jpg": "x"})
    assert recognise(str(root / name), Store(str(folder / "store")))


def recipe(data, folder):
    _check_recipe(read_recipe(str(write_files(folder, {"r.yaml": data}) / "r.yaml")))


def overrides(data, _):
    smallest = {"name": "a", "sources": [{"kind": "folder", "uri": "/photos"}]}
    # Python decodes a command's arguments in this way.
    _check_recipe(make_recipe(smallest, data.decode(errors="surrogateescape").split("\n")))


def _check_recipe(made):
    """It reaches a flow, and the manifest, as JSON."""
    assert make_recipe(type(made).model_validate_json(made.model_dump_json()).model_dump()) == made


def pets(store):
    rows = [row | {"captions": ["a pet"]} for row in labelled(4, size=(16, 16))]
    return publish(store, rows, [{"format": "webdataset", "features": True}])


@functools.cache
def _first_store(parent):
    return pets(store := tempfile.mkdtemp(dir=parent)).version, store


def _copy_of_pets(folder):
    version, store = _first_store(folder.parent)
    return shutil.copytree(store, folder / "store") / "datasets/pets" / version


def _loader(version):
    from shardmill.loaders import ShardLoader

    return ShardLoader(version, batch_size=2, image_size=8, num_workers=0)


def index(data, folder):
    """The manifest vouches for the changed index, or no more than its hash would be read."""
    version = write_files(_copy_of_pets(folder), {INDEX: data})
    manifest = json.loads((version / "dataset.json").read_text())
    manifest["files"][INDEX] = Store(str(version)).measure(INDEX)
    (version / "dataset.json").write_text(json.dumps(manifest))
    _read(version)


def manifest(data, folder):
    version = write_files(_copy_of_pets(folder), {"dataset.json": data})
    _tend(folder)
    verify(open_version(version))
    _read(version)


def record(data, folder):
    write_files(folder, {f"store/records/pets/{_copy_of_pets(folder).name}.json": data})
    _tend(folder)


def _tend(folder):
    history = History(Store(str(folder / "store")), "pets")
    before = history.store.list("datasets")
    gc.collect(history.store, gc.Policy(keep_last=1, keep_days=0, unfinished_days=0), delete=True)
    assert history.store.list("datasets") == before
    last = history.last_listing()
    assert all(isinstance(name, str) for name in last.classes) and sum(last.sources.values()) >= 0
    history.save_record(history.latest(), last)


def _read(version):
    ids = [id for batch in _loader(version) for id in batch["id"]]
    assert all(read_kept(open_version(version), ids))


def saved_state(store):
    return _loader(pets(store).uri).state_dict()


def state(data, folder):
    """A state reaches the loader as a value, so text that is not JSON is the caller's to refuse."""
    try:
        saved = json.loads(data)
    except (ValueError, RecursionError):
        saved = data
    loader = _loader(_copy_of_pets(folder).parent)
    loader.load_state_dict(saved)
    assert len(list(loader)) <= 2 and json.dumps(loader.state_dict())
