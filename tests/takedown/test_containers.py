"""A forgotten image stays out of the store although its source packs it with others."""

import hashlib
import shutil
import zipfile

import pytest

from shardmill import flows
from shardmill.cli import main
from shardmill.errors import ShardmillError
from shardmill.store import tombstones
from shardmill.store.objects import Store
from shardmill.store.tombstones import FORGOTTEN, STUB, Tombstones
from support.runs import NO_AUDIT, rows_of
from support.sources import (
    cifar_batch,
    cifar_pixels,
    contents,
    hub_parquet,
    jpeg,
    listed,
    tar_bytes,
    zip_bytes,
)
from support.traces import find_traces
from support.web import serving

PHOTOS = {f"cat/{number}.jpg": jpeg(number) for number in range(3)}
SHARD = {f"{number}.jpg": jpeg(number) for number in range(3)}
PARQUET, BATCH = hub_parquet([0, 0, 0], ["cat"]), cifar_batch([0, 0, 0], binary=True)
FILES = {
    "plain.tar": ("folder", tar_bytes(PHOTOS)),
    "deflated.zip": ("folder", zip_bytes(PHOTOS)),
    "download": ("folder", zip_bytes(PHOTOS, zipfile.ZIP_STORED)),
    "shards.tar": ("webdataset", tar_bytes({"train-0.tar": tar_bytes(SHARD)})),
    "train.parquet": ("huggingface", PARQUET),
    "parquet.tar.gz": ("huggingface", tar_bytes({"train.parquet": PARQUET}, "gz")),
    "parquet.tar": ("huggingface", tar_bytes({"train.parquet": PARQUET})),
    "data_batch_1.bin": ("cifar", BATCH),
    "cifar.tar.gz": ("cifar", tar_bytes({"data_batch_1.bin": BATCH}, "gz")),
}


@pytest.fixture
def site():
    with serving({f"/{name}": data for name, (_, data) in FILES.items()}) as server:
        yield server


def forgetting_one(tmp_path, source):
    """A store with a tombstone for the source's second image, and the source's images."""
    images, store = contents(listed(tmp_path / "other", source)), tmp_path / "store"
    tombstones.add(Store(str(store)), Tombstones.of([hashlib.sha256(images[1]).hexdigest()]))
    return store, images


@pytest.mark.parametrize("by_url", [True, False], ids=["URL", "path"])
@pytest.mark.parametrize("name", FILES)
def test_only_the_other_images_are_stored(tmp_path, site, name, by_url):
    kind, data = FILES[name]
    (path := tmp_path / name).write_bytes(data)
    source = {"kind": kind, "uri": site.url(f"/{name}") if by_url else str(path)}
    store, images = forgetting_one(tmp_path, source)
    traces = {"file": images[1][-70:-6], "pixels": cifar_pixels(3)[1].tobytes()}
    for requests in (by_url, 0):
        site.requests.clear()
        found = contents(listed(store, source))
        assert found[::2] == images[::2] and found[1] in (STUB, images[1])
        assert find_traces(store, traces) == {} and not list(store.glob("originals/files/*/*-file"))
        assert len(site.asked()) == requests
    shutil.rmtree(store / "cache", ignore_errors=True)
    assert contents(listed(store, source)) == found


def test_an_archive_without_the_image_is_still_kept_whole(tmp_path, site):
    tombstones.add(Store(str(tmp_path)), Tombstones.of(["0" * 64]))
    source = {"kind": "folder", "uri": site.url("/deflated.zip")}
    listed(tmp_path, source)
    shutil.rmtree(tmp_path / "cache")
    assert contents(listed(tmp_path, source)) == list(PHOTOS.values()) and len(site.asked()) == 1


def test_an_archive_that_changed_is_not_taken_for_the_old_one(tmp_path, site):
    source = {"kind": "folder", "uri": site.url("/plain.tar")}
    store, _ = forgetting_one(tmp_path, source)
    listed(store, source)
    shutil.rmtree(store / "cache")
    site.pages["/plain.tar"] = tar_bytes({"cat/0.jpg": jpeg(9)})
    with pytest.raises(ShardmillError, match="has changed since it was listed; run again"):
        listed(store, source)
    assert contents(listed(store, source)) == [jpeg(9)]


def test_runs_and_gc_after_forget_bring_no_byte_back(tmp_path, site, prefect_server):
    source = {"kind": "folder", "uri": site.url("/plain.tar")}
    recipe = {"name": "pets", "sources": [source], "audit": NO_AUDIT, "store": str(tmp_path), "keep_last": 1}
    first = flows.run(recipe)
    main(["forget", first.uri, rows_of(first)["cat/1.jpg"]["id"], "--yes"])
    for _ in range(2):
        result = flows.run(recipe)
        assert result.counts["kept"] == 2 and rows_of(result)["cat/1.jpg"]["reason"] == FORGOTTEN
        main(["gc", "--store", str(tmp_path), "--yes"])
        assert find_traces(tmp_path, {"file": jpeg(1)[-70:-6]}) == {}
    assert len(site.asked()) == 2
