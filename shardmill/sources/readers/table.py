"""A table of paths, S3 keys or URLs, with what else is known about each image."""

import itertools
import os

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.sources import TableSource
from shardmill.samples.codes import some
from shardmill.samples.masks import MASK_FILE
from shardmill.samples.schema import USER_PREFIX, with_columns
from shardmill.sources.classes import as_numbered
from shardmill.sources.files.disk import FolderTree
from shardmill.sources.files.entries import ENTRIES, Entry
from shardmill.sources.files.opener import Opener, below, parent_of
from shardmill.sources.files.trees import ArchiveTree, PrefixTree, Tree
from shardmill.sources.masks import is_suffix, pair_masks, take_masks, with_masks
from shardmill.sources.result import Found
from shardmill.sources.splits import split_in_path
from shardmill.sources.tables.boxes import BOX, UNNAMED_BOX, box_columns, box_label, read_boxes
from shardmill.sources.tables.class_columns import class_columns, marked_labels
from shardmill.sources.tables.columns import (
    PROBLEM,
    checked_roles,
    described,
    no_location_column,
    plain_name,
    texts,
)
from shardmill.sources.tables.in_memory import shown, working_folder
from shardmill.sources.tables.locations import locate
from shardmill.sources.tables.parsing import TABLE_SUFFIX, read_table
from shardmill.sources.tables.repeats import by_image
from shardmill.sources.tables.values import renamed, stack

# Columns that exist only while tables are read: each row's mask, and in row 1 the class columns.
_MASK, _CLASSES = "\0mask", "\0classes"


def list_table(source: TableSource, opener: Opener) -> Found:
    opened = opener.open(source.uri, source.sha256, revalidate=True)
    if isinstance(opened, Entry):
        root = opener.root(source.root or working_folder(source.uri) or parent_of(source.uri))
        opened = opened._replace(source=shown(opened.source))
        parts = [_list_files([opened], root, source, opener)]
    else:
        tree = opened.unwrapped() if isinstance(opened, ArchiveTree) else opened
        entries = tree.matching(TABLE_SUFFIX) or tree.matching(r"^[^/]*\.txt$")
        entries = [entry for entry in entries if not is_submission(entry.key)] or entries
        if not entries:
            raise InputError(
                f"{tree.source} holds no CSV, TSV, JSONL or Parquet file; name the table itself."
            )
        splits = {} if source.split else _file_splits([entry.key for entry in entries])
        root = opener.root(source.root) if source.root else tree
        if source.root:
            parts = [_list_files(entries, root, source, opener, splits)]
        else:
            folders = itertools.groupby(entries, lambda entry: entry.key.rpartition("/")[0])
            parts = [_list_folder(folder, list(own), tree, source, opener, splits) for folder, own in folders]
    found = _found(stack(parts), opened.source, source)
    return found if source.masks is None else _with_masks(found, source, root, opener)


def list_rows(table: pa.Table, name: str, source: TableSource, root: Tree, opener: Opener) -> Found:
    """A table from the user's own code, which may name any file."""
    return _found(_located(_described_rows(table, name, source), root, opener, roaming=True), name, source)


def is_submission(key: str) -> bool:
    return "submission" in key.rpartition("/")[2].lower()


def is_made_up(key: str) -> bool:
    """A competition's sample submission has labels too, which mean nothing."""
    return is_submission(key) and "sample" in key.rpartition("/")[2].lower()


def _file_splits(keys: list[str]) -> dict[str, str]:
    """The split that each table's name or folder tells, as train.csv's does."""
    return {key: split for key in keys if (split := split_in_path(key))} if len(keys) > 1 else {}


