"""Freeing old versions, and the cache and originals that no remaining version uses."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from shardmill.errors import InputError
from shardmill.store import files
from shardmill.store.history import DATASETS, ORIGINALS, PACKS, PACKS_FORMAT, PINS, RECORDS, History
from shardmill.store.leases import announce
from shardmill.store.objects import SCRATCH, Store
from shardmill.store.results import MARKER
from shardmill.store.segments import INDEX, PACK
from shardmill.store.versions import MANIFEST, newer_format
from shardmill.store.walking import ObjectInfo

_DAY = 86_400
_MARKERS = (f"/{MANIFEST}", f"/{MARKER}", INDEX)


@dataclass(frozen=True)
class Policy:
    keep_last: int
    keep_days: float
    # How long the work of a run that never published waits for the next run to take it up.
    unfinished_days: float
    # Only this dataset loses versions. By default, all do.
    dataset: str | None = None


@dataclass
class Garbage:
    """What can go. `versions` are named dataset/version, and `running` flows made gc leave things alone."""

    versions: list[str] = field(default_factory=list)
    running: list[str] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)

    def bytes_under(self, folder: str) -> int:
        return sum(size for path, size in self.sizes.items() if path.startswith(f"{folder}/"))

    def bytes_by_folder(self) -> dict[str, int]:
        folders = [*(f"{DATASETS}/{version}" for version in self.versions), "cache", ORIGINALS]
        return {folder: size for folder in folders if (size := self.bytes_under(folder))}

    def take(self, objects: Mapping[str, ObjectInfo]) -> None:
        self.sizes.update((path, info.size) for path, info in objects.items())


def check_store(store: Store, dataset: str | None) -> None:
    """`cache` is a common name, so a folder must be shown to be a store before its cache is freed."""
    if not any(files.exists(store.uri(path)) for path in (RECORDS, "cache/list")):
        raise InputError(f"{store.url} is not a shardmill store; name one with --store.")
    if dataset is not None and ("/" in dataset or not files.exists(store.uri(f"{RECORDS}/{dataset}"))):
        raise InputError(f"{store.url} has no dataset {dataset!r}; give --dataset a recipe's name.")


def collect(store: Store, policy: Policy, *, delete: bool) -> Garbage:
    """Find the garbage and, with `delete`, free it. Runs that start meanwhile wait."""
    with announce(store, "gc") as lease:
        garbage = _find(store, policy, sorted(set(lease.others("run"))))
        if delete:
            # Without its marker a result is invisible, so a gc that is killed leaves nothing half there.
            # Records go last: they let the next gc finish the job.
            for turn in range(3):
                store.delete(*(path for path in garbage.sizes if _turn(path) == turn))
            store.remove_empty_folders(*(f"{DATASETS}/{version}" for version in garbage.versions))
            if not garbage.running:
                # Scratch stays, because a run that starts now writes its lease through it.
                store.remove_empty_folders(*{_top(path) for path in garbage.sizes} - {SCRATCH})
        return garbage


def _turn(path: str) -> int:
    return 0 if path.endswith(_MARKERS) else 2 if path.startswith(f"{RECORDS}/") else 1


def _top(path: str) -> str:
    return "/".join(path.split("/")[:2])


def _find(store: Store, policy: Policy, running: list[str]) -> Garbage:
    garbage, now = Garbage(running=running), time.time()
    records, pins = store.list(RECORDS), store.list(PINS)
    published, originals = store.list(DATASETS), store.list(ORIGINALS)
    _refuse_newer_formats(store, published, originals)
    datasets = _versions_by_dataset(published, records)
    used: set[str] = set()
    released: set[str] = set()
    spared_folders = ["cache", ORIGINALS] if running else []
    for name, versions in datasets.items():
        history = History(store, name)
        known = {version: history.record(version) for version in versions}
        whole = [
            version for version in versions if f"{history.folder(version)}/{MANIFEST}" in versions[version]
        ]
        reached = {
            version: record.listed_at if (record := known[version]) else _newest(objects.values())
            for version, objects in versions.items()
        }
        kept = {history.latest(), *sorted(whole, key=reached.__getitem__)[-policy.keep_last :]}
        for version, objects in versions.items():
            record = known[version]
            days = policy.keep_days if version in whole else policy.unfinished_days
            if (
                version in kept
                or name in running
                or policy.dataset not in (None, name)
                or history.pin_path(version) in pins
                or (objects and now - reached[version] < days * _DAY)
            ):
                used.update(record.uses if record else ())
                if record is None and version in whole:
                    spared_folders.append(ORIGINALS)  # nothing says which of them it needs
                continue
            released.update(record.uses if record else ())
            garbage.versions += [f"{name}/{version}"] if objects else []
            garbage.take(objects)
            if not running:
                own = history.record_path(version), history.unannounced_path(version)
                garbage.take({path: records[path] for path in own if path in records})
    for folder in {"cache", ORIGINALS}.difference(spared_folders):
        for unit, objects in _units(originals if folder == ORIGINALS else store.list(folder)).items():
            owners = set(_lineage(unit))
            # An hour spares the lease that a starting run is writing.
            grace = 3600 if SCRATCH in owners else policy.unfinished_days * _DAY
            if used.isdisjoint(owners) and (owners & released or now - _newest(objects.values()) >= grace):
                garbage.take(objects)
    return garbage


def _refuse_newer_formats(store: Store, published: Iterable[str], originals: Iterable[str]) -> None:
    """Datasets share the originals, and only the release that wrote a version knows which ones it needs."""
    for path in published:
        if manifest := re.fullmatch(rf"{DATASETS}/([^/]+)/([^/]+)/{re.escape(MANIFEST)}", path):
            History(store, manifest[1]).open(manifest[2])
    for path in originals:
        if (pack := re.match(rf"{PACKS}/([0-9]+)/", path)) and int(pack[1]) > PACKS_FORMAT:
            raise newer_format(store.uri(f"{PACKS}/{pack[1]}"), int(pack[1]), PACKS_FORMAT)


def _versions_by_dataset(
    objects: Mapping[str, ObjectInfo], records: Iterable[str]
) -> dict[str, dict[str, dict[str, ObjectInfo]]]:
    datasets: dict[str, dict[str, dict[str, ObjectInfo]]] = defaultdict(dict)
    for path, info in objects.items():
        steps = path.split("/", 3)
        if len(steps) == 4 and _is_version(steps[2]):
            datasets[steps[1]].setdefault(steps[2], {})[path] = info
    for path in records:
        steps = path.removesuffix(".json").split("/")
        if len(steps) == 3 and _is_version(steps[2]):
            datasets[steps[1]].setdefault(steps[2], {})
    return datasets


def _is_version(name: str) -> bool:
    return len(name) == 16 and set(name) <= set("0123456789abcdef")


def _units(objects: Mapping[str, ObjectInfo]) -> dict[str, dict[str, ObjectInfo]]:
    """Objects by what they stay or go with: a segment, or a result's folder. Anything else stands alone."""
    results = {path.rsplit("/", 1)[0] for path in objects if path.endswith(f"/{MARKER}")}
    units: dict[str, dict[str, ObjectInfo]] = defaultdict(dict)
    for path, info in objects.items():
        folder = path.rsplit("/", 1)[0]
        units[folder if folder in results else path.removesuffix(INDEX).removesuffix(PACK)][path] = info
    return units


def _lineage(path: str) -> Iterator[str]:
    while "/" in path:
        yield path
        path = path.rsplit("/", 1)[0]


def _newest(objects: Iterable[ObjectInfo]) -> float:
    return max((info.modified for info in objects), default=0.0)
