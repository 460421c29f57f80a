"""A night costs what changed, and never passes on what is stale or damaged."""

import errno
import os
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from shardmill import flows
from shardmill.outcome import facts_of
from shardmill.store import bundles, gc, tidying, tiers
from shardmill.store.history import History
from shardmill.store.integrity import verify
from shardmill.store.objects import Store
from shardmill.store.segments import INDEX
from shardmill.store.versions import open_version
from shardmill.takedown import forget, plan_takedown
from support.pictures import encoded, picture
from support.runs import computed, recipe_for, rows_of
from support.s3_proxy import proxied
from support.web import serving

APPEND = {"format": "webdataset", "append": True, "shard_size": 40_000}


def add(photos, number, label="cat"):
    (photos / label / f"new{number}.jpg").write_bytes(encoded(picture(1000 + number)))


def tars(result):
    return sorted(Path(result.uri, "webdataset").glob("*.tar"))


def members(result):
    """What a stock reader finds."""
    found = []
    for path in tars(result):
        with tarfile.open(path) as tar:
            found += [(member.name, tar.extractfile(member).read()) for member in tar]
    return sorted(found)


def disk_bytes(store):
    return sum(
        {path.stat().st_ino: path.stat().st_size for path in store.rglob("*") if path.is_file()}.values()
    )


@pytest.fixture
def hashed(monkeypatch):
    """The shards that are read to be checked."""
    paths, measure = [], Store.measure
    monkeypatch.setattr(Store, "measure", lambda self, path: paths.append(path) or measure(self, path))
    return paths


def test_a_night_writes_only_what_changed(photos, store, tmp_path, hashed):
    recipe = recipe_for(photos, store, outputs=[APPEND, {"format": "folder"}], max_shrink=0.5)
    first = flows.run(recipe)
    add(photos, 1)
    before = disk_bytes(store)

    second = flows.run(recipe)

    assert len(tars(first)) > 2 and not [path for path in hashed if path.endswith(".tar")]
    assert all(map(Path.samefile, tars(first), tars(second))) and len(tars(second)) == len(tars(first)) + 1
    # The folder's one part is written again, and its old images are linked all the same.
    assert second.stages["write"]["computed"] == 1 + 25
    assert sum(path.stat().st_nlink == 2 for path in Path(second.uri, "folder").rglob("*.jpg")) == 24
    files = [path.stat() for path in Path(second.uri).rglob("*.*")]
    assert second.bytes_shared == sum(file.st_size for file in files if file.st_nlink > 1)
    # Only the version's record is not counted.
    assert (
        0 < disk_bytes(store) - before - second.bytes_added + second.bytes_freed < 2000 < second.bytes_freed
    )
    assert "added" in dict(facts_of(second))["Store"]

    next((photos / "dog").iterdir()).unlink()
    (photos / "owl" / next((photos / "owl").iterdir()).name).write_bytes(encoded(picture(77)))
    third = flows.run(recipe)
    assert members(third) == members(flows.run(recipe_for(photos, tmp_path / "fresh")))
    assert verify(open_version(third.uri)) == verify(open_version(first.uri)) == {}

    before = disk_bytes(store)
    garbage = gc.collect(Store(str(store)), gc.Policy(1, 0, 0), delete=True)
    assert before - disk_bytes(store) == pytest.approx(sum(garbage.sizes.values()), abs=2000)

    # The same samples keep their version and their shards, even without the cache or the index.
    Path(third.uri, "webdataset/_index.parquet").unlink()
    assert flows.run(recipe).version == third.version
    shutil.rmtree(store / "cache")
    tars(third)[0].unlink()
    assert flows.run(recipe).version == third.version and verify(open_version(third.uri)) == {}


def test_damage_is_not_carried_over_and_a_refresh_writes(photos, store, hashed):
    recipe = recipe_for(photos, store, outputs=[APPEND], keep_last=1)
    flows.run(recipe)
    add(photos, 1)
    edited, lost, *_ = tars(flows.run(recipe))
    was = edited.stat()
    with edited.open("r+b") as file:
        file.write(b"edited")
    os.utime(edited, ns=(was.st_atime_ns, was.st_mtime_ns))
    lost.unlink()
    add(photos, 2)

    result = flows.run(recipe)

    # The others lost a link to `keep_last`, and still need no reading.
    assert [Path(path).name for path in hashed] == [edited.name]
    assert verify(open_version(result.uri)) == {}
    assert any(edited.name in note and lost.name in note for note in result.notes)

    inodes = [path.stat().st_ino for path in tars(result)]
    for number, path in enumerate(tars(result)):
        os.link(path, store / f"held{number}")
    again = flows.run(recipe, refresh="write")
    assert (again.version, again.stages["write"]["computed"]) == (result.version, 26)
    assert {path.stat().st_ino for path in tars(again)}.isdisjoint(inodes)
    add(photos, 3)
    newer = flows.run(recipe, refresh="write")
    assert (newer.stages["write"]["computed"], newer.bytes_shared) == (27, 0)


