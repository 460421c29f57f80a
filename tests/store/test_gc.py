"""What gc frees of packs, when downloads go, and what it never touches."""

import contextlib
import errno
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.cli.gc import gc as command
from shardmill.store import gc
from shardmill.store.history import History
from shardmill.store.integrity import verify
from shardmill.store.leases import announce
from shardmill.store.objects import Store
from shardmill.store.ownership import discard_cached
from shardmill.store.results import find_result, save_result
from shardmill.store.retention import apply_retention
from shardmill.store.segments import Segments
from support.collected import (
    DAY,
    IMAGES,
    append,
    contents,
    downloaded,
    ingest,
    left_of,
    run,
    segments_of,
    sha256,
)
from support.versions import GENERAL_FORMATS

ALL = {"original", "preview", "vector"}
KEY = "0123456789abcdef" * 2


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "store"))


@pytest.fixture
def wait(monkeypatch):
    """Lets days pass, for files too."""
    now, passed = time.time, [0.0]
    write = Store._put_local

    def stamped(self, target, content, *, replace):
        write(self, target, content, replace=replace)
        os.utime(target, (time.time(), time.time()))

    monkeypatch.setattr(time, "time", lambda: now() + sum(passed))
    monkeypatch.setattr(time, "time_ns", lambda: int(time.time() * 1e9))
    monkeypatch.setattr(Store, "_put_local", stamped)
    return lambda days: passed.append(days * DAY)


def collect(store, downloads_days=30, **policy):
    options = {"keep_last": 1, "keep_days": 0, "unfinished_days": 0, "downloads_days": downloads_days}
    return gc.collect(store, gc.Policy(**options | policy), delete=True)


def test_a_deleted_row_loses_its_thumbnail_and_vector_at_once_and_its_original_after_the_grace(store, wait):
    run(store, [0, 1, 2])
    wait(100)  # neither the download's age nor the version's counts
    run(store, [0, 2])
    assert collect(store).held_bytes == len(IMAGES[1])
    assert left_of(store, 1) == {"original"}
    for _ in range(2):
        wait(14)
        run(store, [0, 2])
        assert collect(store).sizes == {} and downloaded(store, "url 1") == [IMAGES[1]]
    wait(3)
    assert collect(store).bytes_by_folder() == {"originals": len(IMAGES[1])}
    assert (left_of(store, 1), left_of(store, 2)) == (set(), ALL)
    assert downloaded(store, "url 0", "url 2") == [IMAGES[0], IMAGES[2]]
    history = History(store, "pets")
    assert set(history.record(history.latest()).uses) == set(ingest(store, [0, 2]))
    assert len(store.list("records")) == 1


def test_a_download_that_is_used_again_gets_a_new_grace_period(store, wait):
    run(store, [0, 1]), run(store, [0]), collect(store)
    wait(20)
    run(store, [0, 1]), run(store, [0]), collect(store)
    wait(20)
    assert collect(store).held_bytes and left_of(store, 1) == {"original"}


def test_rows_whose_version_an_earlier_release_deleted_get_their_grace_and_then_go(store, wait):
    first = run(store, [0, 1])
    wait(100)
    run(store, [0])
    shutil.rmtree(store.uri(f"datasets/pets/{first}"))
    store.delete(f"records/pets/{first}.json")
    for left in ({"original"}, set()):
        collect(store)
        assert left_of(store, 1) == left
        wait(31)
        run(store, [0])


def test_a_version_deleted_while_a_flow_runs_still_starts_the_grace(store, wait):
    run(store, [0, 1])
    wait(100)
    run(store, [0])
    with announce(store, "run", "other"):
        assert collect(store).versions and left_of(store, 1) == ALL
    collect(store)
    assert left_of(store, 1) == {"original"}


