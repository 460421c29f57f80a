"""Every object under a folder or a prefix."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import NamedTuple

from shardmill.store import files, s3


class ObjectInfo(NamedTuple):
    size: int
    modified: float
    etag: str | None = None
    # Only on a disk. The hard links of one file share its `inode`, and `changed` is its ctime.
    links: int = 1
    inode: int = 0
    changed: int = 0


def objects_under(uri: str) -> Iterator[tuple[str, ObjectInfo]]:
    """Each object by its path below `uri`, at any depth. A folder that is not there has none."""
    if files.is_local(uri):
        yield from _on_disk(files.local_path(uri), "")
        return
    fs, root = files.filesystem(uri)
    if s3.is_s3(uri):
        found = s3.list_objects(fs, root)
    else:
        listed = fs.find(root, detail=True).items()
        found = ((name[len(root) + 1 :], info) for name, info in listed if info["type"] == "file")
    for key, record in found:
        if key and not key.endswith("/"):  # consoles make an empty object for each folder
            yield key, object_info(record)


def freed_bytes(objects: Mapping[str, ObjectInfo]) -> dict[str, int]:
    """What deleting all of these frees. A file with hard links counts once, and only if they all go."""
    gone: Counter[int] = Counter()
    sizes = {}
    for path, info in objects.items():
        gone[info.inode] += info.links > 1
        sizes[path] = info.size if info.links <= 1 or gone[info.inode] == info.links else 0
    return sizes


def object_info(record: dict) -> ObjectInfo:
    """From what a file system's listing or `info` gives."""
    when = record.get("LastModified", record.get("mtime"))
    # Where a file system gives no time, nothing is ever old enough to be deleted for its age.
    modified = when.timestamp() if isinstance(when, datetime) else when if isinstance(when, float) else None
    change = record.get("ETag") or record.get("etag") or record.get("mtime") or record.get("created")
    return ObjectInfo(record["size" if "size" in record else "Size"], modified or time.time(), str(change))


def _on_disk(folder: str, prefix: str) -> Iterator[tuple[str, ObjectInfo]]:
    # Any other error is raised: gc would take a folder that it can't read for an empty one.
    try:
        with os.scandir(folder) as scan:
            items = list(scan)
    except (FileNotFoundError, NotADirectoryError):
        return
    for item in items:
        if item.is_dir(follow_symlinks=False):
            yield from _on_disk(item.path, f"{prefix}{item.name}/")
        elif item.is_file(follow_symlinks=False):
            with contextlib.suppress(FileNotFoundError):
                found = item.stat()
                yield (
                    prefix + item.name,
                    ObjectInfo(
                        found.st_size, found.st_mtime, None, found.st_nlink, found.st_ino, found.st_ctime_ns
                    ),
                )
