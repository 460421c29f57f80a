"""From a location in a recipe to a file or a tree, downloading and unpacking on the way."""

import atexit
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.stages import Download
from shardmill.samples.schema import with_columns
from shardmill.sources.files.archives import ARCHIVE_SUFFIX, is_archive
from shardmill.sources.files.disk import FolderTree, local_entry
from shardmill.sources.files.entries import ON_DEMAND, Entry, printable, stamp_of
from shardmill.sources.files.private_packs import PRIVATE, unpack
from shardmill.sources.files.trees import (
    ArchiveTree,
    PrefixTree,
    Tree,
    WebTree,
    remote_entry,
)
from shardmill.sources.files.unpack_cache import Packer, folder_for, remembered
from shardmill.sources.limits import MAX_NESTING, Allowance
from shardmill.sources.result import Found
from shardmill.sources.url_keys import file_key
from shardmill.store import files, tombstones
from shardmill.store.keys import key_of
from shardmill.store.objects import Store, file_sha256
from shardmill.store.results import MARKER, find_result, save_result
from shardmill.store.urls import identity
from shardmill.store.walking import object_info, objects_under

_ARCHIVE_IN_PATH = re.compile(f"{ARCHIVE_SUFFIX}(?=/|$)", re.IGNORECASE)


@dataclass
class Opener:
    """Opens locations. A path may go on inside an archive, as in `coco.zip/annotations/val.json`."""

    store: Store
    download: Download = field(default_factory=Download.model_construct)
    uses: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    _archives: dict[str | None, ArchiveTree] = field(default_factory=dict)
    _unnamed: dict[str, str] = field(default_factory=dict)
    # Whether each withheld download is an archive, by its stamp. Looking would fetch it again.
    _withheld: dict[str | None, bool] = field(default_factory=dict)
    _cleanup: ExitStack = field(default_factory=ExitStack)

    def close(self) -> None:
        """Delete the files that the store must not keep. The entries of all others can still be read."""
        self._cleanup.close()

    @cached_property
    def _private_folder(self) -> Path:
        atexit.register(self._cleanup.close)  # a tree may outlive its opener
        return Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="shardmill-")))

    @cached_property
    def _forgotten(self) -> frozenset[str]:
        return tombstones.load(self.store).sha256s

    @cached_property
    def _forgotten_key(self) -> list[str]:
        """Which members are private depends on the takedowns, if there are any."""
        return [key_of(sorted(self._forgotten))] if self._forgotten else []

    def open(self, uri: str, sha256: str | None = None, *, revalidate: bool = False) -> Tree | Entry:
        """A folder or an archive as a tree, and any other file as an entry."""
        found = self.locate(uri, sha256, revalidate=revalidate)
        if isinstance(found, Entry) and self._is_archive(found):
            return self._archive_at(uri, found)
        return found

    def tree(self, uri: str, sha256: str | None = None) -> Tree:
        found = self.locate(uri, sha256)
        return found if isinstance(found, Tree) else self._archive_at(uri, found)

    def root(self, uri: str, sha256: str | None = None) -> Tree:
        """A tree to look paths up in. A URL that names no archive is the start of each image's URL."""
        if files.is_web(uri) and not sha256 and not names_archive(uri):
            return WebTree(uri)
        return self.tree(uri, sha256)

    def file(self, uri: str) -> Entry:
        found = self.locate(uri)
        if isinstance(found, Tree):
            raise InputError(f"{found.source} is a folder; name the file inside it.")
        return found

    def locate(self, uri: str, sha256: str | None = None, *, revalidate: bool = False) -> Tree | Entry:
        """A folder as a tree, and a file as an entry, even if it is an archive."""
        outer, inner = _split_at_archive(uri)
        if inner and isinstance(archive := self._outermost(outer, sha256, False), Entry):
            return self._within(self._archive_at(outer, archive), inner)
        found = self._outermost(uri, sha256, revalidate and not sha256 and not names_archive(uri))
        if found is None:
            raise InputError(f"{printable(files.redact(uri))} does not exist; check the path.")
        if sha256 and isinstance(found, Tree):
            raise InputError(
                f"{found.source} is a folder, and sha256 is for a file or an archive; remove it."
            )
        return found

    def archive(self, entry: Entry, within: Tree | None = None) -> ArchiveTree:
        if entry.stamp in self._archives:
            return self._archives[entry.stamp]
        depth, allowance = 1, Allowance.of(entry.source, entry.length or 0)
        if isinstance(within, ArchiveTree):
            depth, allowance = within.depth + 1, within.allowance
        if depth > MAX_NESTING:
            raise InputError(
                f"{entry.source} exceeds the limit on nesting ({MAX_NESTING} archives, one inside another); "
                "unpack the outer ones."
            )
        private = self._private_folder / str(entry.stamp)
        unpack_to = partial(unpack, entry, allowance, private_folder=private, forgotten=self._forgotten)
        found = self.remember(["archive", entry.stamp, *self._forgotten_key], unpack_to)
        members = found.samples
        uris, is_private = members["uri"], pc.starts_with(members["uri"], PRIVATE)
        if pc.any(is_private).as_py():
            uris = pc.if_else(is_private, pc.binary_join_element_wise(str(private), uris, "/"), uris)
            if not private.exists():  # the index is from the cache
                self._on_demand(private, partial(unpack_to, None))
        self.notes += found.notes
        in_place = pc.and_(members["uri"].is_null(), members["offset"].is_valid())
        columns = {
            "source": pc.binary_join_element_wise(entry.source, members["key"], "/"),
            "uri": pc.if_else(in_place, pa.scalar(entry.uri, pa.string()), uris),
            "offset": pc.add(members["offset"], pc.if_else(in_place, entry.offset or 0, 0)),
        }
        self._archives[entry.stamp] = ArchiveTree(
            entry.source, with_columns(members, columns), depth, allowance
        )
        return self._archives[entry.stamp]

    def remember(self, inputs: Sequence[object], build: Callable[[Packer], Found]) -> Found:
        """Parse or unpack once for these inputs, which name the reader and its files' stamps."""
        folder = folder_for(inputs)
        self.uses.add(folder)
        return remembered(self.store, folder, build)

    def fetch(
        self,
        url: str,
        sha256: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        revalidate: bool = False,
    ) -> Entry:
        from shardmill.sources.files.downloads import FILE, WITHHELD, fetch, fetch_withheld, name_in

        folder = download_folder(url, sha256)
        self.uses.add(folder)
        if not (sha256 or names_archive(url) or revalidate):
            self._check_distinct(folder, url)
        private = self._private_folder / folder.rsplit("/", 1)[-1] / f"{PRIVATE}0.pack"
        name, shown = name_in(url), files.redact(url)
        stored = fetch(
            url,
            self.store,
            folder,
            self.download,
            sha256=sha256,
            headers=headers,
            private=private,
            revalidate=revalidate,
            forgotten=self._forgotten,
        )
        if isinstance(stored, Path):
            self.uses.discard(folder)
            return Entry(name, shown, str(stored), None, stored.stat().st_size, stamp_of(file_sha256(stored)))
        if facts := stored.summary.get(WITHHELD):
            if not private.exists():
                self._on_demand(
                    private.parent, partial(fetch_withheld, url, stored, self.download, headers, private)
                )
            stamp = stamp_of(f"{folder}/{WITHHELD}/{facts['sha256']}")
            self._withheld[stamp] = facts["is_archive"]
            return Entry(name, shown, str(private), None, facts["size"], stamp)
        size = self.store.list(folder)[stored.path(FILE)].size
        return Entry(name, shown, stored.uri(FILE), None, size, stamp_of(stored.path(FILE)))

    def _on_demand(self, folder: Path, make: Callable[[], object]) -> None:
        ON_DEMAND[str(folder)] = make
        self._cleanup.callback(ON_DEMAND.pop, str(folder), None)

    def _is_archive(self, entry: Entry) -> bool:
        return self._withheld[entry.stamp] if entry.stamp in self._withheld else is_archive(entry)

    def _check_distinct(self, folder: str, url: str) -> None:
        """In `/get?token=…`, the token may be a password or the file's name."""
        if self._unnamed.setdefault(folder, identity(url)) != identity(url):
            raise InputError(
                f"Two URLs differ only in the hidden part of {files.redact(url)}, and so would be one "
                "download; give each source its sha256."
            )

    def _archive_at(self, uri: str, entry: Entry) -> ArchiveTree:
        try:
            return self.archive(entry)
        except InputError:
            # A server's error page, say, must not stand for the archive in every later run.
            if files.is_web(uri) and (path := self.store.path_of(entry.uri or "")):
                self.store.delete(f"{path.rpartition('/')[0]}/{MARKER}", path)
            raise

    def _within(self, tree: ArchiveTree, path: str) -> Tree | Entry:
        outer, inner = _split_at_archive(path)
        if inner and (nested := tree.entry(outer)).uri:
            return self._within(self.archive(nested, tree), inner)
        if (entry := tree.entry(path)).uri:
            return entry
        if len((folder := tree.under(entry.key)).members):
            return folder
        wrapper = tree.wrapper()
        if wrapper and not path.startswith(f"{wrapper}/"):
            return self._within(tree.under(wrapper), path)
        raise InputError(f"{tree.source} holds no {path}; check the path inside the archive.")

    def _outermost(self, uri: str, sha256: str | None, revalidate: bool) -> Tree | Entry | None:
        if files.is_web(uri):
            return self.fetch(uri, sha256, revalidate=revalidate)
        found = _on_disk(uri, self.store) if files.is_local(uri) else _in_bucket(uri, self.store)
        if sha256 and isinstance(found, Entry):
            self._check_hash(found, sha256)
        return found

    def _check_hash(self, entry: Entry, sha256: str) -> None:
        from shardmill.sources.files.downloads import wrong_hash

        folder = folder_for(["sha256", entry.stamp])
        self.uses.add(folder)
        if not (known := find_result(self.store, folder)):
            with entry.open() as file:
                digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
            known = save_result(self.store, folder, {}, {"sha256": digest.hexdigest()})
        if known.summary["sha256"] != sha256.lower():
            raise wrong_hash(entry.source, known.summary["sha256"], sha256)


