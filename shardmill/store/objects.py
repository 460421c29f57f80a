"""The store's objects. Each appears whole or not at all, locally and on S3."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from shardmill.store import files

SCRATCH = "cache/scratch"
_LOCK = ".lock"


class ObjectInfo(NamedTuple):
    size: int
    modified: float


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Store:
    """A folder or prefix, by absolute URL. Paths are relative to it. Safe to pickle and to fork."""

    url: str

    @property
    def is_local(self) -> bool:
        return files.is_local(self.url)

    def uri(self, path: str) -> str:
        return files.join(self.url, path)

    def path_of(self, uri: str) -> str | None:
        """The path of a URI inside the store, or None for one outside it."""
        prefix = self.uri("")
        return uri[len(prefix) :] if uri.startswith(prefix) else None

    def read(self, path: str) -> bytes | None:
        try:
            return files.read_bytes(self.uri(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def measure(self, path: str) -> dict[str, Any]:
        """The `sha256` and `bytes` of what is stored."""
        fs, target = files.filesystem(self.uri(path))
        with fs.open(target, "rb") as file:
            return {"sha256": hashlib.file_digest(file, "sha256").hexdigest(), "bytes": file.tell()}

    def list(self, folder: str) -> dict[str, ObjectInfo]:
        """Every object under a folder, at any depth, by its path in the store."""
        fs, root = files.filesystem(self.uri(folder))
        # A local walk would pass over a folder that it can't read, and gc would take that for empty.
        found = fs.find(root, detail=True, **({"on_error": _raise_unless_absent} if self.is_local else {}))
        return {
            folder + name[len(root) :]: ObjectInfo(info["size"], _modified(info))
            for name, info in found.items()
            if info.get("type") == "file" and not name.endswith("/")
        }

    def write(self, path: str, content: bytes | Path) -> None:
        """Store bytes, or move a scratch file in, over whatever is there."""
        self._put(path, content, replace=True)

    def create(self, path: str, content: bytes | Path) -> bool:
        """Store bytes or a scratch file unless the object exists. Says whether this call made it.

        The scratch file is still there if it was not stored.
        """
        try:
            self._put(path, content, replace=False)
        except OSError:
            # S3 servers disagree about the error for a lost conditional write.
            if files.exists(self.uri(path)):
                return False
            raise
        return True

    def swap(self, path: str, expected: bytes | None, content: bytes) -> bool:
        """Compare and swap: store `content` only if the object still holds `expected`."""
        if expected is None:
            return self.create(path, content)
        fs, target = files.filesystem(self.uri(path))
        if self.is_local:
            with self._lock():
                if unchanged := self.read(path) == expected:
                    self.write(path, content)
                return unchanged
        etag = fs.info(target, refresh=True).get("ETag")
        if self.read(path) != expected:
            return False
        try:
            fs.pipe_file(target, content, **({"IfMatch": etag} if etag else {}))
        except OSError:
            if self.read(path) == expected:
                raise
            return False
        return True

    def delete(self, *paths: str) -> None:
        fs, root = files.filesystem(self.url)

        def remove(path: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                fs.rm_file(f"{root}/{path}")

        with ThreadPoolExecutor(1 if self.is_local else 16) as pool:
            list(pool.map(remove, paths))

    def remove_empty_folders(self, *folders: str) -> None:
        for folder in folders if self.is_local else ():
            for path, _, _ in os.walk(self.uri(folder), topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(path)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder for files on their way in. A local store keeps it on its own disk, to spare a copy."""
        parent = self.uri(SCRATCH) if self.is_local else None
        if parent:
            os.makedirs(parent, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix="shardmill-", dir=parent, ignore_cleanup_errors=True
        ) as folder:
            yield Path(folder)

    def _put(self, path: str, content: bytes | Path, *, replace: bool) -> None:
        fs, target = files.filesystem(self.uri(path))
        mode = "overwrite" if replace else "create"
        if self.is_local:
            self._put_local(Path(target), content, replace=replace)
        elif isinstance(content, Path):
            fs.put_file(str(content), target, mode=mode)
        else:
            fs.pipe_file(target, content, mode=mode)

    def _put_local(self, target: Path, content: bytes | Path, *, replace: bool) -> None:
        staged = Path(self.uri(SCRATCH), uuid.uuid4().hex)
        staged.parent.mkdir(parents=True, exist_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            if isinstance(content, Path):
                shutil.move(content, staged)
            else:
                staged.write_bytes(content)
            if replace:
                os.replace(staged, target)
            else:
                self._rename_if_absent(staged, target)
        except FileExistsError:
            if isinstance(content, Path):
                shutil.move(staged, content)
            raise
        finally:
            staged.unlink(missing_ok=True)

    def _rename_if_absent(self, staged: Path, target: Path) -> None:
        try:
            os.link(staged, target)
        except OSError:
            # Either the target exists, or this disk (exFAT, SMB) has no hard links.
            with self._lock():
                if target.exists():
                    raise FileExistsError(target) from None
                os.rename(staged, target)

    def _lock(self) -> FileLock:
        return FileLock(self.uri(_LOCK))


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def _modified(info: dict[str, Any]) -> float:
    # Where a file system gives no time, nothing is ever old enough to be deleted for its age.
    when = info.get("LastModified", info.get("mtime"))
    return (
        when.timestamp() if isinstance(when, datetime) else when if isinstance(when, float) else time.time()
    )


def open_store(url: str | None) -> Store:
    return Store(files.absolute(url or os.environ.get("SHARDMILL_STORE") or "shardmill-store"))
