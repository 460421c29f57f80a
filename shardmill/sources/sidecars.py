"""Files beside images: a caption or a record for each, and tables that name them."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from posixpath import dirname, join, splitext
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.sources import TableColumns
from shardmill.samples.codes import numbers, some, whole
from shardmill.samples.schema import TRAIN, USER_PREFIX, with_columns
from shardmill.sources.files.entries import Entry, from_table, try_entries
from shardmill.sources.files.opener import Opener
from shardmill.sources.files.trees import Tree
from shardmill.sources.files.unpack_cache import Packer
from shardmill.sources.names import match_names
from shardmill.sources.readers.annotation_files import Oddities
from shardmill.sources.result import Found, counted
from shardmill.sources.splits import is_usual_split, name_splits, split_in_path, split_name
from shardmill.sources.tables.columns import PROBLEM, described, find_roles, lists_of, text_lists, texts
from shardmill.sources.tables.guessing import flagged_splits, guess_roles, guess_split, has_shape_keys
from shardmill.sources.tables.parsing import read_table
from shardmill.sources.tables.values import parse_json, records_table, stack
from shardmill.store import files
from shardmill.store.keys import table_key

METADATA = r"(?i)(^|/)metadata\.(jsonl|csv|parquet)$"
# These may name every image, and say nothing that a model learns from.
is_paperwork = re.compile(
    r"(?i)(^|/)(read_?me|licen[cs]e[.-](?!plate))[^/]*$"
    r"|(^|[/_. -])(read_?me|licen[cs]es?|licensing|credits|attributions?|authors|photographers|copying"
    r"|copyrights?|notice|notes|todo|sources|citation|changelog|acknowledge?ments?|(md5|sha\d+|check)sums?"
    r"|sample_?submission)\.\w+$"
).search
_CAPTION_FOLDER = re.compile(r"(?i)(^|/)(captions?|texts?|txts?|prompts?|descriptions?|tags)/").search
_RECORD_FOLDER = re.compile(r"(?i)(^|/)(jsons?|meta|metadata|records)/").search
_SHAPES = re.compile(r'"(shapes|objects|annotations)"\s*:\s*\[\s*\{').search
_NUMBER = re.compile(r"-?[\d.]+(e-?\d+)?").fullmatch
_PEEKS = 16


class Sidecars(NamedTuple):
    """For each image, the key of its caption and of its record, or null."""

    captions: pa.Array
    records: pa.Array

    @property
    def keys(self) -> set[str]:
        return {*self.captions.drop_null().to_pylist(), *self.records.drop_null().to_pylist()}


def find_sidecars(tree: Tree, images: pa.Array, others: pa.Array) -> Sidecars:
    """Files of coordinates are neither captions nor records."""
    captions = _beside(images, others, r"\.(txt|caption)$", _CAPTION_FOLDER)
    records = _beside(images, others, r"\.json$", _RECORD_FOLDER)
    nothing = pa.nulls(len(images), pa.string())
    lines = [text.splitlines()[-1] for text in _peek(tree, captions)]
    return Sidecars(
        nothing if 2 * sum(map(_is_coordinates, lines)) >= max(len(lines), 1) else captions,
        nothing if any(_SHAPES(text) or has_shape_keys(text) for text in _peek(tree, records)) else records,
    )


def _beside(
    images: pa.Array, others: pa.Array, suffix: str, in_own_folder: Callable[[str], object]
) -> pa.Array:
    """As 1.txt or 1.jpg.txt beside 1.jpg, or under the same name in a folder such as captions."""
    keys = others.filter(pc.match_substring_regex(others, suffix, ignore_case=True))
    if not len(keys):
        return pa.nulls(len(images), pa.string())
    keys = keys.take(pc.sort_indices(keys))
    stems = pc.replace_substring_regex(keys, r"\.[^./]*$", "")
    own = pc.replace_substring_regex(images, r"\.[^./]*$", "")
    rows = numbers(pc.coalesce(pc.index_in(images, stems), pc.index_in(own, stems))).copy()
    spare = np.setdiff1d(np.arange(len(keys)), rows).tolist()
    if apart := [row for row in spare if in_own_folder(keys[row].as_py())]:
        for row, image in zip(
            apart, match_names(stems.take(apart).to_pylist(), images.to_pylist()), strict=True
        ):
            if image >= 0 and rows[image] < 0:
                rows[image] = row
    return keys.take(pa.array(rows, mask=rows < 0))


def _peek(tree: Tree, keys: pa.Array) -> list[str]:
    """The texts of a few files that are not empty."""
    keys = keys.drop_null()
    for step in (len(keys) // _PEEKS + 1, len(keys) // _PEEKS**2 + 1) if len(keys) else ():
        contents = try_entries(from_table(tree.find(keys[::step])))
        found = [files.to_text(data).strip() for data in contents if isinstance(data, bytes)]
        if any(found):
            return list(filter(None, found))
    return []


def _is_coordinates(line: str) -> bool:
    words = re.split(r"[\s,;]+", line)
    count = sum(bool(_NUMBER(word)) for word in words)
    return count >= 4 and count > 0.6 * len(words)


def read_sidecars(sidecars: Sidecars, entries: pa.Table, opener: Opener) -> Found:
    """A row for each image. `entries` has at least the sidecars' own."""
    both = [entries.take(pc.index_in(keys, whole(entries["key"]))) for keys in sidecars]
    inputs = ["sidecars", *(table_key(table.select(["stamp"])) for table in both)]
    return opener.remember(inputs, partial(_read, *both))


