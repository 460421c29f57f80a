"""What local disks need and buckets don't."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from shardmill.errors import ShardmillError
from shardmill.store import files

# Flushes that wait together share one commit of the file system's journal.
_FLUSHED_AT_ONCE = 32
_LEAST_FREE_BYTES = 1 << 20
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


class DiskFullError(ShardmillError):
    """A disk or a quota is full. The message names the folder."""


def flush(paths: Sequence[str]) -> None:
    """Wait until these files and folders are on the disk. Those that can't be opened are skipped."""

    def flush_share(first: int) -> None:
        for path in paths[first::_FLUSHED_AT_ONCE]:
            _flush(path)

    with ThreadPoolExecutor(_FLUSHED_AT_ONCE) as pool:
        list(pool.map(flush_share, range(min(len(paths), _FLUSHED_AT_ONCE))))


def _flush(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, PermissionError):
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE mounts can't flush a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def no_space_error(error: BaseException | None) -> OSError | None:
    """The report of a full disk or quota that an error is, or was caused by."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _NO_SPACE:
            return error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return None


@contextmanager
def writing_to(path: str | os.PathLike[str]) -> Iterator[None]:
    """A failed write names no file, and its partial file is soon gone. This adds the place."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if cause := no_space_error(error):
            cause.filename = cause.filename or os.fspath(path)
        # NumPy and HDF5 report a short write without its reason.
        elif getattr(error, "errno", None) is None and _is_full(os.fspath(path)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), os.fspath(path)) from error
        raise


@contextmanager
def explain_full_disk(store_url: str | None = None) -> Iterator[None]:
    """Turn a full disk's error into a DiskFullError."""
    try:
        yield
    except Exception as error:
        if isinstance(error, DiskFullError) or (cause := no_space_error(error)) is None:
            raise
        raise DiskFullError(_explanation(cause, store_url)) from error


def _explanation(error: OSError, store_url: str | None) -> str:
    places = {
        tempfile.gettempdir(): ("temp folder", "free space there, or set TMPDIR to a larger disk"),
        os.path.abspath(files.machine_cache()): (
            "machine cache",
            "free space there, or set SHARDMILL_CACHE to a larger disk",
        ),
    }
    if store_url and files.is_local(store_url):
        places[store_url] = (
            "store",
            f"free space there, for example with `shardmill gc --store {store_url}`",
        )
    reason = os.strerror(error.errno or 0)
    if isinstance(error.filename, str | os.PathLike):
        path = os.path.abspath(error.filename)
        inside = (folder for folder in places if f"{path}/".startswith(f"{folder}/"))
        folder = max(inside, key=len, default=os.path.dirname(path))
    elif not (folder := next(filter(_is_full, reversed(places)), "")):
        choices = ", or ".join(f"the {what} {place}" for place, (what, _) in reversed(places.items()))
        return f"A folder was full ({reason}): {choices}; free space there, and run again."
    what, remedy = places.get(folder, ("folder", "free space there"))
    return f"The {what} {folder} is full ({reason}); {remedy}, and run again."


def _is_full(folder: str) -> bool:
    with suppress(OSError):
        usage = shutil.disk_usage(folder)
        return usage.free < _LEAST_FREE_BYTES and usage.total > 0  # some mounts give no figures
    return False
