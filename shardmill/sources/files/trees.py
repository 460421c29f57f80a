"""One view of the files under a root, be it a folder, a prefix on S3 or an archive."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import quote

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.samples.schema import conform, with_columns
from shardmill.sources.files.entries import (
    ENTRIES,
    ESCAPES,
    MISSING,
    Entry,
    from_table,
    inside,
    shared_folder,
    stamp_of,
    to_table,
)
from shardmill.sources.limits import Allowance
from shardmill.sources.splits import FOLDER_SPLITS
from shardmill.sources.tables.values import redacted, rewrite
from shardmill.sources.url_keys import image_keys
from shardmill.store import files
from shardmill.store.walking import ObjectInfo, objects_under

# What operating systems and tools leave behind, and a store under its default name.
_LITTER = (
    r"\.[^/.][^/]*|__MACOSX|__pycache__|@eaDir|#recycle|\$RECYCLE\.BIN|System Volume Information|lost\+found"
    r"|[Tt]humbs\.db|[Dd]esktop\.ini|Icon\r|shardmill-store"
)
is_litter = re.compile(_LITTER).fullmatch
_UNTIDY = r"\\|\x00|//|(^|/)\.\.?(/|$)|^/|^[A-Za-z]:/"


class Tree(ABC):
    """Files by their keys, which are paths relative to the root. Tables follow `entries.ENTRIES`."""

    source: str

    @property
    @abstractmethod
    def files(self) -> pa.Table:
        """Every file at any depth, without litter, in no fixed order."""

    @abstractmethod
    def under(self, folder: str) -> "Tree":
        """The tree of a sub-folder."""

    @abstractmethod
    def _look_up(self, keys: pa.Array) -> pa.Table:
        """A row for each plain key. A null key is one that escapes."""

    def find(self, paths: pa.Array | pa.ChunkedArray | list[str]) -> pa.Table:
        """A row for each path, in order. One that is missing, or leaves the root, has a `reason`."""
        paths = pa.array(paths, pa.string()) if isinstance(paths, list) else paths
        keys = rewrite(paths, _UNTIDY, inside)
        found = self._look_up(keys)
        named = pc.coalesce(keys, paths)
        lacking = pc.if_else(keys.is_null(), ESCAPES, pc.if_else(found["uri"].is_null(), MISSING, None))
        shown = pc.coalesce(found["source"], pc.binary_join_element_wise(self.source, named, "/"))
        return with_columns(
            found, {"key": named, "source": shown, "reason": pc.coalesce(found["reason"], lacking)}
        )

    @property
    def keys(self) -> pa.Array:
        """The keys of `files`, which can be cheaper to get."""
        return self.files["key"].combine_chunks()

    @property
    def bare_folders(self) -> list[str]:
        """The folders that hold nothing but litter, where the tree knows of any."""
        return []

    def glance(self) -> list[str]:
        """Enough keys to tell what kind of data this is."""
        return list(self.files["key"].to_pylist())

    def entry(self, path: str) -> Entry:
        return from_table(self.find([path]))[0]

    def matching(self, pattern: str) -> list[Entry]:
        """The files whose keys match a regular expression in any letter case, sorted."""
        found = pc.match_substring_regex(self.files["key"], pattern, ignore_case=True)
        return from_table(self.files.filter(found).sort_by("key"))


@dataclass
class PrefixTree(Tree):
    """A prefix of an object store. Changes are seen from listings, never from a request a file."""

    root: str
    store: str

    def __post_init__(self) -> None:
        self.source = files.redact(self.root)
        self._listings: dict[str, pa.Table] = {}

    @cached_property
    def files(self) -> pa.Table:
        return without_litter(self._listing(""))

    def under(self, folder: str) -> Tree:
        return PrefixTree(files.join(self.root, folder), self.store)

    def _look_up(self, keys: pa.Array) -> pa.Table:
        nothing = keys.null_count == len(keys)
        return take_keys(to_table([]) if nothing else self._listing(shared_folder(keys)), keys)

    def _listing(self, folder: str) -> pa.Table:
        """At least the objects in a folder, which is empty or ends in a slash."""
        if not (known := [listed for listed in self._listings if folder.startswith(listed)]):
            self._listings[folder] = self._list(folder)
        return self._listings[known[0] if known else folder]

    def _list(self, folder: str) -> pa.Table:
        found = objects_under(f"{self.root}/{folder}".removesuffix("/"))
        try:
            table = to_table(
                remote_entry(f"{self.root}/{folder}{key}", folder + key, info) for key, info in found
            )
        except FileNotFoundError:
            table = to_table([])
        except PermissionError as error:
            raise InputError(
                f"{self.source} can't be listed ({error}); check your credentials, which need s3:ListBucket."
            ) from error
        return table.filter(pc.invert(pc.starts_with(table["uri"], f"{self.store}/")))


def remote_entry(uri: str, key: str, info: ObjectInfo) -> Entry:
    source = files.redact(uri) if "@" in uri or "?" in uri else uri
    return Entry(key, source, uri, None, info.size, stamp_of(f"{source}\0{info.size}\0{info.etag}"))


@dataclass
class ArchiveTree(Tree):
    source: str
    members: pa.Table
    depth: int
    allowance: Allowance

    @cached_property
    def files(self) -> pa.Table:
        return without_litter(self.members)

    def under(self, folder: str) -> "ArchiveTree":
        members = self.members.filter(pc.starts_with(self.members["key"], f"{folder}/"))
        keys = pc.utf8_slice_codeunits(members["key"], len(folder) + 1)
        members = with_columns(members, {"key": keys})
        return ArchiveTree(f"{self.source}/{folder}", members, self.depth, self.allowance)

    def _look_up(self, keys: pa.Array) -> pa.Table:
        return take_keys(self.members, keys)

    def wrapper(self) -> str | None:
        """The one folder that holds everything, as when a folder was packed by its name."""
        readable = self.files["key"].filter(self.files["reason"].is_null())
        tops = pc.unique(pc.replace_substring_regex(readable, "(?s)/.*", "/")).to_pylist()
        folders = [top for top in tops if top.endswith("/")]
        notes_only = all(re.search(r"(?i)^(readme|licen[cs]e)|\.(txt|md)$|/$", top) for top in tops)
        return folders[0][:-1] if len(folders) == 1 and notes_only else None

    def unwrapped(self) -> "ArchiveTree":
        """The same tree as the packed folder had. A folder named for a split says something, and stays."""
        wrapper = self.wrapper()
        return self.under(wrapper) if wrapper and wrapper.lower() not in FOLDER_SPLITS else self


@dataclass
class WebTree(Tree):
    """The start of URLs. It can't be listed, and ingest finds out which of its images exist."""

    root: str

    def __post_init__(self) -> None:
        self._start, mark, query = self.root.partition("?")
        self._start, self._query = self._start.rstrip("/"), mark + query
        self.source = files.redact(self._start)

    @property
    def files(self) -> pa.Table:
        raise InputError(f"{self.source} is a web address, which can't be listed; name a zip or a tar there.")

    def under(self, folder: str) -> Tree:
        return WebTree(f"{self._start}/{quote(folder)}{self._query}")

    def _look_up(self, keys: pa.Array) -> pa.Table:
        paths = rewrite(keys, r"[^\w/.~-]", lambda key: quote(key, safe="/%,=+:@"))
        return web_entries(pc.binary_join_element_wise(f"{self._start}/", paths, self._query, ""))


def web_entries(urls: pa.Array) -> pa.Table:
    return conform(pa.table({"key": image_keys(urls), "source": redacted(urls), "uri": urls}), ENTRIES)


def take_keys(table: pa.Table, keys: pa.Array) -> pa.Table:
    return table.take(pc.index_in(keys, table["key"].combine_chunks(), skip_nulls=True))


def without_litter(table: pa.Table) -> pa.Table:
    return table.filter(pc.invert(pc.match_substring_regex(table["key"], f"(^|/)({_LITTER})(/|$)")))