def _with_masks(found: Found, source: TableSource, root: Tree, opener: Opener) -> Found:
    """Masks that a folder or a suffix names. Those of a column came with their rows."""
    if MASK_FILE in found.samples.column_names:
        return found
    option = source.masks or ""
    if not is_suffix(option):
        start = (
            root.root if isinstance(root, FolderTree | PrefixTree) else source.root or parent_of(source.uri)
        )
        option = option if "://" in option or os.path.isabs(option) else below(start, option)
    images = root.files if is_suffix(option) else found.samples
    try:
        masks = take_masks(option, images, opener)[1]
    except InputError as error:
        raise InputError(f"{error} The table has no column {source.masks!r} either.") from error
    found.samples, _, notes = pair_masks(found.samples, masks)
    found.notes += notes
    return found


def _found(samples: pa.Table, where: str, source: TableSource) -> Found:
    if not len(samples):
        return Found(samples)
    marked = []
    if _CLASSES in samples.column_names:
        marked = [
            name for text in pc.unique(samples[_CLASSES]).drop_null().to_pylist() for name in text.split("\0")
        ]
        samples = samples.drop_columns(_CLASSES)
    # pandas writes whole numbers as 3.0 once their column has a blank.
    if (
        "label" in samples.column_names
        and "labels" not in samples.column_names
        and pc.all(pc.match_substring_regex(pc.unique(samples["label"]), r"^-?[0-9]+\.0$")).as_py()
    ):
        samples = with_columns(samples, {"label": renamed(samples["label"], lambda label: label[:-2])})
    found = by_image(samples, where, several_labels=bool(source.label_separator))
    samples = found.samples
    if "label" not in samples.column_names:
        found.notes += _unlabelled_notes(samples, where)
        return found
    labels = pc.unique(samples["label"]).drop_null().to_pylist()
    if "labels" in samples.column_names:
        labels = list({*labels, *pc.unique(pc.list_flatten(samples["labels"])).to_pylist()})
    found.classes = list(dict.fromkeys(marked)) or as_numbered([label for label in labels if label != "-1"])
    if "-1" in labels and "0" in found.classes:
        found.notes.append(f"The label -1 in {where} is a class; if it means unlabelled, leave it blank.")
    return found


def _unlabelled_notes(samples: pa.Table, where: str) -> list[str]:
    others = [name.removeprefix(USER_PREFIX) for name in samples.column_names if name.startswith(USER_PREFIX)]
    if not others or "captions" in samples.column_names:
        return []
    return [
        f"{where} has no column named label, so its images are unlabelled; if another ({some(others)}) "
        "holds the classes, give its source columns: {label: NAME}, or {classes: [NAMES]} for columns of 0 "
        "and 1."
    ]


def _list_folder(
    folder: str, entries: list[Entry], tree: Tree, source: TableSource, opener: Opener, splits: dict[str, str]
) -> pa.Table:
    samples = _list_files(entries, tree.under(folder) if folder else tree, source, opener, splits)
    if not folder:
        return samples
    keys = pc.binary_join_element_wise(folder, samples["key"], "/")
    return with_columns(
        samples, {"key": pc.if_else(pc.match_substring(samples["key"], "://"), samples["key"], keys)}
    )


def _list_files(
    entries: list[Entry],
    root: Tree,
    source: TableSource,
    opener: Opener,
    splits: dict[str, str] | None = None,
) -> pa.Table:
    """The tables' paths are looked up together, so that a bucket or an archive is gone through once."""
    parts = []
    for entry in entries:
        own = _described_rows(read_table(entry, source.columns, source.header), entry.source, source)
        if is_made_up(entry.key) and not source.columns.label:
            own = own.select([name for name in ("key", "reason", "source") if len(own)])
        if splits and len(own) and entry.key in splits and "split" not in own.column_names:
            own = with_columns(own, {"split": pa.repeat(splits[entry.key], len(own))})
        parts.append(own)
    rows = stack(parts)
    # Only a table on this machine, with no root to keep to, may name any of this machine's files.
    roaming = isinstance(root, FolderTree) and not source.root
    return _located(rows, root, opener, roaming=roaming)