def test_a_recipe_frees_only_its_own_downloads_and_says_what_it_deleted(store):
    first = run(store, [0, 1])
    run(store, [0]), run(store, [0, 2], name="cars"), run(store, [0], name="cars"), ingest(store, [3])
    assert apply_retention(store, "pets", None, 0, 0) == []
    assert "are kept until" in apply_retention(store, "cars", 1, 0, 90)[1]
    (note,) = apply_retention(store, "pets", 1, 0, 0)
    assert all(word in note for word in (f"pets/{first}", "of cache", "of downloads"))
    assert [left_of(store, number) for number in range(4)] == [ALL, set(), {"original"}, ALL]


def test_the_command_says_what_it_holds_back_and_how_to_free_it(bucket, capsys):
    run(store := Store(f"{bucket}/store"), [0, 1]), run(store, [0])
    command(store=store.url, keep_last=1, keep_days=0, yes=True)
    until = time.strftime("%Y-%m", time.localtime(time.time() + 30 * DAY))
    said = capsys.readouterr().out
    assert f"are kept until {until}" in said and "--keep-downloads-days 0 frees" in said
    command(store=store.url, keep_downloads_days=0, yes=True, json=True)
    facts = json.loads(capsys.readouterr().out)
    assert (facts["folders"], facts["held_bytes"]) == ({"originals": len(IMAGES[1])}, 0)
    assert (left_of(store, 0), left_of(store, 1)) == (ALL, set())


def test_copies_under_other_signatures_are_stored_once_and_every_url_still_finds_them(store):
    for signature in "abc":
        run(store, [0, 1], signature=signature)
    collect(store)
    assert sum(
        len(data)
        for path, data in contents(store).items()
        if path.startswith("originals") and path.endswith(".pack")
    ) == len(IMAGES[0] + IMAGES[1])
    assert downloaded(store, "url 0a", "url 1b", "url 1c") == [IMAGES[0], IMAGES[1], IMAGES[1]]
    assert collect(store).sizes == {}


def test_a_corrupt_copy_never_replaces_a_good_one(store):
    run(store, [0], signature="a")
    pack = ingest(store, [0], "b")[0] + ".pack"
    store.write(pack, bytes(len(IMAGES[0])))
    collect(store)
    assert downloaded(store, "url 0a") == [IMAGES[0]]


def test_the_original_of_a_resized_download_and_the_failure_that_hides_one_stay(store):
    originals = segments_of(store)[0]
    ingest(store, [0, 2, 3])
    small = {"key": "small", "sha256": sha256(1), "original": IMAGES[1], "resized_from": sha256(0)}
    append(originals, [{"key": "url 2"}])
    run(store, [1, 2], uses=[append(originals, [small])])
    collect(store, 0)
    assert downloaded(store, "url 0", "small") == IMAGES[:2] and not left_of(store, 3)
    assert [row["sha256"] for row in originals.rows().to_pylist() if row["key"] == "url 2"] == [
        None,
        sha256(2),
    ]


def test_a_version_whose_table_is_lost_keeps_all_that_it_uses(store):
    run(store, [0, 1])
    store.delete(f"datasets/pets/{run(store, [0])}/samples.parquet")
    collect(store, 0)
    assert left_of(store, 0) == left_of(store, 1) == ALL


def test_fetched_files_get_the_same_grace(store, wait):
    changing, dropped = (f"originals/files/{digit * 32}" for digit in "ab")
    first, _ = (save_result(store, folder, {"file": b"first"}) for folder in (changing, dropped))
    run(store, [0], uses=[changing, dropped])
    wait(100)
    save_result(store, changing, {"file": b"second"})
    run(store, [1], uses=[changing])
    collect(store)
    assert find_result(store, dropped) and first.read("file")
    wait(31)
    collect(store)
    assert len(store.list("originals")) == 2 and find_result(store, changing).read("file") == b"second"


nights = st.tuples(
    st.sets(st.integers(0, 4), min_size=1),
    st.sampled_from("ab"),
    st.sampled_from(["pets", "cars"]),
    st.integers(0, 12),
)