def _read(captions: pa.Table, records: pa.Table, _: Packer) -> Found:
    oddities = Oddities()
    fields: list[dict[str, Any]] = [{}] * len(records)
    for row, entry, data in _contents(records, oddities):
        try:
            record = parse_json(data, entry.source)
            fields[row] = record if isinstance(record, dict) else {"json": record}
        except InputError:
            oddities.add("Records left out because they are not valid JSON", entry.source)
    table = records_table(fields, "The JSON files beside the images")
    columns = _described(table, find_roles(table.column_names, TableColumns()))
    written: list[str | None] = [None] * len(captions)
    for row, _entry, data in _contents(captions, oddities):
        written[row] = "\n".join(files.to_text(data).splitlines())
    own = text_lists(pa.array(written, pa.string()))
    columns["captions"] = pc.coalesce(own, columns.get("captions", own))
    return Found(pa.table(columns), notes=oddities.notes())


def _contents(table: pa.Table, oddities: Oddities) -> list[tuple[int, Entry, bytes]]:
    rows = np.flatnonzero(np.asarray(table["key"].is_valid()))
    entries, found = from_table(table.take(rows)), []
    for row, entry, data in zip(rows.tolist(), entries, try_entries(entries), strict=True):
        if isinstance(data, bytes):
            found.append((row, entry, data))
        else:
            oddities.add("Captions and records left out because they can't be read", entry.source)
    return found


def _described(table: pa.Table, roles: dict[str, str]) -> dict[str, pa.Array]:
    return described(table, {role: name for role, name in roles.items() if role not in ("path", "url")})


def read_metadata(tables: list[Entry], images: pa.Array, root: str, *, labels: pa.Array | None) -> Found:
    """A row for each image, from the rows that name it. A table's name may tell their split.

    Where folders give the images no `labels`, a column of an unknown name may hold the classes.
    """
    splits = name_splits(filter(split_in_path, (splitext(entry.name)[0] for entry in tables)))
    if len(splits) == 1 and not any(map(is_usual_split, re.split(r"[ _.-]", min(splits)))):
        splits = {}  # such as list_eval_partition
    known, parts, notes = images.to_pylist(), [], []
    for entry in tables:
        table = read_table(entry, TableColumns())
        if not table.column_names:
            raise InputError(f"{entry.source} is empty; give it a row for each image, or remove it.")
        roles = find_roles(table.column_names, TableColumns())
        column = roles.get("path") or table.column_names[0]
        folder = dirname(entry.source.removeprefix(f"{root}/")) if entry.source.startswith(root) else ""
        names = texts(table[column]).fill_null("").to_pylist()
        rows = np.array(match_names([_from(folder, name) for name in names], known), np.int64)
        if PROBLEM in table.column_names:
            rows[np.asarray(table[PROBLEM].is_valid())] = -1
        roles |= guess_split(table, roles)
        if not re.search(METADATA, entry.name):
            roles |= _guessed(table, roles | {"path": column}, rows, labels)
        if strays := [name or "a blank" for name, row in zip(names, rows, strict=True) if row < 0]:
            notes.append(
                f"Left out {counted(len(strays), 'row')} of {entry.source} that fit no one "
                f"image: {some(strays)}."
            )
        columns = _described(
            table.drop_columns(column), {role: name for role, name in roles.items() if name != column}
        )
        if "split" not in columns and (flagged := flagged_splits(table)) is not None:
            columns["split"] = flagged
        if "split" not in columns and (split := splits.get(splitext(entry.name)[0])):
            columns["split"] = pa.repeat(split, len(table))
        parts.append(pa.table(columns | {"row": rows}).filter(rows >= 0))
    return Found(_one_row_each(stack(parts), len(images)), notes=notes)


