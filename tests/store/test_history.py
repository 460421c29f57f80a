"""`latest`, leases, gc, verify and export."""

import errno
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from shardmill.errors import DamagedError, InputError
from shardmill.store import gc
from shardmill.store.history import History, Record
from shardmill.store.integrity import export_version, verify
from shardmill.store.leases import announce, announce_run
from shardmill.store.objects import Store
from shardmill.store.publishing import Target
from shardmill.store.results import save_result
from shardmill.store.versions import open_version

DAY = 86_400
EVERYTHING_OLD = gc.Policy(keep_last=1, keep_days=0, unfinished_days=0, downloads_days=0)


@pytest.fixture
def history(tmp_path):
    return History(Store(str(tmp_path / "store")), "set")


def segment(number):
    return f"originals/packs/1/{number:020d}-00000000"


def publish(history, number, *, days_ago=0, advance=True):
    """A version with one shard, one cached result and one pack of originals of its own."""
    store, version = history.store, f"{number:016x}"
    shard = f"webdataset/train-{number}.tar"
    store.write(f"{history.folder(version)}/{shard}", b"shard")
    save_result(store, f"cache/audit/{version}", {"a": b"a"})
    for suffix in (".pack", ".index.parquet"):
        store.write(f"{segment(number)}{suffix}", b"x")
    history.save_record(
        version,
        Record(time.time() - days_ago * DAY, [f"cache/audit/{version}", segment(number)], [], {}),
    )
    entries = {shard: store.measure(f"{history.folder(version)}/{shard}")}
    manifest = {
        "format_version": 1,
        "name": history.name,
        "version": version,
        "classes": [],
        "files": entries,
    }
    store.write(
        f"{history.folder(version)}/dataset.json",
        json.dumps(
            manifest | {"categories": [], "counts": {}, "splits": {}, "sources": {}, "outputs": {}}
        ).encode(),
    )
    if advance:
        history.advance(version)
    return version


def test_latest_never_goes_back_to_an_older_listing(history):
    newer, older = publish(history, 1), publish(history, 2, days_ago=1)
    assert history.latest() == newer
    history.save_record(older, Record(time.time(), [], [], {}))
    assert history.advance(older) and history.latest() == older


def test_latest_returns_to_a_version_that_was_reached_again_during_the_swap(history, monkeypatch):
    first, second = publish(history, 1, days_ago=2), publish(history, 2, days_ago=1, advance=False)
    swap = Store.swap

    def overtaken(self, *arguments):
        history.save_record(first, Record(time.time(), [], [], {}))
        return swap(self, *arguments)

    monkeypatch.setattr(Store, "swap", overtaken)
    assert not history.advance(second)
    assert history.latest() == first


def test_only_the_latest_version_is_owed_an_announcement_and_gc_leaves_no_other(history):
    older, newer = publish(history, 1, days_ago=1), publish(history, 2)
    gc.collect(history.store, gc.Policy(2, 0, 0, downloads_days=0), delete=True)
    assert history.unannounced_move(older) is None
    gc.collect(history.store, EVERYTHING_OLD, delete=True)
    assert set(history.store.list("records")) == {history.record_path(newer), history.unannounced_path(newer)}
    assert history.unannounced_move(newer)
    history.mark_announced(newer)
    assert not history.advance(newer) and history.unannounced_move(newer) is None


def test_gc_spares_the_last_the_recent_and_the_pinned(history):
    store = history.store
    old, pinned, recent, last = (publish(history, n, days_ago=days) for n, days in enumerate([30, 20, 2, 1]))
    store.write(history.pin_path(pinned), b"")
    save_result(store, f"cache/audit/{(unfinished := 'f' * 32)}", {"a": b"a"})
    policy, before = gc.Policy(1, 7, 7, downloads_days=0), set(store.list("datasets"))

    shown = gc.collect(store, policy, delete=False)
    assert shown.versions == [f"set/{old}"] and set(store.list("datasets")) == before
    assert gc.collect(store, policy, delete=True).sizes == shown.sizes

    assert set(os.listdir(store.uri("datasets/set"))) == {pinned, recent, last, "latest"}
    assert set(os.listdir(store.uri("cache/audit"))) == {pinned, recent, last, unfinished}
    assert {path.split(".")[0] for path in store.list("originals")} == {segment(n) for n in (1, 2, 3)}
    gc.collect(store, EVERYTHING_OLD, delete=True)
    assert set(os.listdir(store.uri("cache/audit"))) == {pinned, last}


def test_gc_keeps_all_originals_when_a_version_has_no_record(history):
    history.store.delete(history.record_path(publish(history, 1)))
    assert gc.collect(history.store, EVERYTHING_OLD, delete=True).bytes_under("originals") == 0


def test_gc_deletes_markers_before_their_files(history, monkeypatch):
    publish(history, 1, days_ago=1), publish(history, 2)
    turns = []
    monkeypatch.setattr(Store, "delete", lambda self, *paths: turns.append({Path(p).name for p in paths}))
    gc.collect(history.store, EVERYTHING_OLD, delete=True)
    assert turns[0] == {"dataset.json", "done.json", Path(segment(1)).name + ".index.parquet"}
    assert "train-1.tar" in turns[1]


