"""Cached results: a few files under a key, made visible by a marker that is written last."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardmill.errors import DamagedError
from shardmill.store import files, local_copies
from shardmill.store.objects import Store, file_sha256
from shardmill.store.tables import from_parquet, to_parquet
from shardmill.threads import thread_map

MARKER = "done.json"
_SAVED_AT_ONCE = 8
_SMALL_BYTES = 16 << 20
_WORTH_REMEMBERING_BYTES = 8 << 20
# The hashes of large files on this machine, by `_identity`. Several tasks of a run map the same features.
_hashed: dict[tuple[int, ...], str] = {}


@dataclass(frozen=True)
class Result:
    """A small reference to a stored result. Reading checks the hash, and raises DamagedError."""

    store: Store
    folder: str
    hashes: dict[str, str]
    summary: dict[str, Any]

    @property
    def key(self) -> str:
        return self.folder.rsplit("/", 1)[-1]

    def path(self, name: str) -> str:
        return _path(self.folder, name, self.hashes[name])

    def uri(self, name: str) -> str:
        return self.store.uri(self.path(name))

    def only(self, *names: str) -> "Result":
        """A reference to just these files, small enough to hand to each of many tasks."""
        return Result(self.store, self.folder, {name: self.hashes[name] for name in names}, {})

    def read(self, name: str) -> bytes:
        with suppress(FileNotFoundError, NotADirectoryError):
            if (data := local_copies.read_checked(self.uri(name), self.hashes[name])) is not None:
                return data
        raise self._damaged(name)

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        return from_parquet(self.read(name), columns)

    @contextmanager
    def file(self, name: str) -> Iterator[Path]:
        """The file on this machine's disk, to be memory-mapped."""
        with ExitStack() as stack:
            if not self.store.is_local and (own := stack.enter_context(local_copies.kept(self.hashes[name]))):
                yield own
                return
            try:
                path = stack.enter_context(files.local_copy(self.uri(name)))
                intact = _sha256_once(path) == self.hashes[name]
            except FileNotFoundError:
                intact = False
            if not intact:
                raise self._damaged(name)
            if not self.store.is_local:
                local_copies.keep(path, self.hashes[name])
            yield path

    def _damaged(self, name: str) -> DamagedError:
        return DamagedError(self.uri(name), "is missing or does not have its recorded hash")


def read_marker(store: Store, folder: str) -> tuple[Result, dict[str, int]] | None:
    """The result that a folder's marker describes, and the sizes of its files by name."""
    from shardmill.store import schemas  # the code for accelerators imports without pydantic

    if (marker := schemas.parse(store.read(f"{folder}/{MARKER}"), schemas.MARKER)) is None:
        return None
    result = Result(store, folder, marker["hashes"], marker["summary"])
    return (result, marker["sizes"]) if marker.get("check") == _check(result) else None


def find_result(store: Store, folder: str) -> Result | None:
    """The result in a folder, if its marker and all its files are there."""
    if (marker := read_marker(store, folder)) is None:
        return None
    result, recorded = marker
    wanted = {result.path(name): recorded.get(name) for name in result.hashes}
    sizes = {path: info.size for path, info in store.list(folder).items()} if wanted else {}
    return result if wanted.items() <= sizes.items() else None


def save_result(
    store: Store,
    folder: str,
    contents: Mapping[str, bytes | Path | pa.Table],
    summary: dict[str, Any] | None = None,
) -> Result:
    """Store bytes, scratch files and tables by name, then the marker. `summary` is any JSON."""

    def save(name: str) -> tuple[str, int]:
        return _save_file(store, folder, name, contents[name])

    # A disk has no round trips to overlap, and large files would only take more memory.
    overlap = not store.is_local and all(_size(content) < _SMALL_BYTES for content in contents.values())
    saved = thread_map(save, contents, _SAVED_AT_ONCE) if overlap else map(save, contents)
    hashes, sizes = {}, {}
    for name, (sha256, size) in zip(contents, saved, strict=True):
        hashes[name], sizes[name] = sha256, size
    result = Result(store, folder, hashes, json.loads(json.dumps(summary or {})))
    marker = {"hashes": result.hashes, "sizes": sizes, "summary": result.summary, "check": _check(result)}
    store.write(f"{folder}/{MARKER}", json.dumps(marker).encode())
    return result


def _save_file(store: Store, folder: str, name: str, content: bytes | Path | pa.Table) -> tuple[str, int]:
    """Returns its SHA-256 and its size."""
    if isinstance(content, Path):
        sha256, size = file_sha256(content), content.stat().st_size
        if not store.is_local:
            local_copies.keep(content, sha256)
    else:
        content = content if isinstance(content, bytes) else to_parquet(content)
        sha256, size = hashlib.sha256(content).hexdigest(), len(content)
    store.write(path := _path(folder, name, sha256), content)
    if isinstance(content, bytes):
        local_copies.keep_bytes(store.uri(path), sha256, content)
    if store.is_local and size >= _WORTH_REMEMBERING_BYTES:
        _hashed[_identity(Path(store.uri(path)))] = sha256
    return sha256, size


def _size(content: bytes | Path | pa.Table) -> int:
    if isinstance(content, Path):
        return content.stat().st_size
    return len(content) if isinstance(content, bytes) else int(content.nbytes)


def _path(folder: str, name: str, sha256: str) -> str:
    # The hash is in the name, so two runs that fill one folder never overwrite each other.
    return f"{folder}/{sha256[:16]}-{name}"


def _sha256_once(path: Path) -> str:
    if path.stat().st_size < _WORTH_REMEMBERING_BYTES:
        return file_sha256(path)
    if (identity := _identity(path)) not in _hashed:
        _hashed[identity] = file_sha256(path)
    return _hashed[identity]


def _identity(path: Path) -> tuple[int, ...]:
    """Any write changes the ctime, and nothing can set it back."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


def _check(result: Result) -> str:
    return hashlib.sha256(json.dumps([result.hashes, result.summary]).encode()).hexdigest()[:16]