def _guessed(
    table: pa.Table, roles: dict[str, str], rows: np.ndarray, labels: pa.Array | None
) -> dict[str, str]:
    """Beside class folders, only the same classes for other images count, as for a flat test folder."""
    if labels is None:
        return guess_roles(table, roles)
    if labels.take(rows[rows >= 0]).null_count and (name := guess_roles(table, roles).get("label")):
        return {"label": name} if pc.all(pc.is_in(texts(table[name]).drop_null(), labels)).as_py() else {}
    return {}


def _from(folder: str, name: str) -> str:
    return join(folder, name.replace("\\", "/").removeprefix("./"))


def _one_row_each(rows: pa.Table, count: int) -> pa.Table:
    """Of several rows about an image, all captions, labels and values of the user's count."""
    columns: dict[str, Any] = {"captions": pa.nulls(count, pa.list_(pa.string()))}
    if "split" in rows.column_names:  # a list that holds an image out counts before one that trains on it
        in_train = [split_name(split or TRAIN) == TRAIN for split in rows["split"].to_pylist()]
        rows = rows.take(np.argsort(in_train, kind="stable"))
    for name in rows.drop_columns("row").column_names:
        own = rows.select(["row", name]).filter(rows[name].is_valid())
        columns[name] = own[name].take(pc.index_in(np.arange(count), whole(own["row"])))
        if pc.count_distinct(own["row"]).as_py() == len(own):
            continue
        if name.startswith(USER_PREFIX):
            columns[name] = _all_values(own, name, count, columns[name])
        elif name in ("captions", "label"):
            values: dict[int, dict[str, None]] = defaultdict(dict)
            for row, value in zip(own["row"].to_pylist(), own[name].to_pylist(), strict=True):
                values[row] |= dict.fromkeys(value if name == "captions" else [value])
            lists = pa.array([list(values[row]) or None for row in range(count)], pa.list_(pa.string()))
            if name == "captions":
                columns[name] = lists
            elif pc.any(several := pc.greater(pc.list_value_length(lists), 1)).as_py():
                columns |= {"labels": lists, name: pc.if_else(several, None, columns[name])}
    return pa.table(columns)


def _all_values(rows: pa.Table, name: str, count: int, firsts: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """A list for each image, unless its rows all say the same."""
    if firsts.take(rows["row"]).equals(rows[name]):
        return firsts
    rows = rows.sort_by("row")
    return lists_of(whole(rows[name]), np.asarray(rows["row"]), count)


def with_described(samples: pa.Table, more: pa.Table) -> pa.Table:
    """What files say about images counts before what their folders say, but never moves one into train."""
    columns = dict(zip(more.column_names, more.columns, strict=True))
    if "label" in columns and _numbers_the_folders(columns["label"], samples["label"]):
        columns[f"{USER_PREFIX}label"] = columns.pop("label")
    elif "labels" in columns:
        samples = with_columns(
            samples, {"label": pc.if_else(more["labels"].is_valid(), None, samples["label"])}
        )
    if "split" in columns:
        in_train = pc.match_substring_regex(columns["split"], "^train", ignore_case=True)
        columns["split"] = pc.if_else(
            in_train, pc.coalesce(samples["split"], columns["split"]), columns["split"]
        )
    for name in columns.keys() & samples.column_names:
        with suppress(pa.ArrowException):
            columns[name] = pc.coalesce(columns[name], samples[name])
    return with_columns(samples, columns)


def _numbers_the_folders(given: pa.ChunkedArray, folders: pa.ChunkedArray) -> bool:
    pairs = (
        pa.table({"given": given, "folder": folders}).drop_null().group_by(["given", "folder"]).aggregate([])
    )
    one_to_one = all(pc.count_distinct(column).as_py() == len(pairs) for column in pairs.columns)
    covered = not pc.any(pc.and_(given.is_valid(), folders.is_null())).as_py()
    return len(pairs) > 1 and one_to_one and covered and pc.all(pc.utf8_is_decimal(pairs["given"])).as_py()
