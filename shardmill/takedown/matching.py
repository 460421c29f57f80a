"""From the names that a user gives to every image that must go: those named, and their copies."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from shardmill.errors import InputError
from shardmill.ingest import originals_of
from shardmill.samples.codes import equals, places, some
from shardmill.samples.schema import sample_ids
from shardmill.store import files
from shardmill.store.tombstones import FORGOTTEN, Tombstones
from shardmill.store.urls import identity, url_keys
from shardmill.store.versions import Version
from shardmill.takedown.catalog import Catalog
from shardmill.takedown.copies import audited_copies
from shardmill.takedown.pictures import read_file

# A row of a Parquet file or of a CIFAR batch.
_ends_in_a_row_number = re.compile(r"[/ ]\d+$").search


@dataclass
class Images:
    """`keys` are of the originals' index. `unread` are `dataset`'s named samples that no run has read."""

    dataset: str
    sha256s: set[str] = field(default_factory=set)
    urls: set[str] = field(default_factory=set)
    keys: set[str] = field(default_factory=set)
    unread: set[str] = field(default_factory=set)

    def rows_in(self, catalog: Catalog, version: Version) -> pa.Table:
        rows = catalog.rows(version)
        unread = self.unread if version.name == self.dataset else set()
        named = _among(rows["url"], self.urls) | _among(rows["id"], unread)
        found = _among(rows["sha256"], self.sha256s) | (named & np.asarray(rows["sha256"].is_null()))
        return rows.filter(found & ~equals(rows["reason"], FORGOTTEN))

    def add(self, rows: pa.Table) -> None:
        self.sha256s.update(rows["sha256"].drop_null().to_pylist())
        self.urls.update(rows["url"].drop_null().to_pylist())

    def add_downloads(self, originals: pa.Table) -> None:
        self.sha256s.update(originals["sha256"].drop_null().to_pylist())
        self.keys.update(originals["key"].to_pylist())


def name_key(dataset: str, name: str) -> str:
    """How a tombstone remembers a name, so that the same command can finish after its rows have gone."""
    return str(url_keys(pa.array([f"{dataset}\0{name}".encode(errors="surrogateescape")]))[0])


def find_named(catalog: Catalog, dataset: str, names: Sequence[str], earlier: Tombstones) -> Images:
    """What the names stand for in any of a dataset's versions, or else in the store's packs."""
    images, unknown = Images(dataset), []
    own = [entry for entry in catalog.entries if entry.history.name == dataset]
    versions = [
        entry.version for entry in sorted(own, key=lambda entry: not entry.is_latest) if entry.version
    ]
    spellings = {name: _spellings(name) for name in names}
    matched = _rows_by_name(catalog, versions, spellings)
    relative = {name: _ids_of_key(versions, name) for name in names if name not in matched}
    for name, rows in _rows_by_name(catalog, versions, relative).items():
        if len({row["id"] for row in rows}) > 1:
            sources = some(sorted({row["source"] for row in rows}))
            raise InputError(f"{name} is in several sources ({sources}); give its whole path, or its id.")
        matched[name] = rows
    for name in names:
        rows = matched.get(name, [])
        # In an older version, that row's number may have been another image's.
        if rows and not rows[0]["url"] and _ends_in_a_row_number(rows[0]["source"]):
            rows = rows[:1]
        images.sha256s.update(row["sha256"] for row in rows if row["sha256"])
        images.urls.update(row["url"] for row in rows if row["url"])
        images.unread.update(row["id"] for row in rows if not row["sha256"])
        hashes = _hashes_beyond_tables(catalog, name, rows, earlier)
        images.sha256s |= hashes
        if rows or hashes or name_key(dataset, name) in earlier.url_keys:
            continue
        if not (files.is_web(name) and len(originals_of(catalog.store, [name]))):
            unknown.append(files.redact(name).encode(errors="backslashreplace").decode())
    if unknown:
        raise InputError(
            f"{images.dataset} has no image {some(unknown)}, so nothing was deleted; give an id, source or "
            "sha256 from its samples.parquet."
        )
    images.add_downloads(originals_of(catalog.store, {*images.urls, *filter(files.is_web, names)}))
    return images


def add_copies(catalog: Catalog, images: Images) -> None:
    """Follow the audit's copies, and each download to its other sizes, through every dataset's versions."""
    count = -1
    while count < (count := len(images.sha256s) + len(images.urls)):
        for version in catalog.versions:
            if len(found := images.rows_in(catalog, version)):
                images.add(found)
                images.add(audited_copies(catalog, version, found))
        if images.sha256s or images.urls:
            images.add_downloads(_other_sizes(catalog, images))
    # A URL that has also given another picture, such as a host's placeholder, isn't closed for good.
    for rows, column, closed in (
        *((catalog.rows(version), "url", images.urls) for version in catalog.versions if images.urls),
        (catalog.originals, "key", images.keys),
    ):
        rows = rows.filter(_among(rows[column], closed) & np.asarray(rows["sha256"].is_valid()))
        closed.difference_update(rows[column].filter(~_among(rows["sha256"], images.sha256s)).to_pylist())


def _other_sizes(catalog: Catalog, images: Images) -> pa.Table:
    """The originals that were made from the same received file as one of the images."""
    own = originals_of(catalog.store, sha256s=images.sha256s)
    listed = {
        sha256
        for rows in map(catalog.rows, catalog.versions if images.urls else ())
        for sha256 in rows["sha256"].filter(_among(rows["url"], images.urls)).drop_null().to_pylist()
    }
    rows, keys = catalog.originals, originals_of(catalog.store, images.urls, listed | images.sha256s)["key"]
    same_url = (places(rows["key"], keys) >= 0) | (places(rows["url"], own["url"].drop_null()) >= 0)
    return rows.filter(same_url & (places(rows["received"], own["received"].drop_null()) >= 0))


def _among(column: pa.ChunkedArray, values: set[str]) -> np.ndarray:
    return places(column, list(values)) >= 0


def _spellings(name: str) -> set[str]:
    """The values of `id`, `sha256`, `source` and `url` that a name may be."""
    if files.is_web(name):
        shown = files.redact(name)
        return {text for text in (shown, identity(shown), identity(shown, guess=False)) if "=***" not in text}
    if re.fullmatch("[0-9a-fA-F]+", name):
        return {name.lower()}
    path = files.absolute(name)
    paths = {name, path, os.path.realpath(path) if files.is_local(path) else path}
    return {text.encode(errors="surrogateescape").decode(errors="replace") for text in paths}


def _ids_of_key(versions: Sequence[Version], name: str) -> set[str]:
    """The ids that a path relative to a source would have."""
    key = name.encode(errors="replace").decode()
    sources = {source for version in versions for source in version.manifest["sources"]}
    return {sample_ids(source, [key])[0].as_py() for source in sources}


def _rows_by_name(
    catalog: Catalog, versions: Sequence[Version], spellings: dict[str, set[str]]
) -> dict[str, list[dict]]:
    names_of, found = defaultdict(list), defaultdict(list)
    for name, texts in spellings.items():
        for text in texts:
            names_of[text].append(name)
    for rows in map(catalog.rows, versions) if names_of else ():
        for column in ("id", "sha256", "source", "url"):
            for row in rows.filter(_among(rows[column], set(names_of))).to_pylist():
                for name in names_of[row[column]]:
                    found[name].append(row)
    return dict(found)


def _hashes_beyond_tables(catalog: Catalog, name: str, rows: list[dict], earlier: Tombstones) -> set[str]:
    """The hash that a name is, or that its file has. Unless the file was listed, the store must know it."""
    if rows:
        unread = {row["source"] for row in rows if not row["sha256"] and row["reason"] != FORGOTTEN}
        readable = (source for source in unread if files.is_local(source) or source == name)
        return {hashlib.sha256(data).hexdigest() for data in map(read_file, readable) if data}
    data = read_file(files.absolute(name))
    sha256 = hashlib.sha256(data).hexdigest() if data else name.lower().encode(errors="replace").decode()
    known = sha256 in earlier.sha256s or any(
        equals(column, sha256).any() for column in _hash_columns(catalog)
    )
    return {sha256} if known else set()


def _hash_columns(catalog: Catalog) -> Iterator[pa.ChunkedArray]:
    yield from (catalog.originals["sha256"], catalog.thumbnails["sha256"])
    yield from (catalog.rows(version)["sha256"] for version in catalog.versions)
