"""The store's objects. Each is written atomically, locally and on S3."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from shardmill.store import disk, files, s3
from shardmill.store.walking import ObjectInfo, object_info, objects_under

SCRATCH = "cache/scratch"
_LOCK = ".lock"
# Large, since each read hands Python's lock to another thread, which may keep it for milliseconds.
_HASHED_AT_ONCE = 4 << 20


def file_sha256(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return _sha256(file)


def _sha256(file: BinaryIO) -> str:
    digest = hashlib.sha256()
    while block := file.read(_HASHED_AT_ONCE):
        digest.update(block)
    return digest.hexdigest()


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
            return {"sha256": _sha256(file), "bytes": file.tell()}

    def list(self, folder: str) -> dict[str, ObjectInfo]:
        """Every object under a folder, at any depth, by its path in the store."""
        try:
            return {f"{folder}/{path}": info for path, info in objects_under(self.uri(folder))}
        except FileNotFoundError:  # the bucket
            return {}

    def write(self, path: str, content: bytes | Path) -> None:
        """Store bytes, or move a scratch file in, over whatever is there."""
        self._put(path, content, replace=True)

    def write_durably(self, path: str, content: bytes) -> None:
        """Like `write`, and a power cut leaves the old content or the new."""
        with self._flushed(content) as staged:
            self.write(path, staged)
        self.flush(path)

    def touch(self, path: str) -> None:
        """Make or renew a local file without storing any bytes, as even a full disk allows."""
        (target := Path(self.uri(path))).parent.mkdir(parents=True, exist_ok=True)
        target.touch()

    def create(self, path: str, content: bytes | Path) -> bool:
        """Store bytes or a scratch file unless the object exists.

        False if the object was there, perhaps by this call's own first try. The scratch file then stays.
        """
        try:
            self._put(path, content, replace=False)
        except OSError:
            # S3 servers disagree about the error for a lost conditional write.
            if files.exists(self.uri(path)):
                return False
            raise
        return True

    def copy(self, source: str, path: str, seen: ObjectInfo) -> bool:
        """Give an object a second, free path: a disk makes a hard link, and S3 copies within itself.

        False if the source is no longer as it was `seen` in a listing, or if a disk finds the path taken.
        """
        if self.is_local:
            return self._link(Path(self.uri(source)), path, seen)
        fs, root = files.filesystem(self.url)
        fs.cp_file(f"{root}/{source}", f"{root}/{path}")
        # Not a conditional copy: SeaweedFS refuses that for any object that was uploaded in parts.
        if object_info(fs.info(f"{root}/{source}", refresh=True)).etag == seen.etag:
            return True
        self.delete(path)
        return False

    def _link(self, source: Path, path: str, seen: ObjectInfo) -> bool:
        def is_as_seen() -> bool:
            return ((now := source.stat()).st_size, now.st_mtime) == (seen.size, seen.modified)

        if not is_as_seen():
            return False
        if not (target := Path(self.uri(path))).parent.is_dir():
            target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, target)
        except FileExistsError:
            return False
        except OSError:  # exFAT and SMB have no hard links, and other disks only so many a file
            with self.scratch() as scratch:
                shutil.copyfile(source, scratch / "copy")
                return is_as_seen() and self.create(path, scratch / "copy")
        return True

    def swap(self, path: str, expected: bytes | None, content: bytes) -> bool:
        """Compare and swap: store `content` only if the object still holds `expected`."""
        if not self.is_local:
            stored = (
                self.create(path, content)
                if expected is None
                else self._put_if_unchanged(path, expected, content)
            )
            # A write whose reply was lost is sent again, and is refused by its own first try.
            return stored or self.read(path) == content
        with self._flushed(content) as staged:
            if expected is None:
                stored = self.create(path, staged)
            else:
                with self._lock():
                    if stored := self.read(path) == expected:
                        self.write(path, staged)
        self.flush(path)
        return stored

    def delete(self, *paths: str) -> None:
        """One request an object: S3's batch delete needs a checksum that not all of its look-alikes take."""
        if self.is_local:
            for path in paths:
                Path(self.uri(path)).unlink(missing_ok=True)
            return
        fs, root = files.filesystem(self.url)

        def remove(path: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                fs.rm_file(f"{root}/{path}")

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(remove, paths))

    def flush(self, *paths: str) -> None:
        """Make local files, and their names in each folder up to the store's, survive a power cut."""
        if self.is_local and paths:
            folders = {str(folder) for path in paths for folder in PurePosixPath(path).parents}
            disk.flush([self.uri(path) for path in (*paths, *folders)])

    def remove_emptied_folders(self, deleted: Iterable[str], keep_levels: int = 0) -> None:
        """Remove the folders above these paths that are empty now. Other empty folders are not ours."""
        direct = {path.rpartition("/")[0] for path in deleted} if self.is_local else set()
        folders = {above for folder in map(PurePosixPath, direct) for above in (folder, *folder.parents)}
        for folder in sorted(folders, reverse=True):
            if len(folder.parts) > keep_levels:
                with contextlib.suppress(OSError):
                    os.rmdir(self.uri(str(folder)))

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder for files on their way in. A local store keeps it on its own disk, to spare a copy."""
        parent = self.uri(SCRATCH) if self.is_local else None
        if parent:
            os.makedirs(parent, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(
                prefix="shardmill-", dir=parent, ignore_cleanup_errors=True
            ) as folder,
            disk.writing_to(folder),
        ):
            yield Path(folder)

    @contextlib.contextmanager
    def _flushed(self, content: bytes) -> Iterator[bytes | Path]:
        if not self.is_local:
            yield content
            return
        with self.scratch() as scratch:
            (staged := scratch / "staged").write_bytes(content)
            disk.flush([str(staged)])
            yield staged

    def _put_if_unchanged(self, path: str, expected: bytes, content: bytes) -> bool:
        fs, target = files.filesystem(self.uri(path))
        try:
            etag = fs.info(target, refresh=True).get("ETag")
            if self.read(path) != expected:
                return False
            s3.put_conditionally(
                partial(fs.pipe_file, target, content, **({"IfMatch": etag} if etag else {}))
            )
        except OSError as error:
            # The object may be gone, which is a 404, or have changed and changed back.
            if s3.error_code(error) != "PreconditionFailed" and self.read(path) == expected:
                raise
            return False
        return True

    def _put(self, path: str, content: bytes | Path, *, replace: bool) -> None:
        if self.is_local:
            with disk.writing_to(self.uri(path)):
                self._put_local(Path(self.uri(path)), content, replace=replace)
            return
        fs, target = files.filesystem(self.uri(path))
        put = (
            partial(fs.put_file, str(content), target)
            if isinstance(content, Path)
            else partial(fs.pipe_file, target, content)
        )
        if replace:
            put()
        else:
            s3.put_conditionally(partial(put, mode="create"))

    def _put_local(self, target: Path, content: bytes | Path, *, replace: bool) -> None:
        if not target.parent.is_dir():
            target.parent.mkdir(parents=True, exist_ok=True)
        place = os.replace if replace else self._rename_if_absent
        if isinstance(content, Path) and self.path_of(str(content)):  # from `scratch`, so on this disk
            place(content, target)
            content.unlink(missing_ok=True)
            return
        staged = Path(self.uri(SCRATCH), uuid.uuid4().hex)
        staged.parent.mkdir(parents=True, exist_ok=True)
        try:
            if isinstance(content, Path):
                shutil.move(content, staged)
            else:
                staged.write_bytes(content)
            place(staged, target)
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

    def _lock(self) -> contextlib.AbstractContextManager[object]:
        from filelock import FileLock

        return FileLock(self.uri(_LOCK))


def open_store(url: str | None) -> Store:
    return Store(files.absolute(url or os.environ.get("SHARDMILL_STORE") or "shardmill-store"))