def open_tree(uri: str | os.PathLike[str]) -> Tree:
    """A folder, a prefix or an archive outside any run. What must be unpacked goes to the machine's cache."""
    return Opener(Store(str(files.machine_cache() / "sources"))).tree(files.absolute(uri))


def names_archive(uri: str) -> bool:
    return bool(_ARCHIVE_IN_PATH.search(_without_query(uri)[0], _path_start(uri)))


def parent_of(uri: str) -> str:
    path, query = _without_query(uri)
    return (path.rpartition("/")[0] or "/") + query


def below(uri: str, key: str) -> str:
    path, query = _without_query(uri)
    return files.join(path, key) + query if key else uri


def download_folder(url: str, sha256: str | None) -> str:
    return f"originals/files/{key_of(sha256.lower() if sha256 else file_key(url))}"


def _without_query(uri: str) -> tuple[str, str]:
    path, mark, query = uri.partition("?") if files.is_web(uri) else (uri, "", "")
    return path, mark + query


def _path_start(uri: str) -> int:
    """Past the host or bucket, whose name may end in .zip too."""
    return match.end() if (match := re.match(r"\w+://[^/]*", uri)) else 0


def _split_at_archive(uri: str) -> tuple[str, str]:
    path, query = _without_query(uri)
    for match in _ARCHIVE_IN_PATH.finditer(path, _path_start(path)):
        outer = path[: match.end()]
        if not (os.path.isabs(outer) and os.path.isdir(outer)):
            return outer + query, path[match.end() :].strip("/")
    return uri, ""


def _on_disk(uri: str, store: Store) -> Tree | Entry | None:
    path = os.path.abspath(files.local_path(uri))
    if os.path.isdir(path):
        return FolderTree(path, store.url)
    return local_entry(path, os.path.basename(path)) if os.path.exists(path) else None


def _in_bucket(uri: str, store: Store) -> Tree | Entry | None:
    fs, path = files.filesystem(uri)
    info, refusal = {}, None
    try:
        info = fs.info(path)
    except FileNotFoundError:
        pass
    except PermissionError as error:
        refusal = error
    # A listing decides what is a folder. Credentials may cover only the keys below it, an empty object may
    # have its name, and `info` gives up on a first page that is empty.
    if info.get("type") == "directory" or (not info.get("size") and _has_objects(uri)):
        return PrefixTree(uri.rstrip("/"), store.url)
    if refusal:
        raise InputError(
            files.redact(f"{uri} can't be read ({refusal}); check your credentials.")
        ) from refusal
    return remote_entry(uri, uri.rsplit("/", 1)[-1], object_info(info)) if info else None


def _has_objects(prefix: str) -> bool:
    with suppress(FileNotFoundError, PermissionError):
        return any(objects_under(prefix))
    return False
