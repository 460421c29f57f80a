"""A dataset's versions in a store: which is latest, which are pinned, and what each one leans on."""

import json
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

from shardmill.errors import DamagedError
from shardmill.store import schemas
from shardmill.store.objects import Store
from shardmill.store.segments import INDEX, PACK
from shardmill.store.versions import LATEST, MANIFEST, Version, parse_manifest

DATASETS = "datasets"
ORIGINALS = "originals"
# Downloaded images lie in the sub-folder that has the number of their format.
PACKS, PACKS_FORMAT = f"{ORIGINALS}/packs", 1
RECORDS = "records"
PINS = "pins"


class Record(NamedTuple):
    """When a run that reached a version listed its sources, what it found, and what it used of the store."""

    listed_at: float
    uses: list[str]
    classes: list[str]
    sources: dict[str, int]


@dataclass(frozen=True)
class History:
    store: Store
    name: str

    def folder(self, version: str) -> str:
        return f"{DATASETS}/{self.name}/{version}"

    def record_path(self, version: str) -> str:
        return f"{RECORDS}/{self.name}/{version}.json"

    def unannounced_path(self, version: str) -> str:
        return f"{RECORDS}/{self.name}/{version}.unannounced"

    def parts_folder(self, version: str) -> str:
        """Where the write stage caches what it has done of a version."""
        return f"cache/write/{version}"

    def pin_path(self, version: str) -> str:
        return f"{PINS}/{self.name}/{version}"

    def latest(self) -> str | None:
        return _text(self.store.read(self.folder(LATEST)))

    def open(self, version: str | None) -> Version | None:
        """The version, if it has a valid manifest."""
        if version is None:
            return None
        path = f"{self.folder(version)}/{MANIFEST}"
        try:
            manifest = parse_manifest(self.store.read(path) or b"", self.store.uri(path))
        except DamagedError:
            return None
        return Version(self.store.uri(self.folder(version)), manifest)

    def record(self, version: str | None) -> Record | None:
        stored = schemas.parse(
            self.store.read(self.record_path(version)) if version else None, schemas.RECORD
        )
        return Record(*(stored[field] for field in Record._fields)) if stored else None

    def last_listing(self) -> Record:
        """What the latest version listed. While its manifest is lost, the newest record stands in for it."""
        if latest := self.open(self.latest()):
            return Record(0, [], latest.classes, latest.manifest["sources"])
        # Deleting the dataset's folder is the way to start afresh.
        paths = (
            self.store.list(f"{RECORDS}/{self.name}") if self.store.list(f"{DATASETS}/{self.name}") else {}
        )
        records = filter(None, (self.record(PurePosixPath(path).stem) for path in paths))
        return max(records, key=lambda record: record.listed_at, default=Record(0, [], [], {}))

    def save_record(self, version: str, record: Record) -> None:
        earlier = self.record(version) or record
        originals = (path for path in earlier.uses if path.startswith(f"{ORIGINALS}/"))
        uses = sorted({*record.uses, *originals})
        record = record._replace(listed_at=max(record.listed_at, earlier.listed_at), uses=uses)
        self.write_record(version, record)

    def write_record(self, version: str, record: Record) -> None:
        self.store.write_durably(self.record_path(version), json.dumps(record._asdict()).encode())

    def advance(self, version: str) -> bool:
        """Point `latest` at a complete version, unless it names a newer listing. True if it moved there."""
        path, wanted, moved = self.folder(LATEST), version, False
        while (current := _text(content := self.store.read(path))) != wanted:
            if self._supersedes(current, wanted):
                return False
            if wanted == version:
                self._flush(version)
                # Before the swap, so that no kill leaves a move that nobody will hear of.
                self.store.create(self.unannounced_path(version), uuid.uuid4().hex.encode())
            if self.store.swap(path, content, f"{wanted}\n".encode()):
                moved = wanted == version
                # Another run may have reached the displaced version meanwhile, from a newer listing.
                if current and self._supersedes(current, wanted):
                    wanted = current
        return moved

    def unannounced_move(self, version: str) -> uuid.UUID | None:
        """An id for the move that made this version the latest, until `mark_announced`."""
        token = self.store.read(self.unannounced_path(version))
        if token is None or self.latest() != version:
            return None
        # Hashed, since a power cut may leave any bytes.
        return uuid.uuid5(uuid.NAMESPACE_URL, f"{self.folder(version)}#{token.hex()}")

    def mark_announced(self, version: str) -> None:
        self.store.delete(self.unannounced_path(version))

    def _flush(self, version: str) -> None:
        """After a power cut, `latest` must name a complete version, with the downloads that it uses."""
        if not self.store.is_local:
            return
        record, paths = self.record(version), list(self.store.list(self.folder(version)))
        for used in record.uses if record else ():
            if used.startswith(f"{PACKS}/"):
                paths += [used + PACK, used + INDEX]
            elif used.startswith(f"{ORIGINALS}/"):
                paths += self.store.list(used)
        self.store.flush(*paths)

    def _supersedes(self, version: str | None, other: str) -> bool:
        ours, theirs = self.record(version), self.record(other)
        return bool(ours and theirs and ours.listed_at > theirs.listed_at and self.open(version))


def all_records(store: Store) -> Iterator[tuple[History, str, Record]]:
    """Each readable record of each dataset, with its version."""
    for path in store.list(RECORDS):
        if found := re.fullmatch(rf"{RECORDS}/([^/]+)/([0-9a-f]{{16}})\.json", path):
            history = History(store, found[1])
            if record := history.record(found[2]):
                yield history, found[2], record


def history_of(version: Version) -> History:
    """The history that a version's folder is part of."""
    return History(Store(version.uri.rsplit("/", 3)[0]), version.name)


def _text(content: bytes | None) -> str | None:
    text = (content or b"").decode(errors="replace").strip()
    return text if text.isalnum() else None
