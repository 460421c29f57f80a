"""Sources and the store on S3, against two real servers."""

import collections

import numpy as np
import pytest
import s3fs

from shardmill import flows
from shardmill.loaders import ShardLoader
from shardmill.sources import recognise
from shardmill.store import gc
from shardmill.store.integrity import export_version, verify
from shardmill.store.objects import Store
from shardmill.store.versions import open_version
from support.masks import file_of, scene
from support.pictures import encoded, image_folder, picture
from support.runs import computed, recipe_for, shard_hashes


def upload(folder, uri):
    for path in folder.rglob("*.jpg"):
        Store(uri).write(path.relative_to(folder).as_posix(), path.read_bytes())
    return uri


def test_s3_gives_the_version_that_a_disk_gives(each_bucket, photos, store, model, tmp_path):
    recipe = recipe_for(upload(photos, f"{each_bucket}/photos"), f"{each_bucket}/store", model)
    remote, local = flows.run(recipe), flows.run(recipe_for(photos, store, model))
    assert (remote.version, shard_hashes(remote.uri)) == (local.version, shard_hashes(local.uri))
    assert computed(flows.run(recipe)) == {}

    Store(each_bucket).write("photos/cat/new.jpg", encoded(picture(1)))
    newer = flows.run(recipe)
    assert computed(newer)["ingest"] == computed(newer)["embed"] == 1
    garbage = gc.collect(Store(recipe["store"]), gc.Policy(1, 0, 0), delete=True)
    assert garbage.versions == [f"photos/{remote.version}"]

    latest = open_version(f"{each_bucket}/store/datasets/photos")
    assert (latest.version, verify(latest)) == (newer.version, {})
    assert "test-secret-key" not in str(latest.manifest)
    export_version(latest, str(tmp_path / "copy"))
    assert verify(open_version(tmp_path / "copy")) == {}


def test_masks_go_from_s3_to_the_loader(seaweedfs_bucket):
    source, expected = Store(f"{seaweedfs_bucket}/scans"), {}

    def put(number, seed):
        expected[f"{source.url}/train/images/{number}.png"] = mask = (scene(seed)[1] > 0) * np.uint8(255)
        source.write(f"train/images/{number}.png", file_of(picture(number)))
        source.write(f"train/masks/{number}.jpg", file_of(mask, "JPEG"))

    def loaded(result):
        loader = ShardLoader(result.uri, image_size=(48, 64), augment=False, num_workers=0)
        sources = dict(zip(*loader.samples.select(["id", "source"]).to_pydict().values(), strict=True))
        pairs = (pair for batch in loader for pair in zip(batch["id"], batch["mask"], strict=True))
        return {sources[id]: mask.numpy() for id, mask in pairs}

    for number in range(4):
        put(number, number)
    recipe = recipe_for(source.url, f"{seaweedfs_bucket}/store") | {"sources": recognise(source.url)}
    np.testing.assert_equal(loaded(flows.run(recipe)), expected)
    put(0, 9)
    np.testing.assert_equal(loaded(flows.run(recipe)), expected)


@pytest.fixture
def s3_calls(monkeypatch):
    """Counts requests by operation. Put an operation's name in `failing` to have it refused."""
    calls, original = collections.Counter(), s3fs.S3FileSystem._call_s3
    calls.failing = set()

    async def counted(self, method, *args, **kwargs):
        calls[method] += 1
        if method in calls.failing:
            raise PermissionError(f"{method} was refused")
        return await original(self, method, *args, **kwargs)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counted)
    return calls


def test_requests_to_the_store_do_not_grow_with_images(bucket, tmp_path, model, s3_calls):
    totals = []
    for count in (10, 60):
        photos = image_folder(tmp_path / str(count), {"cat": count, "dog": count})
        s3_calls.clear()
        flows.run(recipe_for(photos, f"{bucket}/{count}", model))
        totals.append(s3_calls.total())
    assert totals[1] <= totals[0] + 5


def test_an_upload_that_fails_half_way_leaves_no_object(each_bucket, tmp_path, s3_calls):
    store, big = Store(each_bucket), tmp_path / "big"
    big.write_bytes(bytes(101 << 20))
    s3_calls.failing.add("complete_multipart_upload")
    with pytest.raises(PermissionError):
        store.create("shards/big.tar", big)
    assert s3_calls["upload_part"] > 1 and s3_calls["abort_multipart_upload"] == 1
    assert store.list("shards") == {}
