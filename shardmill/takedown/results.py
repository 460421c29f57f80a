"""The cached results and downloaded archives that may hold an image. They can only go whole."""

import re
from collections.abc import Iterable, Mapping

from shardmill.sources.files.opener import download_folder
from shardmill.store import files
from shardmill.store.history import ORIGINALS
from shardmill.store.objects import Store
from shardmill.store.ownership import owned_units
from shardmill.store.results import MARKER
from shardmill.store.segments import parse_segment
from shardmill.store.walking import ObjectInfo
from shardmill.takedown.catalog import Entry

_FILES = f"{ORIGINALS}/files"
# An archive's members are unpacked whether or not a version lists them.
_UNPACKED = "cache/unpacked/"
_is_on_the_hub = re.compile(r"/datasets/.+/resolve/.+\.parquet/").search


def cached_results(store: Store, clean: Iterable[Entry], holding: Iterable[Entry]) -> dict[str, ObjectInfo]:
    """Every result but those that have no files, and those that only versions without the image use."""
    spared = {path for path in _uses(clean) - _uses(holding) if not path.startswith(_UNPACKED)}
    found: dict[str, ObjectInfo] = {}
    for unit, objects in owned_units(store, "cache").items():
        is_segment = any(map(parse_segment, objects))
        # A record names a version's written parts by their folder.
        is_spared = unit in spared or "/".join(unit.split("/")[:3]) in spared
        if not (is_segment or is_spared or list(objects) == [f"{unit}/{MARKER}"]):
            found |= objects
    return found


def archives(store: Store, members: Mapping[Entry, set[str]]) -> dict[str, ObjectInfo]:
    """The downloaded files in which each version found these sources."""
    units, folders = owned_units(store, _FILES), set()
    for entry, sources in members.items():
        used = {path for path in _uses([entry]) if path.startswith(f"{_FILES}/")}
        listed = entry.version.manifest.get("recipe", {}).get("sources", []) if entry.version else []
        pinned = {source["uri"]: source["sha256"] for source in listed if source.get("sha256")}
        for source in filter(files.is_web, sources):
            starts = [source[:end] for end, letter in enumerate(source) if letter == "/"]
            named = {download_folder(start, None) for start in starts}
            for uri, sha256 in pinned.items():
                if uri in starts or ("?" in source and uri.startswith(source.partition("?")[0])):
                    named.add(download_folder(uri, sha256))
            # The hub's files lie under hashes that only the hub can tell.
            folders |= (named & units.keys()) or (used if _is_on_the_hub(source) else set())
    return {path: info for folder in folders & units.keys() for path, info in units[folder].items()}


def _uses(entries: Iterable[Entry]) -> set[str]:
    return {path for entry in entries if (record := entry.history.record(entry.name)) for path in record.uses}
