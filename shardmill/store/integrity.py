"""Checking a version's files against its manifest, and copying them out."""

import contextlib
import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from shardmill.errors import DamagedError, InputError
from shardmill.store import files, schemas
from shardmill.store.objects import SCRATCH, Store, file_sha256
from shardmill.store.versions import LATEST, MANIFEST, Version, open_version

_UNFINISHED = ".unfinished-export.json"


def verify(version: Version) -> dict[str, str]:
    """What is wrong with each file that is not as the manifest says."""
    folder = Store(version.uri)

    def check(path: str) -> str | None:
        try:
            stored = folder.measure(path)
        except (FileNotFoundError, NotADirectoryError):
            return "missing"
        return None if stored["sha256"] == entries[path]["sha256"] else "has another SHA-256"

    entries = version.files
    with ThreadPoolExecutor(8) as pool:
        return {
            path: problem for path, problem in zip(entries, pool.map(check, entries), strict=True) if problem
        }


class Exported(NamedTuple):
    """Counts of files."""

    copied: int
    deleted: int


def export_version(version: Version, destination: str) -> Exported:
    """Make a folder hold a checked copy of the version.

    An earlier export there is replaced. Files that no export put there are left alone.
    """
    target = Store(files.absolute(destination))
    in_a_dataset = any(
        _is_file(files.join(folder, LATEST)) for folder in (target.url, target.url.rsplit("/", 1)[0])
    )
    if in_a_dataset or target.uri("").startswith(files.join(version.uri, "")):
        raise InputError(f"{destination} is inside a dataset; export to a folder outside the store.")
    entries, earlier = version.files, _earlier_export(target)
    hashes = {path: entry["sha256"] for path, entry in entries.items()}
    for path in hashes.keys() - earlier.keys():
        if _stored_hash(target, path) not in (None, hashes[path]):
            raise InputError(f"{target.uri(path)} is not from an export; move it, or choose another folder.")
    # Files on their way in pass through these.
    new_folders = [
        folder for folder in (SCRATCH, "cache") if target.is_local and not files.exists(target.uri(folder))
    ]
    # Until the manifest is back the folder is no dataset, and this list says which files are ours.
    target.write(_UNFINISHED, json.dumps(earlier | hashes).encode())
    target.delete(MANIFEST)
    with ThreadPoolExecutor(8) as pool:
        copied = sum(pool.map(lambda path: _copy(version, path, hashes[path], target), hashes))
        stale = list(earlier.keys() - hashes.keys())
        # A file that has been edited since is the user's.
        unchanged = pool.map(lambda path: _stored_hash(target, path) == earlier[path], stale)
        stale = list(itertools.compress(stale, unchanged))
    target.delete(*stale)
    target.write(MANIFEST, files.read_bytes(version.file_uri(MANIFEST)))
    target.delete(_UNFINISHED)
    target.remove_emptied_folders(stale)
    for folder in new_folders:
        with contextlib.suppress(OSError):
            os.rmdir(target.uri(folder))
    return Exported(copied, len(stale))


def _stored_hash(folder: Store, path: str) -> str | None:
    return str(folder.measure(path)["sha256"]) if files.exists(folder.uri(path)) else None


def _is_file(uri: str) -> bool:
    fs, path = files.filesystem(uri)
    return bool(fs.isfile(path))


def _earlier_export(target: Store) -> dict[str, str]:
    """The SHA-256 of each file that an earlier export wrote, or was about to."""
    if unfinished := schemas.parse(target.read(_UNFINISHED), schemas.EXPORTED_FILES):
        return dict(unfinished)
    if target.read(MANIFEST) is None:
        return {}
    try:
        return {path: entry["sha256"] for path, entry in open_version(target.url).files.items()}
    except DamagedError:
        raise InputError(f"{target.uri(MANIFEST)} is not from an export; choose another folder.") from None


def _copy(version: Version, path: str, sha256: str, target: Store) -> bool:
    if _stored_hash(target, path) == sha256:
        return False
    with target.scratch() as scratch:
        fs, source = files.filesystem(version.file_uri(path))
        copy = scratch / "copy"
        try:
            fs.get_file(source, str(copy))
        except FileNotFoundError:
            raise DamagedError(
                version.file_uri(path), "is missing; run the recipe again to rebuild it."
            ) from None
        if file_sha256(copy) != sha256:
            raise DamagedError(version.file_uri(path), "is corrupt; run the recipe with --refresh write.")
        target.write(path, copy)
    return True
