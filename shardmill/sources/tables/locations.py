"""From the paths, keys and URLs in a table's cells to files."""

import os
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.samples.schema import with_columns
from shardmill.sources.files.disk import FolderTree, local_entry
from shardmill.sources.files.entries import ESCAPES, Entry, each, to_table
from shardmill.sources.files.images import find_images
from shardmill.sources.files.opener import Opener
from shardmill.sources.files.trees import PrefixTree, Tree, web_entries
from shardmill.sources.tables.values import redacted, rewrite
from shardmill.store import files

# Other schemes would let a row choose any of fsspec's protocols, and so reach any host.
_BUCKET = r"^(?:s3a?|gs|gcs|az|abfss?)://[^/]+"
is_in_bucket = re.compile(_BUCKET).match


def locate(paths: pa.Array, root: Tree, opener: Opener, *, roaming: bool) -> pa.Table:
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
