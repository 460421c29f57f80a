"""What local disks need and buckets don't."""

import errno
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

# Flushes that wait together share one commit of the file system's journal.
_FLUSHED_AT_ONCE = 32


def flush(paths: Sequence[str]) -> None:
    """Wait until these files and folders are on the disk. Missing ones are skipped."""

    def flush_share(first: int) -> None:
        for path in paths[first::_FLUSHED_AT_ONCE]:
            _flush(path)

    with ThreadPoolExecutor(_FLUSHED_AT_ONCE) as pool:
        list(pool.map(flush_share, range(min(len(paths), _FLUSHED_AT_ONCE))))


def _flush(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE mounts can't flush a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)
