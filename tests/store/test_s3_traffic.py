"""What reading packs and copying files cost, counted at a proxy."""

import os
import threading

import numpy as np
import pytest
import s3fs

from shardmill.errors import DamagedError
from shardmill.store import local_copies, s3, spool
from shardmill.store.locators import Locator, read_locators
from shardmill.store.objects import Store
from shardmill.store.results import find_result, save_result
from shardmill.threads import thread_map
from support.s3_proxy import proxied

PACK = np.random.default_rng(0).bytes(3_500_000)
RECORD = 35_000


@pytest.fixture
def proxy(seaweedfs_bucket, seaweedfs_endpoint, monkeypatch):
    with proxied(seaweedfs_endpoint, monkeypatch) as proxy:
        proxy.store = Store(seaweedfs_bucket)
        proxy.store.write("pack", PACK)
        proxy.seen.clear()
        yield proxy


def read_in_parts(proxy):
    """Ten parts each want every tenth record. Returns the bytes and the requests that this took."""

    def read(part):
        starts = range(part * RECORD, len(PACK), 10 * RECORD)[::-1]
        found = read_locators(Locator(proxy.store.uri("pack"), start, RECORD) for start in starts)
        return list(found) == [PACK[start : start + RECORD] for start in starts]

    proxy.seen.clear()
    assert all(thread_map(read, range(10), 4))
    return sum(size for *_, size in proxy.seen), len(proxy.seen)


def test_the_parts_of_a_stage_read_a_pack_once(proxy, monkeypatch):
    with spool.spooling():
        assert read_in_parts(proxy) == (len(PACK), 4)
    # As on a cluster, where they share nothing.
    assert read_in_parts(proxy) == (len(PACK), 100)

    monkeypatch.setattr(spool, "_MOST_BYTES", 2 * spool.BLOCK_BYTES)
    with spool.spooling():
        size, requests = read_in_parts(proxy)
    assert size <= len(PACK) + 4 * RECORD and 4 < requests < 60


def test_a_spool_passes_on_a_missing_pack_and_the_end_of_one(proxy):
    spans = [(len(PACK) - 900, 10), (len(PACK) - 5, 10), (len(PACK) + 5, 10)]
    with spool.spooling():
        for _ in range(2):
            found = read_locators(Locator(proxy.store.uri("pack"), *span) for span in spans)
            assert list(found) == [PACK[-900:-890], PACK[-5:], b""]
        lost = read_locators(Locator(proxy.store.uri("lost"), *span) for span in spans)
        assert [type(error) for error in lost] == [FileNotFoundError] * 3


def test_reads_use_all_their_connections(proxy):
    together = threading.Barrier(s3.CONNECTIONS, timeout=10)
    proxy.fault = lambda request: (together.wait(), None)[1]
    wanted = [Locator(proxy.store.uri("pack"), 100_000 * number, 1) for number in range(s3.CONNECTIONS)]
    assert list(read_locators(wanted)) == [PACK[offset : offset + 1] for _, offset, _ in wanted]
    assert not together.broken


def test_a_results_files_go_up_together_and_its_marker_only_after_them_all(proxy):
    contents, together = {name: name.encode() for name in "abc"}, threading.Barrier(3, timeout=10)
    proxy.fault = lambda request: None if "done.json" in request.path else (together.wait(), None)[1]
    result = save_result(proxy.store, "cache/one", contents)
    assert not together.broken and proxy.seen[-1][1].endswith("done.json")

    proxy.fault = lambda request: 403 if request.path.endswith("-b") else None
    with pytest.raises(PermissionError):
        save_result(proxy.store, "cache/two", contents)
    assert proxy.store.read("cache/two/done.json") is None
    assert find_result(proxy.store, "cache/one") == result and list(result.hashes) == list(contents)


def test_a_run_keeps_the_files_that_it_used_last_and_the_next_run_sees_damage(proxy, monkeypatch):
    monkeypatch.setattr(local_copies, "_MOST_BYTES_IN_MEMORY", 20)
    contents = {name: name.encode() * 10 for name in "abc"}
    result = save_result(proxy.store, "cache/one", contents)
    with local_copies.keeping_copies():
        proxy.seen.clear()
        assert all(result.read(name) == contents[name] for name in "abacab")
        assert [path[-1] for _, path, *_ in proxy.seen] == list("abcb")

    proxy.store.write(result.path("a"), b"x" * 10)
    with local_copies.keeping_copies():
        for _ in range(2):
            with pytest.raises(DamagedError):
                result.read("a")


def test_the_server_copies_a_large_object_in_parts_unless_it_changed(proxy, monkeypatch):
    # One request can't copy over 5 GB.
    monkeypatch.setattr(s3fs.core, "MANAGED_COPY_THRESHOLD", 5 << 20)
    store, contents = proxy.store, {"from/large ü+%.tar": os.urandom(11 << 20), "from/small ü+%.jpg": b"abc"}
    for path, content in contents.items():
        s3fs.S3FileSystem().pipe_file(store.uri(path), content, chunksize=5 << 20)
        seen = store.list("from")[path]
        proxy.seen.clear()
        assert store.copy(path, "copy", seen)
        assert sum(sent + received for *_, sent, received in proxy.seen) < 5000
        assert any("partNumber" in path for _, path, *_ in proxy.seen) == (len(content) > 3)
        assert store.read("copy") == content

        store.write(path, content[::-1])
        assert not store.copy(path, "to/changed", seen) and store.list("to") == {}
