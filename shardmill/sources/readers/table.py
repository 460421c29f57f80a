"""A table of paths, S3 keys or URLs, with what else is known about each image."""

import itertools
import os
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.sources import TableSource
from shardmill.samples.codes import some
from shardmill.samples.schema import USER_PREFIX, with_columns
from shardmill.sources.classes import as_numbered
from shardmill.sources.files.disk import FolderTree, local_entry
from shardmill.sources.files.entries import ENTRIES, ESCAPES, Entry, each, to_table
from shardmill.sources.files.images import find_images
from shardmill.sources.files.opener import Opener, parent_of
from shardmill.sources.files.trees import ArchiveTree, PrefixTree, Tree, web_entries
from shardmill.sources.result import Found, counted
from shardmill.sources.tables.columns import (
    PROBLEM,
    checked_roles,
    described,
    lists_of,
    no_location_column,
    texts,
)
from shardmill.sources.tables.in_memory import shown, working_folder
from shardmill.sources.tables.parsing import TABLE_SUFFIX, read_table
from shardmill.sources.tables.values import redacted, renamed, rewrite, stack
from shardmill.store import files

# Other schemes would let a row choose any of fsspec's protocols, and so reach any host.
_BUCKET = r"^(?:s3a?|gs|gcs|az|abfss?)://[^/]+"
is_in_bucket = re.compile(_BUCKET).match


def list_table(source: TableSource, opener: Opener) -> Found:
    opened = opener.open(source.uri, source.sha256, revalidate=True)
    if isinstance(opened, Entry):
        root = opener.root(source.root or working_folder(source.uri) or parent_of(source.uri))
        opened = opened._replace(source=shown(opened.source))
        parts = [_list_files([opened], root, source, opener)]
    else:
        tree = opened.unwrapped() if isinstance(opened, ArchiveTree) else opened
        entries = tree.matching(TABLE_SUFFIX) or tree.matching(r"^[^/]*\.txt$")
        if not entries:
            raise InputError(
                f"{tree.source} holds no CSV, TSV, JSONL or Parquet file; name the table itself."
            )
        if source.root:
            parts = [_list_files(entries, opener.root(source.root), source, opener)]
        else:
            folders = itertools.groupby(entries, lambda entry: entry.key.rpartition("/")[0])
            parts = [_list_folder(folder, list(own), tree, source, opener) for folder, own in folders]
    return _found(stack(parts), opened.source)


def list_rows(table: pa.Table, name: str, source: TableSource, root: Tree, opener: Opener) -> Found:
    """A table from the user's own code, which may name any file."""
    return _found(_located(_described_rows(table, name, source), root, opener, roaming=True), name)


def _found(samples: pa.Table, where: str) -> Found:
    notes = []
    images = pc.coalesce(samples["stamp"], samples["uri"], samples["source"])
    located = images.filter(samples["uri"].is_valid())
    if repeats := len(located) - pc.count_distinct(located).as_py():
        notes.append(f"{where} has {counted(repeats, 'row')} whose image an earlier row names too.")
        samples = _share_captions(samples, images)
    if "label" not in samples.column_names:
        return Found(samples, notes=notes + _unlabelled_notes(samples, where))
    # pandas writes whole numbers as 3.0 once their column has a blank.
    if pc.all(pc.match_substring_regex(pc.unique(samples["label"]), r"^-?[0-9]+\.0$")).as_py():
        samples = with_columns(samples, {"label": renamed(samples["label"], lambda label: label[:-2])})
    labels = pc.unique(samples["label"]).drop_null().to_pylist()
    classes = as_numbered([label for label in labels if label != "-1"])
    if "-1" in labels and "0" in classes:
        notes.append(f"The label -1 in {where} is a class; if it means unlabelled, leave it blank.")
    return Found(samples, classes=classes, notes=notes)


def _unlabelled_notes(samples: pa.Table, where: str) -> list[str]:
    others = [name.removeprefix(USER_PREFIX) for name in samples.column_names if name.startswith(USER_PREFIX)]
    if not others or "captions" in samples.column_names:
        return []
    return [
        f"{where} has no column named label, so its images are unlabelled; if another ({some(others)}) "
        "holds the classes, give its source columns: {label: NAME}."
    ]


def _list_folder(
    folder: str, entries: list[Entry], tree: Tree, source: TableSource, opener: Opener
) -> pa.Table:
    samples = _list_files(entries, tree.under(folder) if folder else tree, source, opener)
    if not folder:
        return samples
    keys = pc.binary_join_element_wise(folder, samples["key"], "/")
    return with_columns(
        samples, {"key": pc.if_else(pc.match_substring(samples["key"], "://"), samples["key"], keys)}
    )


def _list_files(entries: list[Entry], root: Tree, source: TableSource, opener: Opener) -> pa.Table:
    """The tables' paths are looked up together, so that a bucket or an archive is gone through once."""
    rows = stack(
        [_described_rows(read_table(entry, source.columns), entry.source, source) for entry in entries]
    )
    # Only a table on this machine, with no root to keep to, may name any of this machine's files.
    roaming = isinstance(root, FolderTree) and not source.root
    return _located(rows, root, opener, roaming=roaming)