def test_gc_leaves_a_running_flow_alone(history):
    other = History(history.store, "other")
    publish(history, 1, days_ago=1), publish(history, 2)
    finished = publish(other, 3, days_ago=1)
    publish(other, 4)
    with announce_run(history.store, "set", on_wait=pytest.fail):
        garbage = gc.collect(history.store, EVERYTHING_OLD, delete=True)
    assert (garbage.running, garbage.versions) == (["set"], [f"other/{finished}"])
    assert garbage.bytes_under("cache") == garbage.bytes_under("originals") == 0


def test_a_run_waits_for_gc(history):
    waiting, started = threading.Event(), threading.Event()

    def run():
        with announce_run(history.store, "set", on_wait=waiting.set):
            started.set()

    with announce(history.store, "gc"):
        (thread := threading.Thread(target=run)).start()
        assert waiting.wait(30) and not started.is_set()
    thread.join()
    assert started.is_set()


def test_the_lease_of_a_dead_run_holds_nothing_back(history):
    store = history.store
    code = "import os, sys; from shardmill.store import leases, objects\n"
    code += "with leases.announce(objects.Store(sys.argv[1]), 'run', 'set'): os._exit(0)"
    subprocess.run([sys.executable, "-c", code, store.url], check=True)
    store.write(lease := f"leases/run-{'0' * 32}", b'{"dataset": "set", "machine": "another", "pid": 1}')
    os.utime(store.uri(lease), (0, time.time() - 600))
    assert len(store.list("leases")) == 2
    assert gc.collect(store, EVERYTHING_OLD, delete=False).running == []


def test_export_replaces_an_earlier_export_and_nothing_else(history, tmp_path):
    first, second = (history.open(publish(history, n)) for n in (1, 2))
    (folder := tmp_path / "fixed").mkdir()
    (folder / "notes.txt").write_text("mine")
    exports = [export_version(version, str(folder)) for version in (first, second, second)]
    assert exports == [(1, 0), (1, 1), (0, 0)]
    assert sorted(path.name for path in folder.rglob("*")) == [
        "dataset.json",
        "notes.txt",
        "train-2.tar",
        "webdataset",
    ]
    assert verify(open_version(folder)) == {}

    for name in ("cache/mine", "webdataset/mine"):
        (folder / name).mkdir(parents=True)
    (folder / "webdataset/train-2.tar").write_text("edited")
    export_version(first, str(folder))
    assert (folder / "webdataset/train-2.tar").read_text() == "edited"
    assert os.listdir(folder / "cache") == ["mine"] and (folder / "webdataset/mine").is_dir()
    (folder / "webdataset/train-2.tar").unlink()
    export_version(second, str(folder))

    (folder / "webdataset/train-1.tar").write_text("mine too")
    with pytest.raises(InputError, match=r"train-1\.tar is not from an export"):
        export_version(first, str(folder))
    Path(first.file_uri("webdataset/train-1.tar")).write_text("SHARD")
    assert verify(first) == {"webdataset/train-1.tar": "has another SHA-256"}
    with pytest.raises(DamagedError):
        export_version(first, str(tmp_path / "other"))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"format_version": 2}, InputError, "format version 2"),
        ({"files": {"../../escape": {"sha256": "", "bytes": 0}}}, DamagedError, "not a valid manifest"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(history, change, error, message):
    version = history.open(publish(history, 1))
    Path(version.file_uri("dataset.json")).write_text(json.dumps(version.manifest | change))
    with pytest.raises(error, match=message):
        open_version(version.uri)


def test_export_never_lands_in_a_dataset(history, tmp_path):
    version, other = history.open(publish(history, 1)), History(history.store, "other")
    for folder in (
        other.open(publish(other, 2)).uri,
        history.store.uri("datasets/other"),
        f"{version.uri}/copy",
    ):
        with pytest.raises(InputError, match="inside a dataset"):
            export_version(version, folder)
    export_version(version, str(tmp_path / "one"))
    assert export_version(open_version(tmp_path / "one"), str(tmp_path / "two")).copied == 1


def test_gc_stops_when_it_cannot_read_the_pins(history, monkeypatch):
    pinned = publish(history, 1, days_ago=1)
    publish(history, 2)
    history.store.write(history.pin_path(pinned), b"")
    scandir = os.scandir

    def failing(path):
        if "pins" in Path(path).parts:
            raise OSError(errno.EIO, "Input/output error")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", failing)
    with pytest.raises(OSError, match="Input/output"):
        gc.collect(history.store, EVERYTHING_OLD, delete=True)
    assert history.open(pinned)


def test_a_slower_run_never_overwrites_a_published_shard(history, tmp_path):
    version = history.open(publish(history, 1))
    (tmp_path / "made").mkdir()
    (tmp_path / "made/train-1.tar").write_bytes(b"other bytes")
    with pytest.raises(DamagedError, match="another run"):
        Target(history.store, history.folder(version.version), None).add(tmp_path / "made", "webdataset/")
    assert verify(version) == {}