def test_a_disk_without_links_copies(photos, store, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    recipe = recipe_for(photos, store, outputs=[APPEND])
    flows.run(recipe)
    add(photos, 1)
    result = flows.run(recipe)
    assert result.stages["write"]["computed"] == 1 and verify(open_version(result.uri)) == {}
    assert result.bytes_added > result.bytes_shared > 0


def test_a_file_that_cannot_be_copied_is_written_and_a_pinned_version_keeps_its_cache(
    photos, store, monkeypatch
):
    def refuse(*_):
        raise PermissionError("The operation is not valid for the object's storage class")

    recipe, history = recipe_for(photos, store, outputs=[APPEND]), History(Store(str(store)), "photos")
    first = flows.run(recipe)
    history.store.write(history.pin_path(first.version), b"")
    cached = history.store.list("cache")
    monkeypatch.setattr(Store, "copy", refuse)
    add(photos, 1)
    result = flows.run(recipe)
    assert (result.stages["write"]["computed"], result.bytes_shared) == (25, 0)
    assert not [note for note in result.notes if first.version in note], "nothing was damaged"
    assert verify(open_version(result.uri)) == {}
    assert cached.keys() <= history.store.list("cache").keys() and not result.bytes_freed


def test_a_dry_run_counts_what_appending_would_write(photos, store):
    recipe = recipe_for(photos, store, outputs=[APPEND], splits={"val": 0.25}, max_shrink=0.5)

    def estimate(*overrides):
        return flows.run(recipe, overrides=overrides, dry_run=True).stages["write"]["computed"]

    assert estimate() == 24
    flows.run(recipe)
    add(photos, 1)
    assert (estimate(), estimate("outputs.0.strip_metadata=true")) == (1, 25)
    next((photos / "dog").iterdir()).unlink()
    estimated = estimate()
    # The estimate counts the removed sample too.
    assert 0 <= estimated - flows.run(recipe).stages["write"]["computed"] <= 1 < estimated < 16


def test_forget_leaves_no_byte_behind_a_link_and_the_next_night_is_cheap(photos, store, tmp_path):
    recipe = recipe_for(photos, store, outputs=[APPEND])
    first = flows.run(recipe)
    add(photos, 1)
    second = flows.run(recipe)
    path = next((photos / "dog").iterdir())
    holder = next(tar for tar in tars(first) if path.read_bytes() in tar.read_bytes())
    os.link(holder, witness := tmp_path / "witness")
    content, dataset, names = witness.read_bytes(), str(store / "datasets/photos"), [str(path)]

    forget(dataset, names, plan_takedown(dataset, names))

    assert not [
        file for file in store.rglob("*") if file.is_file() and path.read_bytes() in file.read_bytes()
    ]
    assert (witness.read_bytes(), witness.stat().st_nlink) == (content, 1)
    add(photos, 2)
    third = flows.run(recipe)
    assert rows_of(third)[f"dog/{path.name}"]["status"] == "filtered" and third.version != second.version
    assert third.stages["write"]["computed"] < 12 and verify(open_version(third.uri)) == {}


def test_requests_to_s3_do_not_grow_from_night_to_night(
    seaweedfs_bucket, seaweedfs_endpoint, tmp_path, model, monkeypatch
):
    for module in (tiers, tidying, bundles):
        monkeypatch.setattr(module, "MOST_SMALL", 2)
    sources = [{"kind": "table", "uri": str(listing := tmp_path / "urls.csv")}]
    recipe = recipe_for(None, seaweedfs_bucket, model, sources=sources, download={"allow_private": True})
    recipe["outputs"] = [APPEND | {"shard_size": 100_000}]
    pages = {f"/{number}.jpg": encoded(picture(number)) for number in range(34)}
    with serving(pages) as site, proxied(seaweedfs_endpoint, monkeypatch) as proxy:
        for count in range(30, 34):
            listing.write_text("url\n" + "".join(f"{site.url(path)}\n" for path in list(pages)[:count]))
            proxy.seen.clear()
            result = flows.run(recipe)
            uploads = [path for _, path, sent, _ in proxy.seen if path.endswith("000000.tar") and sent]
            assert count == 30 or (uploads, computed(result)["embed"]) == ([], 1)
            assert not [path for method, path, *_ in proxy.seen if method == "GET" and "features.npy" in path]
            # No table is read twice, or read back. Segments' indexes, and bundles of them, may be.
            moved = [path for method, path, *_ in proxy.seen if method in ("GET", "PUT")]
            tables = [path for path in moved if re.search(r"(?<!\.index)(?<!-indexes)\.parquet$", path)]
            assert [path for path in set(tables) if tables.count(path) > 1] == []
            if count == 32:
                Store(result.uri).write("webdataset/train-000001.tar", b"edited")
        assert verify(open_version(result.uri)) == {} and len(site.asked()) == 33
    # Each night leaves a segment in each folder, so the fourth would read four indexes there.
    # Requests for shards and packs are not counted: they follow the data.
    read = {path for method, path, *_ in proxy.seen if method == "GET" and path.endswith(INDEX)}
    folders = ("/cache/ingest/", "/cache/embed/", "/originals/")
    assert [sum(folder in path for path in read) for folder in folders] == [3, 3, 1]
