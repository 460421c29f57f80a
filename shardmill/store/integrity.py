"""Checking a version's files against its manifest, and copying them out."""

import json
from concurrent.futures import ThreadPoolExecutor

from shardmill.errors import DamagedError, InputError
from shardmill.store import files
from shardmill.store.objects import SCRATCH, Store, file_sha256
from shardmill.store.shapes import fits, is_text, load_json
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


def export(version: Version, destination: str) -> int:
    """Make a folder hold a checked copy of the version, and return how many files had to be copied.

    An earlier export there is replaced. Files that no export put there are left alone.
    """
    target = Store(files.absolute(destination))
    in_a_dataset = any(
        _is_file(files.join(folder, LATEST)) for folder in (target.url, target.url.rsplit("/", 1)[0])
    )
    if in_a_dataset or target.uri("").startswith(files.join(version.uri, "")):
        raise InputError(f"{destination} is inside a dataset; export to a folder outside the store.")
    entries, earlier = version.files, _earlier_export(target)
    for path in entries.keys() - earlier:
        if files.exists(target.uri(path)) and target.measure(path)["sha256"] != entries[path]["sha256"]:
            raise InputError(f"{target.uri(path)} is not from an export; move it, or choose another folder.")
    # Until the manifest is back the folder is no dataset, and this list says which files are ours.
    target.write(_UNFINISHED, json.dumps(sorted({*entries, *earlier})).encode())
    target.delete(MANIFEST)
    with ThreadPoolExecutor(8) as pool:
        copied = sum(pool.map(lambda path: _copy(version, path, entries[path]["sha256"], target), entries))
    target.delete(*(earlier - entries.keys()))
    target.write(MANIFEST, files.read_bytes(version.file_uri(MANIFEST)))
    target.delete(_UNFINISHED)
    target.remove_empty_folders(*{path.split("/")[0] for path in [SCRATCH, *earlier]})
    return copied


def _is_file(uri: str) -> bool:
    fs, path = files.filesystem(uri)
    return bool(fs.isfile(path))


def _earlier_export(target: Store) -> set[str]:
    if fits(unfinished := load_json(target.read(_UNFINISHED)), [is_text]):
        return {path for path in unfinished if ".." not in path.split("/")}
    if target.read(MANIFEST) is None:
        return set()
    try:
        return set(open_version(target.url).files)
    except DamagedError:
        raise InputError(f"{target.uri(MANIFEST)} is not from an export; choose another folder.") from None


def _copy(version: Version, path: str, sha256: str, target: Store) -> bool:
    if files.exists(target.uri(path)) and target.measure(path)["sha256"] == sha256:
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
            raise DamagedError(version.file_uri(path), "is damaged; run the recipe with --refresh write.")
        target.write(path, copy)
    return True