@settings(max_examples=12)
@given(st.lists(nights, min_size=2, max_size=4))
def test_whenever_gc_is_killed_the_latest_versions_keep_everything_and_the_rest_goes(nights):
    with tempfile.TemporaryDirectory() as folder:
        store, latest = Store(folder), {}
        for numbers, signature, name, steps in nights:
            run(store, sorted(numbers), name=name, signature=signature)
            latest[name] = {f"url {number}{signature}": number for number in numbers}
            with pytest.MonkeyPatch.context() as patch:
                kill_after(patch, steps)
                with contextlib.suppress(KeyboardInterrupt):
                    collect(store, 0)
            for urls in latest.values():
                assert downloaded(store, *urls) == [IMAGES[number] for number in urls.values()]
        collect(store, 0)
        used = {number for urls in latest.values() for number in urls.values()}
        assert [left_of(store, number) for number in range(5)] == [
            ALL if number in used else set() for number in range(5)
        ]
        assert len(store.list("records")) == len(latest) and collect(store, 0).sizes == {}


def kill_after(patch, steps):
    calls = iter(range(1000))

    def mortal(method):
        def call(self, *arguments):
            if arguments and not arguments[0].startswith("leases") and next(calls) >= steps:
                raise KeyboardInterrupt
            return method(self, *arguments)

        return call

    for name in ("write", "delete"):
        patch.setattr(Store, name, mortal(getattr(Store, name)))


def users_files(version):
    return [
        *("originals/cat/1.jpg", "originals/packs/1/mine.pack", "originals/packs/2020/a.jpg"),
        *("originals/files/list.csv", f"originals/files/{KEY}/done.json", "originals/a.index.parquet"),
        *("cache/mine.npy", "cache/mine/done.json", "cache/scratch/notes.txt", "cache/ingest/1.1/mine.pack"),
        *(f"cache/audit/{KEY}/{name}" for name in ("notes.txt", f"{KEY[:16]}-mine.npy")),
        *(f"cache/thumbnails/{KEY}/{name}" for name in ("done.json", f"{KEY[:16]}-1.jpg")),
        *(f"datasets/pets/{version}/{name}" for name in ("README.md", "webdataset/extra-000000.tar")),
        *(f"datasets/mine/{KEY[:16]}/{name}" for name in ("dataset.json", "report.html", "a.jpg")),
        *(f"records/mine/{KEY[:16]}.json", "records/2024.json", "leases/run-down-flat.pdf", "leases/gc-1"),
    ]


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_gc_deletes_all_that_it_wrote_and_nothing_else(place, request, tmp_path):
    store = Store(request.getfixturevalue("bucket") if place == "bucket" else str(tmp_path))
    old = run(store, [0])
    save_result(store, f"cache/audit/{KEY}", {"a": b"a"})
    store.delete(save_result(store, f"cache/list/{KEY}", {"a": b"a"}).folder + "/done.json")
    theirs = dict.fromkeys(users_files(old), b"{}")
    for path, data in theirs.items():
        store.write(path, data)
    empty = [tmp_path / name for name in ("cache/audit/empty", f"datasets/pets/{old}/empty")]
    for folder in empty if store.is_local else ():
        folder.mkdir()
        for path in theirs:
            os.utime(store.uri(path), (0, time.time() - 40 * DAY))
    before = contents(store)
    run(store, [1], uses=[])
    shown = collect(store, 0)
    collect(store, 0)
    after = contents(store)
    assert (
        before.keys() & after.keys() == {*theirs, "datasets/pets/latest"} and theirs.items() <= after.items()
    )
    assert sum(shown.bytes_by_folder().values()) == sum(len(before[path]) for path in before.keys() - after)
    assert not store.is_local or all(folder.is_dir() for folder in empty)


