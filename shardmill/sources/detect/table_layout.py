"""Which column of a table names its images, which holds their classes, and which folder holds them."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from posixpath import basename, dirname
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.sources import TableColumns, TableSource
from shardmill.samples.delimiters import Header, find_header
from shardmill.samples.schema import TRAIN
from shardmill.sources.files.entries import Entry
from shardmill.sources.files.images import IMAGE_NAME
from shardmill.sources.files.trees import Tree
from shardmill.sources.readers.table import is_made_up, is_submission
from shardmill.sources.splits import split_in_path
from shardmill.sources.tables.boxes import box_columns
from shardmill.sources.tables.class_columns import class_columns
from shardmill.sources.tables.columns import PROBLEM, find_roles, is_list, plain_name, texts
from shardmill.sources.tables.guessing import (
    flagged_splits,
    guess_roles,
    guess_split,
    holds_shapes,
    is_location,
)
from shardmill.sources.tables.parsing import read_table
from shardmill.store import files

Options = dict[str, Any]

_MOST_PEEKS = 24
_PEEKED_ROWS = 2000
_LONGEST_LINE = 1 << 16
_is_mask_name = re.compile(r"(masks?|seg(mentation)?(mask)?|gt)(path|file|filename|name)?").fullmatch


@dataclass
class _Layout:
    key: str
    options: Options  # `root` is a key of the tree
    named: pa.Array  # the keys of the images that it names
    describes: bool  # whether it has labels, captions, boxes or splits
    split: str | None
    others: set[str]  # its columns that have no role


class _Images:
    """Images by their paths without suffixes, as competitions name them."""

    def __init__(self, keys: list[str]) -> None:
        self.keys = pa.array(keys, pa.string())
        self._stems = _stems(self.keys)
        self._names = _names(self._stems)

    def named_by(self, paths: pa.Array, table: str) -> tuple[str, pa.Array] | None:
        """The folder at which the paths start, and the images that they then name."""
        stems = pc.unique(
            _stems(pc.replace_substring_regex(pc.replace_substring(paths, "\\", "/"), r"^\./", ""))
        )
        hits = self._stems.filter(pc.is_in(self._names, _names(stems)))
        peeked = hits[:: len(hits) // _PEEKED_ROWS + 1]
        by_name = defaultdict(list)
        for stem in stems.filter(pc.is_in(_names(stems), _names(peeked))).to_pylist():
            by_name[basename(stem)].append(stem)
        roots = Counter(
            hit.removesuffix(stem).rstrip("/")
            for hit in peeked.to_pylist()
            for stem in by_name[basename(hit)][:_MOST_PEEKS]
            if f"/{hit}".endswith(f"/{stem}")
        )
        # Splits may reuse names, so a folder of another split than the table's is never its root.
        split = split_in_path(table)
        own = [root for root in roots if not split or split_in_path(root) == split]
        tries = own or [root for root in roots if not split_in_path(root) or split != "test"]
        if not tries:
            return None
        root = min(tries, key=lambda root: (root != dirname(table), -roots[root], "train" not in root, root))
        whole = pc.binary_join_element_wise(f"{root}/" if root else "", stems, "")
        return root, self.keys.filter(pc.is_in(self._stems, whole))


def _stems(paths: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(paths, f"(?i){IMAGE_NAME}", "")


def _folders(paths: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(paths, "/?[^/]*$", "")


def _names(paths: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(paths, "(?s)^.*/", "")


def table_options(entry: Entry, beside: Tree | None) -> Options:
    """The options that a table needs, if any. `root` is a key of the tree that it lies in."""
    table, options = _read(entry)
    if beside is not None and not _is_on_the_web(table, options):
        with suppress(InputError):  # a folder nearby may be closed to this user
            images = _Images([key for key in beside.glance() if re.search(f"(?i){IMAGE_NAME}", key)])
            if layout := _layout(entry.name, table, options, images):
                return {option: value for option, value in layout.options.items() if value}
    return _with_classes(table, options)[0]


def table_reading(
    tree: Tree, tables: list[str], images: list[str]
) -> tuple[list[Options], list[str], int] | None:
    """The sources that tables make of a tree, the tables used, and how many images they account for."""
    layouts = _layouts(tree, tables, images)
    if not any(layout.describes or layout.split for layout in layouts):
        return None
    chosen: list[_Layout] = []
    named = pa.array([], pa.string())
    for layout in sorted(
        layouts, key=lambda one: (not one.describes, not one.split, -len(one.named), one.key)
    ):
        fresh = len(layout.named) - pc.is_in(layout.named, named).true_count
        if 2 * fresh > len(layout.named) and (layout.describes or layout.split):
            chosen.append(layout)
            named = pa.concat_arrays([named, layout.named])
    chosen.sort(key=lambda one: (one.split != TRAIN, one.key))
    # A test table lacks the classes, so the one other column that it has is not them.
    for one in chosen[1:]:
        if one.options.get("columns", {}).get("label") in chosen[0].others:
            del one.options["columns"]["label"]
    # Test images that lie among the others are known only from the sample submission.
    touched = set(pc.unique(_folders(named)).to_pylist())
    for one in _layouts(tree, list(filter(is_submission, tables))[:1], images, submissions=True):
        own = set(pc.unique(_folders(one.named)).to_pylist())
        if own <= touched and not pc.is_in(one.named, named).true_count and is_made_up(one.key):
            columns = {role: name for role, name in one.options.get("columns", {}).items() if role == "path"}
            options = {"root": one.options["root"]} | ({"columns": columns} if columns else {})
            chosen.append(replace(one, options=options, split="test"))
            named = pa.concat_arrays([named, one.named])
    sources = [
        {"kind": "table", "uri": one.key} | one.options | ({"split": one.split} if one.split else {})
        for one in chosen
    ]
    # A competition's test images have no table.
    keys = pa.array(images, pa.string())
    folders = _folders(keys.filter(pc.invert(pc.is_in(keys, named))))
    count = pc.count_distinct(named).as_py()
    for folder in sorted(pc.value_counts(folders).to_pylist(), key=lambda found: found["values"]):
        path = folder["values"]
        if not any(f"{other}/".startswith(f"{path}/") for other in touched) and (
            split := _folder_split(path)
        ):
            sources.append({"kind": "folder", "uri": path, "split": split})
            count += folder["counts"]
    id_spaces = Counter((source["kind"], source.get("split")) for source in sources)
    for source in sources:
        if id_spaces[source["kind"], source.get("split")] > 1:
            source["name"] = source["uri"]
    return sources, list(dict.fromkeys([*(one.key for one in chosen), *filter(is_submission, tables)])), count


def _folder_split(folder: str) -> str | None:
    """The split of `test`, `test_images` or `test/images`, but not of `test/cat`."""
    return split_in_path(basename(re.sub(r"(?i)/(images|imgs|unknown)$", "", folder)))


def _layouts(tree: Tree, tables: list[str], images: list[str], *, submissions: bool = False) -> list[_Layout]:
    found, known = [], _Images(images if tables else [])
    nearest = sorted(
        (key for key in tables if submissions or not is_submission(key)),
        key=lambda key: (key.count("/"), key),
    )
    for key in nearest[: _MOST_PEEKS**2]:
        with suppress(InputError):
            if layout := _layout(key, *_read(tree.entry(key)), known):
                found.append(layout)
    return found


def _layout(key: str, table: pa.Table, options: Options, images: _Images) -> _Layout | None:
    names = [name for name in table.column_names if name != PROBLEM]
    roles = find_roles(names, TableColumns(**options.get("columns", {})))
    # Lists of records hold objects in a form that is not read, and a partition's numbers are no classes.
    if "partition" in key.lower() or any(
        is_list(one) and pa.types.is_struct(one.type.value_type) for one in table.columns
    ):
        return None
    # Only a folder's metadata reads flags such as is_train.
    if holds_shapes(table) or flagged_splits(table) is not None:
        return None
    best = None
    for name in sorted(names, key=lambda name: name != roles.get("path"))[:_MOST_PEEKS]:
        if pa.types.is_nested(table[name].type) or name in (roles.get("label"), roles.get("caption")):
            continue
        paths = texts(table[name]).drop_null()
        # A column of classes 0 and 1 names 0.jpg and 1.jpg too, but fewer images than the ids do.
        if (found := images.named_by(paths, key)) and (best is None or len(found[1]) > len(best[2])):
            best = name, *found
            if name == roles.get("path") and "columns" not in options:
                break
    if best is None:
        return None
    name, root, named = best
    if name != roles.get("path"):
        options = options | {"columns": {"path": name}}
    if first := images.named_by(pa.array([name]), key):  # what was taken for a header is a row
        header = ["path" if one == name else f"column_{at}" for at, one in enumerate(names, 1)]
        table = table.select(names).rename_columns(header)
        options = {"header": header}
        named = pc.unique(pa.concat_arrays([named, first[1]]))
    masks = next((one for one in names if one != name and _is_mask_name(plain_name(one))), None)
    found = images.named_by(texts(table[masks]).drop_null(), key) if masks else None
    if found and found[0] == root and not pc.is_in(found[1], named).true_count:
        table, named = table.drop_columns(masks), pa.concat_arrays([named, found[1]])
        options = options | {"masks": masks}
    options, describes = _with_classes(table, options)
    describes |= "masks" in options
    roles = find_roles(table.column_names, TableColumns(**options.get("columns", {})))
    split = None if "split" in roles else split_in_path(key) or split_in_path(root)
    return _Layout(key, {"root": root} | options, named, describes, split, set(names) - set(roles.values()))


def _with_classes(table: pa.Table, options: Options) -> tuple[Options, bool]:
    """The options with the column of classes or captions, if that is plain, and whether it says anything."""
    columns = dict(options.get("columns", {}))
    names = [name for name in table.column_names if name != PROBLEM]
    roles = find_roles(names, TableColumns(**columns))
    free = [name for name in names if name not in roles.values()]
    if box_columns(free, TableSource(uri="."), "")[0] or class_columns(table, roles, None, ""):
        columns |= guess_split(table, roles)
        return options | ({"columns": columns} if columns else {}), True
    columns |= (guessed := guess_roles(table, roles))
    roles |= guessed
    options = options | (
        {"columns": dict(sorted(columns.items(), key=lambda one: one[0] != "path"))} if columns else {}
    )
    if "label" in roles and (separator := _label_separator(table[roles["label"]])):
        options["label_separator"] = separator
    return options, bool(roles.keys() & {"label", "caption", "split"})


def _label_separator(column: pa.ChunkedArray) -> str | None:
    """Competitions write several classes in a cell, as `haze primary` or `16 0`."""
    if pa.types.is_nested(column.type):
        return None
    values = pc.unique(texts(column)).drop_null().to_pylist()
    for mark in "|; ":
        lists = [value.split(mark) for value in values]
        words = {word.strip() for own in lists for word in own}
        evident = 2 * len(words) <= len(values) or all(map(str.isdecimal, words))
        if len(set(map(len, lists))) > 1 and (
            evident
            or (
                mark != " "
                and words & set(values) & {word.strip() for own in lists if len(own) > 1 for word in own}
            )
        ):
            return mark
    return None


def _is_on_the_web(table: pa.Table, options: Options) -> bool:
    roles = find_roles(table.column_names, TableColumns(**options.get("columns", {})))
    column = roles.get("path") or roles.get("url")
    return bool(column) and any("://" in path for path in texts(table[column][:1]).drop_null().to_pylist())


def _read(entry: Entry) -> tuple[pa.Table, Options]:
    """The table, and the option that names its likeliest column of paths if none has a known name."""
    try:
        table = read_table(entry, TableColumns())
    except InputError:
        first = _first_rows(entry)
        if not first.column_names:
            raise
        options = _location_column(first) or {"columns": {"path": first.column_names[0]}}
        return read_table(entry, TableColumns(**options["columns"])), options
    known = find_roles(table.column_names, TableColumns()).keys() & {"path", "url"}
    return table, {} if known else _location_column(table.slice(0, _MOST_PEEKS))


def _location_column(table: pa.Table) -> Options:
    for name in table.column_names:
        if (values := texts(table[name]).drop_null().to_pylist()) and all(map(is_location, values)):
            return {"columns": {"url" if files.is_web(values[0]) else "path": name}}
    ids = [
        name for name in table.column_names if re.fullmatch(r"(image|img)?(id|name)(code)?", plain_name(name))
    ]
    return {"columns": {"path": ids[0]}} if ids else {}


def _first_rows(entry: Entry) -> pa.Table:
    """The first row that names an image, under the row above it; failing that, the first two rows."""
    lines = (line[:_LONGEST_LINE] for line in files.to_text(entry.read()).splitlines())
    if not (found := find_header(lines, _heads_a_row)):
        return pa.table({})
    pairs = zip(found.cells, found.below, strict=True)
    return pa.table({name.strip(): [cell] for name, cell in pairs if name.strip()})


def _heads_a_row(header: Header) -> int:
    fits = len(header.cells) == len(header.below) > 1 and not any(map(is_location, header.cells))
    return fits + (fits and any(map(is_location, header.below)))
