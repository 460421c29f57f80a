"""One cached copy of a folder's small indexes, so that reading those of many nights takes one request.

It is for the downloads and their tokens, whose segments are a stored format and are never merged.
"""

import contextlib
from collections.abc import Mapping

import pyarrow as pa

from shardmill.errors import DamagedError
from shardmill.store.keys import key_of
from shardmill.store.objects import Store
from shardmill.store.results import Result, read_marker, save_result
from shardmill.store.tiers import MOST_SMALL
from shardmill.store.walking import ObjectInfo
from shardmill.threads import thread_map

_FILE = "indexes.parquet"
_SMALL_BYTES = 256 << 10


def read_bundle(store: Store, folder: str, objects: Mapping[str, ObjectInfo]) -> dict[str, bytes]:
    """The bundled files, by path, that are still as `objects` lists them."""
    if store.is_local or folder.startswith("cache/") or len(objects) <= MOST_SMALL:
        return {}
    with contextlib.suppress(DamagedError):
        if bundle := _bundle(store, folder):
            rows = bundle.table(_FILE).to_pylist()
            etags = {path: info.etag for path, info in objects.items()}
            return {row["path"]: row["data"] for row in rows if etags.get(row["path"]) == row["etag"]}
    return {}


def renew_bundle(store: Store, folder: str, indexes: Mapping[str, ObjectInfo]) -> None:
    """Bundle a folder's indexes anew, if many of the small ones are not in the bundle."""
    small = {path: info for path, info in indexes.items() if info.size < _SMALL_BYTES}
    known = read_bundle(store, folder, indexes)
    if len(small.keys() - known.keys()) <= MOST_SMALL:
        return
    data = thread_map(lambda path: known.get(path) or store.read(path), small, 16)
    columns = {"path": list(small), "etag": [info.etag for info in small.values()]}
    table = pa.table(columns | {"data": pa.array(data, pa.large_binary())}).drop_null()
    old, new = _bundle(store, folder), save_result(store, _folder(folder), {_FILE: table})
    if old and old.hashes != new.hashes:
        store.delete(old.path(_FILE))


def _folder(folder: str) -> str:
    return f"cache/bundles/{key_of(folder)}"


def _bundle(store: Store, folder: str) -> Result | None:
    marker = read_marker(store, _folder(folder))
    return marker[0] if marker else None