def test_a_version_without_a_manifest_loses_just_the_files_that_formats_write(store):
    old = run(store, [0, 1], outputs=[{"format": name} for name in (*GENERAL_FORMATS, "coco")])
    run(store, [2])
    store.delete(f"datasets/pets/{old}/dataset.json", f"records/pets/{old}.json")
    store.write(f"datasets/pets/{old}/own-format/data", b"listed by its part")
    save_result(store, f"cache/write/{old}/own-format/000000", {}, {"files": {"own-format/data": {}}})
    store.write(mine := f"datasets/pets/{old}/folder/train/cat/mine.jpg", b"mine")
    collect(store)
    assert list(store.list(f"datasets/pets/{old}")) == [mine]


def test_only_a_cache_object_of_ours_is_discarded_as_corrupt(store):
    result = save_result(store, f"cache/audit/{KEY}", {"a": b"a"})
    original, thumbnails, _ = ingest(store, [0])
    for path in ("cache/photos/1.jpg", f"cache/audit/{KEY}/{KEY[:16]}-mine", original + ".pack"):
        store.write(path, b"mine")
        assert not discard_cached(store, store.uri(path)) and store.read(path)
    for path in (result.path("a"), thumbnails + ".pack"):
        assert discard_cached(store, store.uri(path)) and store.read(path) is None


def test_when_nothing_can_be_written_gc_deletes_what_it_can_and_forgets_no_grace(store, monkeypatch, wait):
    old = run(store, [0, 1])
    wait(100)
    run(store, [0])

    def full(*arguments, **options):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    with monkeypatch.context() as patch:
        patch.setattr(Store, "_put", full)
        garbage = collect(store)
    assert garbage.versions == [f"pets/{old}"] and not store.list(f"datasets/pets/{old}")
    assert len(garbage.postponed) == 2 and left_of(store, 0) == left_of(store, 1) == ALL
    assert not collect(store).postponed and left_of(store, 1) == {"original"}


ON_A_FULL_DISK = """
import contextlib, shutil, sys, numpy
from shardmill.cli.gc import gc
from shardmill.store.disk import explain_full_disk
from shardmill.store.objects import Store

made, disk, after = sys.argv[1:]
store = Store(shutil.copytree(made, f"{disk}/store"))
with contextlib.suppress(OSError), open(f"{disk}/filler", "wb", buffering=0) as filler:
    while filler.write(bytes(4096)):
        pass
try:
    with explain_full_disk(store.url), store.scratch() as scratch:
        numpy.zeros(100_000).tofile(scratch / "a")
except Exception as error:
    print(error)
gc(store=store.url, keep_last=1, keep_days=0, keep_downloads_days=0, yes=True)
shutil.copytree(store.url, after)
"""


def test_gc_compacts_on_a_disk_that_is_really_full(store, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"', disk]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], check=False).returncode:
        pytest.skip("needs to mount a small disk in a user namespace")
    run(store, [0, 1])
    latest, after = run(store, [0]), Store(str(tmp_path / "after"))
    script = [sys.executable, "-c", ON_A_FULL_DISK, store.url, disk, after.url]
    said = subprocess.run([*mounted, *script], capture_output=True, text=True, check=True).stdout
    assert f"The store {Path(disk, 'store')} is full" in said
    assert (left_of(after, 0), left_of(after, 1)) == (ALL, set())
    assert verify(History(after, "pets").open(latest)) == {}


def test_a_deleted_row_leaves_indexes_that_have_no_pack_and_columns_of_their_own(store):
    tables = [
        pa.table({"key": ["a", "b"], "sha256": [sha256(0), sha256(1)], "user.text": values})
        for values in ([1, 2], ["kept", "gone"])
    ]
    steps = [Segments(store, f"cache/steps/{KEY}", table.schema) for table in tables]
    uses = [append(segments, table.to_pylist()) for segments, table in zip(steps, tables, strict=True)]
    run(store, [0, 1], uses=uses), run(store, [0], uses=uses)
    assert collect(store).bytes_under("cache")
    assert steps[1].rows()["user.text"].to_pylist() == ["kept", "1"]
