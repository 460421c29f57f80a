"""Small files that would take much memory or time, and values that would end a run later."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from braceexpand import braceexpand

from shardmill.errors import InputError
from shardmill.sources import limits
from shardmill.sources.readers.webdataset import _count_names
from support.sources import hub_parquet, rows, write_files


def parquet(table):
    pq.write_table(table, data := io.BytesIO(), compression="zstd", use_dictionary=False)
    return data.getvalue()


def lines(records):
    return "\n".join(json.dumps({"path": "a.jpg"} | record) for record in records)


@pytest.fixture
def table(list_, data):
    return lambda content: list_({"kind": "table", "uri": write_files(data, {"t": content}) / "t"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path" + "," * 5001 + "\na.jpg", "5,000 columns"),
        (lines([dict.fromkeys(map(str, range(5001)))]), "5,000 columns"),
        ("path" + ",x" * 300 + "\na.jpg" * 50, "cells that rows leave out"),
        (lines({str(row): 1} for row in range(500)), "cells that rows leave out"),
        (lines({"split": f"s{row}"} for row in range(1001)), "1,000 splits"),
        (parquet(pa.table({"path": ["a" * (4 << 20)]}).replace_schema_metadata()), "limit on expansion"),
        (parquet(pa.table([["a.jpg"], ["b.jpg"]], ["path", "path"])), "two columns named 'path'"),
    ],
    ids=["csv columns", "json columns", "csv blanks", "json blanks", "splits", "parquet", "twice"],
)
def test_a_table_past_a_limit_names_it(table, monkeypatch, content, message):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 0)
    monkeypatch.setattr(limits, "FREE_BLANKS", 1000)
    with pytest.raises(InputError, match=message):
        table(content)


def test_objects_with_ever_new_fields_travel_as_text(table):
    assert rows(table(lines({"tags": {str(row): 1}} for row in range(200))), "user.tags")[7] == '{"7": 1}'


@pytest.mark.parametrize(
    "column",
    [
        pa.array([0, 2**62], pa.timestamp("us")),
        pa.array([None, -(2**31)], pa.date32()),
        pa.array([0, 0], pa.timestamp("ms", "No/Where")),
        pa.array([None, {"at": [2**62]}], pa.struct({"at": pa.list_(pa.duration("s"))})),
    ],
    ids=["year", "date", "zone", "nested"],
)
def test_a_time_that_python_lacks_is_refused_before_any_work(table, column):
    with pytest.raises(InputError, match="date or time in its column 'taken'"):
        table(parquet(pa.table({"path": ["a.jpg", "b.jpg"], "taken": column})))


def test_usual_times_travel(table):
    taken = pa.array([None, 253402300799_000], pa.timestamp("ms", "UTC"))
    listing = table(parquet(pa.table({"path": ["a.jpg", "b.jpg"], "taken": taken})))
    assert rows(listing, "user.taken")[1].year == 9999


def test_names_in_a_column_that_claims_class_numbers_are_labels(list_, data):
    write_files(data, {"h.parquet": hub_parquet(["dog", "cat"], ["dog", "cat"])})
    listing = list_({"kind": "huggingface", "uri": data / "h.parquet"})
    assert rows(listing, "label") == listing.classes == ["dog", "cat"]


@pytest.mark.parametrize("pattern", ["{00..11}.tar", "{a,b{1..3},}-{x..z}.tar", "a,{3..-1}{b,c}.tar"])
def test_a_pattern_is_counted_before_it_is_spelled(pattern):
    assert _count_names(pattern) == len(list(braceexpand(pattern)))


@pytest.mark.parametrize(
    ("pattern", "message"), [("{{0..999}{0..999}{0..999},a}.tar", "1,000,000 tars"), ("{a}}.tar", "partner")]
)
def test_a_bad_pattern_is_named(list_, data, pattern, message):
    with pytest.raises(InputError, match=message):
        list_({"kind": "webdataset", "uri": data / pattern})
