"""One view of the files under a root, be it a folder, a prefix on S3 or an archive."""

import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import quote

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.samples.schema import conform, with_columns
from shardmill.sources.entries import (
    ENTRIES,
    ESCAPES,
    MISSING,
    Entry,
    each,
    from_table,
    inside,
    printable,
    stamp_of,
    to_table,
)
from shardmill.sources.limits import Allowance
from shardmill.sources.splits import FOLDER_SPLITS
from shardmill.sources.values import redacted, rewrite
from shardmill.store import files

# What operating systems and tools leave behind, and a store under its default name.
_LITTER = (
    r"\.[^/.][^/]*|__MACOSX|__pycache__|@eaDir|#recycle|\$RECYCLE\.BIN|System Volume Information|lost\+found"
    r"|[Tt]humbs\.db|[Dd]esktop\.ini|Icon\r|shardmill-store"
)
_is_litter = re.compile(_LITTER).fullmatch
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

    def entry(self, path: str) -> Entry:
        return from_table(self.find([path]))[0]

    def matching(self, pattern: str) -> list[Entry]:
        """The files whose keys match a regular expression in any letter case, sorted."""
        found = pc.match_substring_regex(self.files["key"], pattern, ignore_case=True)
        return from_table(self.files.filter(found).sort_by("key"))


@dataclass
class FolderTree(Tree):
    root: str
    store: str

    def __post_init__(self) -> None:
        self.source = printable(self.root).rstrip("/")

    @cached_property
    def files(self) -> pa.Table:
        return to_table(self.walk())

    def under(self, folder: str) -> Tree:
        return FolderTree(os.path.join(self.root, folder), self.store)

    def _look_up(self, keys: pa.Array) -> pa.Table:
        root = self.root.rstrip("/")
        return to_table(local_entry(f"{root}/{key}", key) if key else (None,) * 7 for key in each(keys))

    def walk(self) -> Iterator[Entry]:
        """The files one by one, so that a glance at a huge folder can stop early."""
        root, store = os.path.realpath(self.root), os.path.realpath(self.store)
        if root == store:
            raise InputError(
                f"{self.source} is both a source and the store; give the store a folder of its own."
            )
        waiting = [(self.root, "", (root,))]
        while waiting:
            folder, prefix, trail = waiting.pop()
            for item in self._scan(folder):
                if _is_litter(item.name):
                    continue
                if not os.path.isdir(item) if item.is_symlink() else not item.is_dir():
                    yield local_entry(item.path, prefix + item.name)
                    continue
                real = os.path.realpath(item) if item.is_symlink() else os.path.join(trail[-1], item.name)
                if real != store and not (item.is_symlink() and _leads_back(real, trail, store)):
                    waiting.append((item.path, f"{prefix}{item.name}/", (*trail, real)))

    def _scan(self, folder: str) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as items:
                return list(items)
        except OSError as error:
            raise InputError(
                f"{printable(folder)} can't be listed ({error.strerror}); check its permissions."
            ) from error


def _leads_back(target: str, trail: tuple[str, ...], store: str) -> bool:
    """Whether a link leads to a folder above it, into the store, or to files that are listed anyway."""
    target = target.rstrip("/") + "/"
    if target.startswith(f"{store}/") or any(f"{folder}/".startswith(target) for folder in trail):
        return True
    return target.startswith(f"{trail[0]}/") and not any(map(_is_litter, target[len(trail[0]) :].split("/")))


def local_entry(path: str, key: str) -> Entry:
    uri = source = path
    if not path.isascii() and (source := printable(path)) != path:
        key, uri = printable(key), "file://" + quote(os.fsencode(path))
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return Entry(key, source, reason=MISSING)
    except OSError as error:
        return Entry(key, source, reason=f"the file can't be read ({error.strerror})")
    if not stat.S_ISREG(status.st_mode):
        return Entry(key, source, reason="it is not a regular file")
    size = status.st_size
    return Entry(key, source, uri, None, size, stamp_of(f"{path}\0{size}\0{status.st_mtime_ns}"))


@dataclass
class PrefixTree(Tree):
    """A prefix of an object store. Changes are seen from listings, never from a request a file."""

    root: str
    store: str

    def __post_init__(self) -> None:
        self.source = files.redact(self.root)

    @cached_property
    def files(self) -> pa.Table:
        return without_litter(self._list(""))

    def under(self, folder: str) -> Tree:
        return PrefixTree(files.join(self.root, folder), self.store)

    def _look_up(self, keys: pa.Array) -> pa.Table:
        if "files" in self.__dict__:
            return take_keys(self.files, keys)
        ends = pc.min_max(keys).as_py()
        return take_keys(self._list(os.path.commonprefix(list(ends.values())) if ends["min"] else None), keys)

    def _list(self, start: str | None) -> pa.Table:
        """The objects in the folder that holds every key with this start."""
        if start is None:
            return to_table([])
        fs, root = files.filesystem(self.root)
        root = root.rstrip("/")
        try:
            found = fs.find(f"{root}/{start}".rpartition("/")[0], detail=True)
        except FileNotFoundError:
            found = {}
        except PermissionError as error:
            raise InputError(f"{self.source} can't be listed ({error}); check your credentials.") from error
        entries = (
            remote_entry(self.root + name[len(root) :], name[len(root) + 1 :], info)
            for name, info in found.items()
            if info.get("type") == "file" and name.startswith(f"{root}/") and not name.endswith("/")
        )
        table = to_table(entries)
        return table.filter(pc.invert(pc.starts_with(table["uri"], f"{self.store}/")))


def remote_entry(uri: str, key: str, info: dict[str, Any]) -> Entry:
    source = files.redact(uri) if "@" in uri or "?" in uri else uri
    change = info.get("ETag") or info.get("etag") or info.get("mtime") or info.get("created")
    return Entry(key, source, uri, None, info["size"], stamp_of(f"{source}\0{info['size']}\0{change}"))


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
        """The same tree as the packed folder had. A folder named for a split stays, since it says something."""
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
    shown = redacted(urls)
    return conform(pa.table({"key": shown, "source": shown, "uri": urls}), ENTRIES)


def take_keys(table: pa.Table, keys: pa.Array) -> pa.Table:
    return table.take(pc.index_in(keys, table["key"].combine_chunks(), skip_nulls=True))


def without_litter(table: pa.Table) -> pa.Table:
    return table.filter(pc.invert(pc.match_substring_regex(table["key"], f"(^|/)({_LITTER})(/|$)")))
