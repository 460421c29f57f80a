"""What a run added to the store, read from the times of the objects that its version uses."""

import math
from collections.abc import Iterable

from shardmill.store.history import History
from shardmill.store.objects import Store
from shardmill.store.segments import INDEX, parse_segment
from shardmill.store.versions import Version
from shardmill.store.walking import ObjectInfo
from shardmill.threads import thread_map

# A disk's clock ticks coarsely.
_TICK_SECONDS = 0.02


def bytes_added(history: History, version: Version, since: float) -> int:
    """In the version's folder, the cache and the downloads. A hard link adds nothing; a copy on S3 does."""
    store, start = history.store, since - _TICK_SECONDS if history.store.is_local else math.floor(since)
    ours, earlier = (history.record(name) for name in (version.version, version.manifest.get("previous")))
    new = set(ours.uses if ours else ()) - set(earlier.uses if earlier else ())
    objects = objects_of(store, [*new, history.folder(version.version)])
    return sum(info.size for info in objects.values() if info.modified >= start and info.links <= 1)


def objects_of(store: Store, uses: Iterable[str]) -> dict[str, ObjectInfo]:
    """The objects of these segments, and those under these folders."""
    uses = set(uses)
    segments = {used for used in uses if parse_segment(used + INDEX)}
    folders = {name.rpartition("/")[0] for name in segments} | (uses - segments)
    return {
        path: info
        for listed in thread_map(store.list, folders, 1 if store.is_local else 16)
        for path, info in listed.items()
        if not (segment := parse_segment(path)) or segment.name in segments
    }
