"""Rewriting segments without some of their rows."""

import contextlib
import tempfile

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.steps.cache import StepCache, models_read
from shardmill.store import tidying
from shardmill.store.compaction import compact, merge, segment_folders
from shardmill.store.history import History, Record
from shardmill.store.objects import Store
from shardmill.store.segments import SPAN, Segments, read_records

FOLDER = "cache/things/1"
SCHEMA = pa.schema([("key", pa.string()), ("small", SPAN), ("large", SPAN)])
KEYS = pa.array(list("abcdef"))


def append(segments, rows):
    with segments.append() as writer:
        spans = [
            {"key": key}
            | ({} if data is None else {"small": writer.add(data[:1]), "large": writer.add(data)})
            for key, data in rows
        ]
        writer.commit(pa.Table.from_pylist(spans, SCHEMA))
    return writer.name


def contents(segments):
    found = segments.lookup(KEYS)
    stored = found.filter(found["large"].is_valid())
    records = read_records(segments.store, stored["segment"], stored["large"])
    return dict.fromkeys(found["key"].drop_null().to_pylist()) | dict(
        zip(stored["key"].to_pylist(), records, strict=True)
    )


def without(*keys):
    return lambda rows: pc.is_in(rows["key"], pa.array(keys, pa.string()))


def packed(store):
    return b"".join(store.read(path) for path in store.list(FOLDER) if path.endswith(".pack"))


@contextlib.contextmanager
def killed_after(steps, monkeypatch):
    calls = iter(range(100))

    def mortal(method):
        def call(*arguments):
            if next(calls) >= steps:
                raise KeyboardInterrupt
            return method(*arguments)

        return call

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(Store, "write", mortal(Store.write))
        patch.setattr(Store, "delete", mortal(Store.delete))
        yield


keys = st.sampled_from("abcdef")


@given(
    st.lists(st.lists(st.tuples(keys, st.none() | st.integers(0, 9)), max_size=6), max_size=4),
    st.lists(st.sets(keys), max_size=3),
)
def test_dropped_rows_leave_no_byte_and_the_others_read_as_before(batches, rounds):
    with tempfile.TemporaryDirectory() as folder:
        segments = Segments(store := Store(folder), FOLDER, SCHEMA)
        for rows in batches:
            append(segments, [(key, None if size is None else key.encode() * size) for key, size in rows])
        for gone in rounds:
            before, size = contents(segments), len(packed(store))
            shown = compact(store, FOLDER, without(*gone), delete=False)
            assert contents(segments) == before
            assert compact(store, FOLDER, without(*gone)) == shown
            assert contents(segments) == {key: data for key, data in before.items() if key not in gone}
            assert gone.isdisjoint(packed(store).decode()) and len(packed(store)) == size - shown.bytes


def test_an_older_row_never_takes_the_place_of_a_dropped_one(bucket):
    segments = Segments(store := Store(bucket), FOLDER, SCHEMA)
    append(segments, [("a", b"old"), ("b", b"bee")])
    newer = append(segments, [("a", b"new")])
    assert segment_folders(store) == [FOLDER]
    compact(store, FOLDER, lambda rows: pc.equal(rows["segment"], newer))
    assert contents(segments) == {"b": b"bee"}


@pytest.mark.parametrize("steps", range(7))
def test_a_kill_at_any_step_loses_nothing_and_the_next_call_finishes(tmp_path, monkeypatch, steps):
    segments = Segments(store := Store(str(tmp_path)), FOLDER, SCHEMA)
    name = append(segments, [("a", b"secret"), ("b", b"bee")])
    (history := History(store, "set")).save_record(
        version := "0" * 16, Record(1.0, [name, "cache/x"], [], {})
    )
    store.write(f"{FOLDER}/mine.pack", b"")
    with killed_after(steps, monkeypatch):
        compact(store, FOLDER, without("a"))
    assert contents(segments)["b"] == b"bee"
    compact(store, FOLDER, without("a"))
    assert contents(segments) == {"b": b"bee"} and packed(store) == b"bbee"
    assert history.record(version).uses == [segments.lookup(KEYS)["segment"][1].as_py(), "cache/x"]
    assert store.read(f"{FOLDER}/mine.pack") == b""


@pytest.mark.parametrize("steps", [*range(6), 99])
def test_merging_changes_no_answer_wherever_it_is_killed(tmp_path, monkeypatch, steps):
    segments = Segments(store := Store(str(tmp_path)), FOLDER, SCHEMA)
    # The largest are left out of the merge, and lie between the others.
    names = [
        append(segments, [(key, bytes([n]) * (1 + n % 4 * 999))]) for n, key in enumerate("abcdefabdcab")
    ]
    history, pinned, before = History(store, "set"), "0" * 16, contents(segments)
    history.save_record(pinned, Record(1.0, names[:1] + names[4:5], [], {}))
    store.write(history.pin_path(pinned), b"")
    with killed_after(steps, monkeypatch):
        tidying._merge_small(store, FOLDER, set(names), tidying._lasting_records(store))
    assert contents(segments) == before
    assert all(store.read(f"{name}.index.parquet") for name in history.record(pinned).uses)
    assert steps < 99 or len(store.list(FOLDER)) <= 10
    compact(store, FOLDER, without("e"))
    assert bytes([4]) not in packed(store)


def test_a_steps_merged_results_still_name_every_model(tmp_path):
    cache = StepCache(store := Store(str(tmp_path)), "step", "1")
    for name in "ab":
        cache.append(pa.table({"key": [name], "sha256": [name], "reads": [0], "models": [[name]]}))
    new = merge(store, cache.indexes())
    assert models_read({new: cache.indexes()[new]}) == {"a", "b"}


def test_a_column_that_older_segments_lack_reads_as_null_and_survives_compaction(tmp_path):
    append(Segments(store := Store(str(tmp_path)), FOLDER, SCHEMA), [("a", b"a"), ("b", b"b")])
    segments = Segments(
        store, FOLDER, SCHEMA.append(pa.field("later", SPAN)).append(pa.field("n", pa.int8()))
    )
    with segments.append() as writer:
        writer.commit(pa.Table.from_pylist([{"key": "b", "n": 1}, {"key": "c"}], segments.schema))
    compact(store, FOLDER, without("c"))
    assert segments.rows().select(["key", "n"]).to_pydict() == {"key": ["b", "a", "b"], "n": [1, None, None]}
