import os
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.errors import DamagedError
from shardmill.store import files, locators
from shardmill.store.keys import table_key
from shardmill.store.locators import Locator, read_locators
from shardmill.store.objects import Store
from shardmill.store.results import find_result, save_result
from shardmill.store.segments import SPAN, Segments, read_records


@pytest.fixture(params=["disk", "bucket", "seaweedfs_bucket"])
def store(request, tmp_path):
    root = tmp_path / "odd [name]*::1" if request.param == "disk" else request.getfixturevalue(request.param)
    return Store(f"{root}/store")


def test_create_keeps_what_is_there(store, tmp_path):
    (tmp_path / "second").write_bytes(b"second")
    assert store.create("a/b", b"first")
    assert not store.create("a/b", b"second") and not store.create("a/b", tmp_path / "second")
    assert (store.read("a/b"), store.read("a/c")) == (b"first", None)
    assert (tmp_path / "second").exists()
    store.write("ab/c", b"beside")
    assert {path: info.size for path, info in store.list("a").items()} == {"a/b": 5}
    store.delete("a/b", "a/never")
    assert store.list("a") == {}


def test_create_works_on_a_disk_without_hard_links(tmp_path, monkeypatch):
    def refuse(*paths):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    store = Store(str(tmp_path))
    assert (store.create("a", b"1"), store.create("a", b"2"), store.read("a")) == (True, False, b"1")


def test_swap_refuses_a_stale_value(store):
    assert store.swap("latest", None, b"1") and not store.swap("latest", None, b"x")
    assert store.swap("latest", b"1", b"2") and not store.swap("latest", b"1", b"x")
    assert store.read("latest") == b"2"


def test_s3_refuses_a_swap_that_another_writer_overtook(each_bucket, monkeypatch):
    store, read = Store(each_bucket), Store.read
    store.write("latest", b"1")

    def read_then_lose_the_race(self, path):
        seen = read(self, path)
        self.write(path, b"theirs")
        return seen

    monkeypatch.setattr(Store, "read", read_then_lose_the_race)
    assert not store.swap("latest", b"1", b"ours")
    assert read(store, "latest") == b"theirs"


def test_swaps_on_a_disk_lose_no_update(tmp_path):
    store = Store(str(tmp_path))
    store.write("n", b"0")

    def increment(_):
        while not store.swap("n", seen := store.read("n"), b"%d" % (int(seen) + 1)):
            pass

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment, range(20)))
    assert store.read("n") == b"20"


def test_locators_come_back_in_order_with_their_errors(store):
    data = os.urandom(3 << 20)
    store.write("pack", data)
    store.write("whole", b"whole")
    spans = [(3_000_000, 50), (0, 10), (5, 10), (20, 0), (2_000_000, 7)]
    wanted = [
        *(Locator(store.uri("pack"), *span) for span in spans),
        *map(Locator, map(store.uri, ["gone", "whole"])),
    ]
    *ranges, gone, whole = read_locators(wanted)
    assert ranges == [data[start : start + length] for start, length in spans]
    assert isinstance(gone, FileNotFoundError) and whole == b"whole"


def test_a_slow_disk_is_read_by_several_threads_and_still_in_order(tmp_path, monkeypatch):
    read, readers = locators._read_file, set()

    def slowly(*arguments):
        readers.add(threading.get_ident())
        time.sleep(0.002)
        return read(*arguments)

    monkeypatch.setattr(locators, "_read_file", slowly)
    contents = [b"%d" % number for number in range(150)]
    for content in contents:
        (tmp_path / content.decode()).write_bytes(content)
    *found, gone = read_locators(Locator(str(tmp_path / str(number))) for number in range(151))
    assert found == contents and isinstance(gone, FileNotFoundError)
    assert len(readers) > 2


def test_reading_ahead_holds_few_packs_open(tmp_path, monkeypatch):
    read, counts = locators._read_range, []

    def slowly(*arguments):
        counts.append(len(os.listdir("/dev/fd")))
        time.sleep(0.001)
        return read(*arguments)

    monkeypatch.setattr(locators, "_read_range", slowly)
    for number in range(20):
        (tmp_path / str(number)).write_bytes(b"pack")
    wanted = [Locator(str(tmp_path / str(number % 20)), 1, 2) for number in range(400)]
    assert list(read_locators(wanted)) == [b"ac"] * 400
    assert max(counts) - counts[0] < 24


def test_large_files_of_unknown_length_are_not_read_ahead(tmp_path):
    (tmp_path / "large").write_bytes(bytes(8 << 20))
    tracemalloc.start()
    try:
        assert sum(map(len, read_locators([Locator(str(tmp_path / "large"))] * 40))) == 40 * 8 << 20
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def test_a_pack_that_cannot_be_read_for_now_is_not_taken_for_damaged(tmp_path):
    with pytest.raises(IsADirectoryError):
        list(read_locators([Locator(str(tmp_path), 0, 1)]))
    assert isinstance(next(read_locators([Locator(str(tmp_path))])), IsADirectoryError)


