import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import s3fs

from shardmill.errors import DamagedError, InputError
from shardmill.loaders import ShardDataset
from shardmill.loaders.cache import PieceCache
from support.loading import ids_of, pixels_of, small_loader
from support.versions import labelled, output, publish, sample_id


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/shards/pieces"


class Traffic:
    """The sizes of the ranged reads that this process makes."""

    def __init__(self, monkeypatch):
        self.sizes = []
        original = s3fs.S3FileSystem._cat_file

        async def counting(fs, path, *arguments, **options):
            data = await original(fs, path, *arguments, **options)
            if options.get("end") is not None:
                self.sizes.append(len(data))
            return data

        monkeypatch.setattr(s3fs.S3FileSystem, "_cat_file", counting)
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def traffic(bucket, monkeypatch):
    yield Traffic(monkeypatch)
    s3fs.S3FileSystem.clear_instance_cache()


def shard_bytes(version):
    return sum(file["bytes"] for path, file in version.files.items() if "/train-" in path)


@pytest.mark.parametrize("format", ["webdataset", "hdf5", "lmdb", "huggingface", "folder"])
def test_s3_gives_what_a_disk_gives_and_is_read_once(bucket, traffic, tmp_path, format):
    samples, outputs = labelled(12), [output(format, shard_size="20KB", features=True)]
    remote, local = (publish(store, samples, outputs) for store in (bucket, tmp_path))
    found, expected = list(small_loader(remote.uri)), list(small_loader(local.uri))
    assert list(pixels_of(found).items()) == list(pixels_of(expected).items())
    assert found[0]["features"].equal(expected[0]["features"])
    requests = len(traffic.sizes)
    assert len(ids_of(small_loader(remote.uri, seed=1))) == 12
    assert len(traffic.sizes) == requests > 0


@pytest.mark.parametrize("cache_size", ["1GB", 0])
def test_workers_read_s3(bucket, cache_size):
    version = publish(bucket, labelled(12))
    assert len(set(ids_of(small_loader(version.uri, num_workers=1, cache_size=cache_size)))) == 12


def test_four_nodes_fetch_little_more_than_the_dataset(bucket, traffic, tmp_path, monkeypatch):
    version = publish(bucket, labelled(403, size=(16, 16)), [output("webdataset", shard_size="600KB")])
    seen = []
    for rank in range(8):
        monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path / f"node{rank // 2}"))
        seen += ids_of(small_loader(version.uri, batch_size=3, rank=rank, world_size=8))
    assert len(set(seen)) == 403
    assert 0.99 < sum(traffic.sizes) / shard_bytes(version) < 1.3
    assert len(traffic.sizes) < 100


def test_a_small_cache_stays_small(bucket, traffic, cache):
    version = publish(bucket, labelled(40))
    for _ in small_loader(version.uri, batch_size=4, cache_size="15KB"):
        assert sum(entry.stat().st_size for entry in os.scandir(cache)) <= 15_000
    assert 10 * 15_000 < sum(traffic.sizes) < 2 * shard_bytes(version)


def test_a_damaged_cache_is_repaired_and_a_damaged_shard_is_named(bucket, traffic, cache):
    samples = labelled(4)
    version = publish(bucket, samples)
    expected = pixels_of(small_loader(version.uri))
    for piece in cache.iterdir():
        piece.write_bytes(bytes(piece.stat().st_size))
    assert pixels_of(small_loader(version.uri)) == expected
    assert not list(cache.iterdir())

    fs, shard = s3fs.S3FileSystem(), version.file_uri("webdataset/train-000000.tar")
    fs.pipe_file(shard, fs.cat_file(shard).replace(samples[1]["data"], samples[1]["data"][::-1]))
    with pytest.raises(DamagedError, match=f"train-000000.tar is corrupt at sample {sample_id(1)}"):
        list(small_loader(version.uri))


def test_the_dataset_caches_what_fits(bucket, traffic):
    samples = labelled(3)
    version = publish(bucket, samples)
    for cache_size, requests in (("5KB", 6), ("1MB", 3)):
        traffic.sizes.clear()
        dataset = ShardDataset(version.uri, cache_size=cache_size)
        assert {dataset.read(row % 3) for row in range(6)} == {sample["data"] for sample in samples}
        assert len(traffic.sizes) == requests


def test_those_who_ask_at_once_share_one_download(tmp_path):
    downloads = []

    def ask(number):
        PieceCache(tmp_path, 1000).fill(f"piece{number % 2}", lambda: downloads.append(1) or b"data")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, range(16)))
    assert len(downloads) == 2


def piece_name(letter):
    return f"{letter * 64}-0-100"


def test_the_cache_drops_what_was_asked_for_longest_ago(tmp_path):
    cache = PieceCache(tmp_path, 350)
    for age, name in enumerate(map(piece_name, "abc")):
        cache.fill(name, lambda: bytes(100))
        os.utime(cache.path(name), (age, age))
    for name in map(piece_name, "ad"):
        cache.fill(name, lambda: bytes(100))
    assert sorted(os.listdir(tmp_path / "pieces")) == list(map(piece_name, "acd"))
    with pytest.raises(InputError, match="cache_size"):
        PieceCache(tmp_path, "plenty")


def test_the_cache_leaves_the_users_files_alone(tmp_path):
    theirs = [
        "pieces/king.jpg",
        f"pieces/{'a' * 64}",
        "pieces/old/1.jpg",
        "bytes",
        "incoming",
        "locks/folder",
    ]
    for name in theirs:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"mine" * 100)
        os.utime(tmp_path / name, (0, 0))
    cache = PieceCache(tmp_path, 250)
    for name in map(piece_name, "abcdef"):
        cache.fill(name, lambda: bytes(100))
    assert [(tmp_path / name).read_bytes() for name in theirs] == [b"mine" * 100] * len(theirs)
    assert len(list(tmp_path.glob("pieces/*-0-100"))) == 2
