"""The tree of a folder on this machine."""

import itertools
import os
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from urllib.parse import quote

import pyarrow as pa

from shardmill.errors import InputError
from shardmill.sources.files.entries import MISSING, Entry, each, printable, stamp_of, to_table
from shardmill.sources.files.trees import Tree, is_litter

_GLANCED_FOLDERS = 100
_GLANCED_NAMES = 24


@dataclass
class FolderTree(Tree):
    root: str
    store: str

    def __post_init__(self) -> None:
        self.source = printable(self.root).rstrip("/")
        self._bare: list[str] = []

    @cached_property
    def files(self) -> pa.Table:
        return to_table(itertools.chain.from_iterable(itertools.starmap(_entries, self._walk())))

    @cached_property
    def keys(self) -> pa.Array:
        keys = [prefix + item.name for prefix, items in self._walk() for item in items]
        return pa.array(keys if all(map(str.isascii, keys)) else map(printable, keys), pa.string())

    @property
    def bare_folders(self) -> list[str]:
        return sorted(set(self._bare)) if len(self.files) else []

    def under(self, folder: str) -> Tree:
        return FolderTree(os.path.join(self.root, folder), self.store)

    def _look_up(self, keys: pa.Array) -> pa.Table:
        root = self.root.rstrip("/")
        return to_table(local_entry(f"{root}/{key}", key) if key else (None,) * 7 for key in each(keys))

    def glance(self) -> list[str]:
        """A few names of each suffix, from the folders nearest the root."""
        keys, prefixes = [], [""]
        for prefix in itertools.islice(prefixes, _GLANCED_FOLDERS):  # grows as it is read
            seen: Counter[str] = Counter()
            folders = []
            for item in sorted(self._scan(os.path.join(self.root, prefix)), key=attrgetter("name")):
                if is_litter(item.name):
                    continue
                kind = "/" if _is_folder(item) else item.name.rpartition(".")[2]
                seen[kind] += 1
                if seen[kind] <= _GLANCED_NAMES and kind == "/":
                    folders.append(f"{prefix}{item.name}/")
                elif seen[kind] <= _GLANCED_NAMES:
                    keys.append(printable(prefix + item.name))
            prefixes += [folder for folder in folders if not _is_store(os.path.join(self.root, folder))]
        return keys

    def _walk(self) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
        """Each folder's key, which ends in a slash, and its files."""
        root, store = os.path.realpath(self.root), os.path.realpath(self.store)
        if root == store:
            raise InputError(
                f"{self.source} is both a source and the store; give the store a folder of its own."
            )
        waiting: list[tuple[str, str, tuple[str, ...]]] = [(self.root, "", (root,))]
        while waiting:
            folder, prefix, trail = waiting.pop()
            items = [item for item in self._scan(folder) if not is_litter(item.name)]
            if not items:
                self._bare.append(printable(prefix[:-1]))
            folders = [item for item in items if not item.is_file(follow_symlinks=False) and _is_folder(item)]
            yield prefix, list(itertools.filterfalse(_is_folder, items)) if folders else items
            for item in folders:
                real = os.path.realpath(item) if item.is_symlink() else os.path.join(trail[-1], item.name)
                if (
                    real != store
                    and not _is_store(real)
                    and not (item.is_symlink() and _leads_back(real, trail, store))
                ):
                    waiting.append((item.path, f"{prefix}{item.name}/", (*trail, real)))

    def _scan(self, folder: str) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as items:
                return list(items)
        except OSError as error:
            raise InputError(
                f"{printable(folder)} can't be listed ({error.strerror}); check its permissions."
            ) from error


def _is_folder(item: os.DirEntry[str]) -> bool:
    # is_dir raises for a link that leads to itself.
    return os.path.isdir(item) if item.is_symlink() else item.is_dir()


def _is_store(folder: str) -> bool:
    """Any store, since one that an earlier run used holds no source images either."""
    return all(os.path.isdir(os.path.join(folder, part)) for part in ("datasets", "cache"))


def _leads_back(target: str, trail: tuple[str, ...], store: str) -> bool:
    """Whether a link leads to a folder above it, into the store, or to files that are listed anyway."""
    target = target.rstrip("/") + "/"
    if target.startswith(f"{store}/") or any(f"{folder}/".startswith(target) for folder in trail):
        return True
    return target.startswith(f"{trail[0]}/") and not any(map(is_litter, target[len(trail[0]) :].split("/")))


def _entries(prefix: str, items: list[os.DirEntry[str]]) -> Iterator[tuple[object, ...]]:
    """As `local_entry` gives them, but faster for plain files: their folder is looked up once."""
    done = 0
    with suppress(OSError), ExitStack() as stack:
        if items and os.stat in os.supports_dir_fd:
            stack.callback(os.close, folder := os.open(os.path.dirname(items[0].path), os.O_RDONLY))
            for item in items:
                path, key = item.path, prefix + item.name
                if path.isascii() and item.is_file(follow_symlinks=False):
                    status = os.stat(item.name, dir_fd=folder)
                    yield key, path, path, None, status.st_size, _stamp(path, status), None
                else:
                    yield local_entry(path, key)
                done += 1
    yield from (local_entry(item.path, prefix + item.name) for item in items[done:])


def _stamp(path: str, status: os.stat_result) -> str:
    return stamp_of(f"{path}\0{status.st_size}\0{status.st_mtime_ns}")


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
    return Entry(key, source, uri, None, status.st_size, _stamp(path, status))