def _located(rows: pa.Table, root: Tree, opener: Opener, *, roaming: bool) -> pa.Table:
    if not len(rows):
        return ENTRIES.empty_table()
    found = _locate(rows["key"].fill_null("").combine_chunks(), root, opener, roaming=roaming)
    columns = {name: rows[name] for name in rows.column_names if name not in ENTRIES.names}
    if rows["reason"].null_count < len(rows):
        bad = rows["reason"].is_valid()
        # A row of totals, or one whose cells have shifted, must not leave a class or a split behind.
        emptied = {name: rows[name] for name in ("label", "labels", "split") if name in columns}
        emptied |= {name: found[name] for name in ("uri", "offset", "length", "stamp")}
        columns |= {name: pc.if_else(bad, None, column) for name, column in emptied.items()}
        columns |= {name: pc.coalesce(rows[name], found[name]) for name in ("source", "reason")}
    return with_columns(found, columns)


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
    return pa.table(own | described(table, roles, source.label_separator))


def _locate(paths: pa.Array, root: Tree, opener: Opener, *, roaming: bool) -> pa.Table:
    """An entry for each path, key or URL, in order."""
    paths = rewrite(paths, "^file://", lambda uri: files.local_path(uri).encode(errors="replace").decode())
    if isinstance(root, FolderTree | PrefixTree):
        start = f"{root.source}/"
        paths = pc.if_else(pc.starts_with(paths, start), pc.utf8_slice_codeunits(paths, len(start)), paths)
    readers: list[tuple[str, Callable[[pa.Array], pa.Table]]] = [
        ("(?i)^https?://", web_entries),
        (f"{_BUCKET}/.", lambda uris: _in_buckets(uris, opener)),
        (
            r"^[A-Za-z][\w+.-]+://",
            lambda uris: _failed(uris, "only http, https and object stores can be read"),
        ),
        (r"^/|^\.\.[/\\]|^~/", lambda others: _outside(others, root, roaming=roaming)),
        ("", lambda keys: find_images(root, redacted(keys))),
    ]
    parts, rows, left = [], [], np.arange(len(paths))
    for pattern, read in readers:
        if (chosen := np.asarray(pc.match_substring_regex(paths, pattern))).any():
            parts.append(read(paths.filter(chosen)))
            rows.append(left[chosen])
            paths, left = paths.filter(~chosen), left[~chosen]
    return _in_order(parts, rows)


def _in_order(parts: list[pa.Table], rows: list[np.ndarray]) -> pa.Table:
    return parts[0] if len(parts) == 1 else pa.concat_tables(parts).take(np.argsort(np.concatenate(rows)))


def _failed(paths: pa.Array, reason: str) -> pa.Table:
    return to_table(Entry(path, path, reason=reason) for path in map(files.redact, each(paths)))


def _outside(paths: pa.Array, root: Tree, *, roaming: bool) -> pa.Table:
    if not roaming:
        return _failed(paths, ESCAPES)
    start = root.root if isinstance(root, FolderTree) else "/"
    plain = (path.replace("\\", "/").replace("\0", "") for path in each(paths))
    return to_table(
        local_entry(os.path.normpath(os.path.join(start, os.path.expanduser(path))), path) for path in plain
    )


def _in_buckets(uris: pa.Array, opener: Opener) -> pa.Table:
    """One listing for each top folder of a bucket, so that a huge bucket is not listed whole."""
    starts = pc.struct_field(pc.extract_regex(uris, f"(?P<start>{_BUCKET}(?:/[^/]+)?)/"), "start")
    groups = pa.table({"start": starts, "row": np.arange(len(uris))}).group_by("start", use_threads=False)
    parts, rows = [], []
    for start, members in zip(
        *groups.aggregate([("row", "list")]).select(["start", "row_list"]), strict=True
    ):
        rows.append(np.asarray(members.values))
        chosen = uris.take(rows[-1])
        tree = PrefixTree(start.as_py(), opener.store.url)
        try:
            found = tree.find(pc.utf8_slice_codeunits(chosen, len(tree.root) + 1))
            parts.append(with_columns(found, {"key": found["source"]}))
        except InputError as error:
            parts.append(_failed(chosen, str(error)))
    return _in_order(parts, rows)


def _share_captions(samples: pa.Table, images: pa.ChunkedArray) -> pa.Table:
    """With one row a caption, an image's first row gets them all: it is the one that the audit keeps."""
    if "captions" not in samples.column_names:
        return samples
    captions, keys = samples["captions"].combine_chunks(), images.combine_chunks()
    own = np.repeat(np.arange(len(keys)), np.asarray(pc.list_value_length(captions).fill_null(0)))
    first = np.asarray(pc.index_in(keys, keys))[own]
    pairs = pa.table(
        {"row": np.concatenate([first, own]), "text": pa.concat_arrays([captions.flatten()] * 2)}
    )
    pairs = pairs.append_column("order", pa.array(np.arange(len(pairs))))
    pairs = pairs.group_by(["row", "text"]).aggregate([("order", "min")])
    pairs = pairs.sort_by([("row", "ascending"), ("order_min", "ascending")])
    shared = lists_of(pairs["text"].combine_chunks(), np.asarray(pairs["row"]), len(keys))
    return with_columns(samples, {"captions": shared})