def test_a_result_is_found_only_while_it_is_whole(store):
    result = save_result(store, "cache/x/key", {"a": b"abc", "t": pa.table({"n": [1]})}, {"count": 1})
    assert find_result(store, "cache/x/key") == result
    store.write(result.path("a"), b"abd")
    with pytest.raises(DamagedError):
        result.read("a")
    store.delete(result.path("a"))
    assert find_result(store, "cache/x/key") is None


def test_the_newest_whole_segment_answers(store):
    segments, names = Segments(store, "cache/s", pa.schema([("key", pa.string()), ("data", SPAN)])), []
    for records in ({"a": b"old", "b": b"bee"}, {"a": b"new"}):
        with segments.append() as writer:
            writer.commit(
                pa.table({"key": list(records), "data": pa.array(map(writer.add, records.values()), SPAN)})
            )
            names.append(writer.name)

    def answers():
        found = segments.lookup(pa.array(["b", "missing", "a"]))
        assert found["key"].to_pylist() == ["b", None, "a"]
        found = found.drop_null()
        return list(read_records(store, found["segment"], found["data"]))

    assert answers() == [b"bee", b"new"]
    store.write(f"{names[1]}.pack", b"NEW")
    with pytest.raises(DamagedError):
        answers()
    store.write(f"{names[1]}.pack", b"n")
    assert answers() == [b"bee", b"old"]


ROWS = st.lists(
    st.fixed_dictionaries(
        {
            "text": st.none() | st.text("ab", max_size=2),
            "number": st.none() | st.integers(0, 2),
            "nested": st.none() | st.lists(st.lists(st.text("a", max_size=1), max_size=2), max_size=2),
        }
    ),
    max_size=4,
)
SCHEMA = pa.schema({"text": pa.string(), "number": pa.int64(), "nested": pa.list_(pa.list_(pa.string()))})


@given(ROWS, ROWS, st.integers(0, 4))
def test_a_table_key_follows_the_values_alone(rows, others, cut):
    table = pa.Table.from_pylist(rows, SCHEMA)
    padded = pa.Table.from_pylist(others + rows, SCHEMA).slice(len(others))
    assert table_key(
        pa.concat_tables([padded.slice(0, cut), padded.slice(min(cut, len(rows)))])
    ) == table_key(table)
    assert (table_key(pa.Table.from_pylist(others, SCHEMA)) == table_key(table)) == (rows == others)


def test_a_file_is_written_whole_or_not_at_all(tmp_path):
    target = tmp_path / "new/a.bin"
    with files.writing(str(target)) as partial:
        partial.write_bytes(b"whole")
        assert not target.exists()
    with pytest.raises(KeyError), files.writing(str(target)) as partial:
        partial.write_bytes(b"half")
        raise KeyError
    assert list(target.parent.iterdir()) == [target] and target.read_bytes() == b"whole"


def test_secrets_leave_urls():
    assert "hush" not in files.redact(
        "https://h/?secret_key=hush&access-key=hush&auth=hush&jwt=hush&hmac=hush"
    )
    url = "https://me:p@ss@host/a@b.jpg?w=1&X-Amz-Signature=abc&token=def&sig=ghi"
    assert (
        files.redact(f"at {url} now")
        == "at https://host/a@b.jpg?w=1&X-Amz-Signature=***&token=***&sig=*** now"
    )
    assert files.redact("http://h/?key=hush&monkey=1&keyword=2") == "http://h/?key=***&monkey=1&keyword=2"


@given(st.lists(st.integers(0, 7), max_size=12))
def test_records_come_back_in_any_order_and_with_repeats(tmp_path_factory, wanted):
    store = Store(str(tmp_path_factory.mktemp("store")))
    segments = Segments(store, "cache/s", pa.schema([("key", pa.string()), ("data", SPAN)]))
    # Gaps that are bridged and gaps that are not, an empty record, and one that crosses a run's end.
    records = [os.urandom(size) for size in (5, 0, 9_000, 7, 1 << 20, 3, 100, 4)]
    for keys in (range(6), range(6, 8)):
        with segments.append() as writer:
            spans = pa.array([writer.add(records[key]) for key in keys], SPAN)
            writer.commit(pa.table({"key": list(map(str, keys)), "data": spans}))
    found = segments.lookup(pa.array(map(str, wanted), pa.string()))
    assert list(read_records(store, found["segment"], found["data"])) == [records[key] for key in wanted]


def test_a_large_result_is_hashed_again_once_it_changes(tmp_path):
    result = save_result(Store(str(tmp_path)), "cache/x/key", {"a": bytes(8 << 20)})
    with result.file("a") as path:
        assert path.stat().st_size == 8 << 20
    result.store.write(result.path("a"), b"1" * (8 << 20))
    with pytest.raises(DamagedError), result.file("a"):
        pass
