"""Which column of a table names its images, and which folder holds them."""

import re
from contextlib import suppress
from posixpath import basename, dirname, splitext
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.sources import TableColumns
from shardmill.samples.delimiters import Header, find_header
from shardmill.sources.files.entries import Entry
from shardmill.sources.files.images import IMAGE_NAME, find_images
from shardmill.sources.files.trees import Tree
from shardmill.sources.splits import split_in_path
from shardmill.sources.tables.columns import PROBLEM, find_roles, texts
from shardmill.sources.tables.delimited import is_location
from shardmill.sources.tables.parsing import read_table
from shardmill.store import files

Options = dict[str, Any]

_MOST_PEEKS = 24
_LONGEST_LINE = 1 << 16
# Tables stand in for a folder only if they name this share of its images, or the rest would go unseen.
_LEAST_NAMED = 0.9


def table_options(entry: Entry, beside: Tree | None) -> Options:
    """The `columns` and `root` that a table needs, if any. `root` is a key of the tree that it lies in."""
    table, options = _read(entry)
    paths = _paths(table, options)
    if beside is None or not len(paths) or "://" in paths[0].as_py() or _holds(beside, "", paths):
        return options
    with suppress(InputError):  # a folder nearby may be closed to this user
        images = [key for key in beside.glance() if re.search(f"(?i){IMAGE_NAME}", key)]
        if root := _root(beside, entry.name, paths, images):
            return options | {"root": root}
    return options


def labelling_tables(tree: Tree, tables: list[str], images: list[str]) -> list[Options]:
    """Where no folders name the classes, tables beside the images may. Paths are keys of the tree."""
    folders = sorted(set(map(dirname, images)))
    if sum(not split_in_path(basename(folder)) for folder in folders) > 1:
        return []
    by_split: dict[str | None, Options] = {}
    named: list[pa.Array] = []
    describes = False
    # Kaggle's sample submission has labels too, all made up.
    for key in [key for key in tables if "submission" not in key.lower()][:_MOST_PEEKS]:
        with suppress(InputError):
            table, options = _read(tree.entry(key))
            paths = _paths(table, options)
            if (root := _root(tree, key, paths, images)) is None:
                continue
            if (split := split_in_path(key) or split_in_path(root)) not in by_split:
                by_split[split] = {"kind": "table", "uri": key, "root": root} | options
                named.append(pc.replace_substring_regex(paths, r".*[/\\]", ""))
                names = [name for name in table.column_names if name != PROBLEM]
                roles = find_roles(names, TableColumns())
                describes |= len(names) == 2 or bool(roles.keys() & {"label", "caption"})
    if not describes:
        return []
    for folder in folders:
        if (split := split_in_path(basename(folder))) and not _is_under(folder, by_split):
            by_split.setdefault(split, {"kind": "folder", "uri": folder})
    unlisted = {source["uri"] for source in by_split.values()}
    if not _are_named([key for key in images if dirname(key) not in unlisted], pa.concat_arrays(named)):
        return []
    return [source | ({"split": split} if split else {}) for split, source in by_split.items()]


def _is_under(folder: str, sources: dict[str | None, Options]) -> bool:
    roots = [source["root"] for source in sources.values() if "root" in source]
    return any(f"{folder}/".startswith(f"{root}/") or (not root and None in sources) for root in roots)


def _are_named(images: list[str], names: pa.Array) -> bool:
    whole = [basename(key) for key in images]
    stems = [splitext(name)[0] for name in whole]
    found = pc.or_(*(pc.is_in(pa.array(each, pa.string()), names) for each in (whole, stems)))
    return bool(found.true_count >= _LEAST_NAMED * len(images))


def _root(tree: Tree, table: str, paths: pa.Array, images: list[str]) -> str | None:
    """Splits may reuse names, so the table's own split is tried first."""
    split = split_in_path(table)
    folders = sorted(set(map(dirname, images)), key=lambda folder: (split_in_path(folder) != split, folder))
    tries = dict.fromkeys([dirname(table), *folders, *map(dirname, folders)])
    return next((folder for folder in tries if _holds(tree, folder, paths)), None)


def _holds(tree: Tree, folder: str, paths: pa.Array) -> bool:
    found = find_images(tree.under(folder) if folder else tree, paths.slice(0, _MOST_PEEKS))
    return bool(found["uri"].null_count < len(found))


def _paths(table: pa.Table, options: Options) -> pa.Array:
    column = find_roles(table.column_names, TableColumns(**options.get("columns", {}))).get("path")
    return texts(table[column]).drop_null() if column else pa.array([], pa.string())


def _read(entry: Entry) -> tuple[pa.Table, Options]:
    """The table, and the option that names its column of paths or URLs if that has no known name."""
    try:
        table = read_table(entry, TableColumns())
    except InputError:
        options = _location_column(_first_rows(entry))
        return read_table(entry, TableColumns(**options.get("columns", {}))), options
    known = find_roles(table.column_names, TableColumns()).keys() & {"path", "url"}
    return table, {} if known else _location_column(table.slice(0, _MOST_PEEKS))


def _location_column(table: pa.Table) -> Options:
    for name in table.column_names:
        if (values := texts(table[name]).drop_null().to_pylist()) and all(map(is_location, values)):
            return {"columns": {"url" if files.is_web(values[0]) else "path": name}}
    ids = [name for name in table.column_names if re.fullmatch(r"(?i)((image|img)[ _]?)?(id|name)", name)]
    return {"columns": {"path": ids[0]}} if ids else {}


def _first_rows(entry: Entry) -> pa.Table:
    """The first row that names an image, under the row above it; failing that, the first two rows."""
    lines = (line[:_LONGEST_LINE] for line in files.to_text(entry.read()).splitlines())
    if not (found := find_header(lines, _heads_a_row)):
        return pa.table({})
    return pa.table({name.strip(): [cell] for name, cell in zip(found.cells, found.below, strict=True)})


def _heads_a_row(header: Header) -> int:
    fits = len(header.cells) == len(header.below) > 1 and not any(map(is_location, header.cells))
    return fits + (fits and any(map(is_location, header.below)))