def _located(rows: pa.Table, root: Tree, opener: Opener, *, roaming: bool) -> pa.Table:
    if not len(rows):
        return ENTRIES.empty_table()
    found = locate(rows["key"].fill_null("").combine_chunks(), root, opener, roaming=roaming)
    columns = {name: rows[name] for name in rows.column_names if name not in ENTRIES.names}
    if rows["reason"].null_count < len(rows):
        bad = rows["reason"].is_valid()
        # A row of totals, or one whose cells have shifted, must not leave a class or a split behind.
        emptied = {name: rows[name] for name in ("label", "labels", "split", BOX) if name in columns}
        emptied |= {name: found[name] for name in ("uri", "offset", "length", "stamp")}
        columns |= {name: pc.if_else(bad, None, column) for name, column in emptied.items()}
        columns |= {name: pc.coalesce(rows[name], found[name]) for name in ("source", "reason")}
    samples = with_columns(found, columns)
    if _MASK not in columns:
        return samples
    paths = rows[_MASK].combine_chunks()
    places = pa.array(np.cumsum(np.asarray(paths.is_valid())) - 1, mask=np.asarray(paths.is_null()))
    named = paths.drop_null()
    masks = locate(named, root, opener, roaming=roaming) if len(named) else ENTRIES.empty_table()
    return with_masks(samples.drop_columns(_MASK), masks.take(places))


def _described_rows(table: pa.Table, name: str, source: TableSource) -> pa.Table:
    """Each row's path as `key`, what is wrong with it as `reason`, and its description."""
    roles = checked_roles(table, name, source.columns)
    if not len(table):
        return pa.table({})
    if not (places := [texts(table[roles[role]]) for role in ("path", "url") if role in roles]):
        raise no_location_column(name, [n for n in table.column_names if n != PROBLEM], source.columns)
    if len(places) == 2:
        del roles["url"]  # beside a path, the URL says where the image came from
    paths = pc.coalesce(*places)
    reasons = pc.if_else(paths.is_null(), "the row names no image", None)
    if PROBLEM in table.column_names:
        reasons = pc.coalesce(texts(table[PROBLEM]), reasons)
    numbers = pa.array(np.arange(len(table)) + 1, mask=np.asarray(paths.is_valid())).cast(pa.string())
    own = {
        "key": paths,
        "reason": reasons,
        "source": pc.binary_join_element_wise(name, numbers, ", row "),
    }
    columns = _annotations(table, roles, name, source, paths)
    return pa.table(own | columns | {"reason": pc.coalesce(reasons, columns.get("reason", reasons))})


def _annotations(
    table: pa.Table, roles: dict[str, str], name: str, source: TableSource, paths: pa.Array
) -> dict[str, pa.Array]:
    """What each row says of its image: the roles' columns, and any mask, box or marks for classes."""
    columns = {}
    by_plain = {plain_name(one): one for one in table.column_names}
    # The suffix _mask is not the column mask.
    wanted = source.masks if source.masks and not is_suffix(source.masks) else "\0"
    if masks := source.masks if source.masks in table.column_names else by_plain.get(plain_name(wanted)):
        columns[_MASK], table = texts(table[masks]), table.drop_columns(masks)
    free = [one for one in table.column_names if one != PROBLEM and one not in roles.values()]
    box, form = box_columns(free, source, name)
    repeats = bool(box) and pc.count_distinct(paths).as_py() < len(paths) - paths.null_count
    needed = repeats or bool(source.columns.box) or UNNAMED_BOX[0] in box
    if box and (boxes := read_boxes(table, box, form, name, needed=needed)):
        columns |= boxes
        table = table.drop_columns(box) if repeats else table
        if "label" not in roles and (label := box_label(free)):
            roles = roles | {"label": label}
    columns |= described(table, roles, source.label_separator)
    if BOX not in columns and (classes := class_columns(table, roles, source.columns.classes, name)):
        columns.pop("labels", None)
        first = pa.concat_arrays([pa.array(["\0".join(classes)]), pa.nulls(len(table) - 1, pa.string())])
        columns |= marked_labels(table, classes) | {_CLASSES: first}
    return columns
