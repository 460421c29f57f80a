"""What was parsed or unpacked from a file once, kept in the store's cache while the file is unchanged."""

import contextlib
import hashlib
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError
from shardmill.samples.schema import with_columns
from shardmill.sources.result import Found
from shardmill.sources.secrets import without_secrets
from shardmill.store import files, tombstones
from shardmill.store.keys import key_of
from shardmill.store.objects import Store
from shardmill.store.results import Result, find_result, save_result

VERSION = 4
PACK_BYTES = 256 << 20


class Packer:
    """Appends files to packs. Put the pack's name in the `uri` column: it becomes the stored pack's URI."""

    def __init__(self, folder: Path, prefix: str = "", forgotten: frozenset[str] = frozenset()) -> None:
        self.packs: dict[str, Path] = {}
        self._folder, self._prefix, self._forgotten = folder, prefix, forgotten
        self._file: IO[bytes] | None = None

    def add(self, *pieces: bytes | IO[bytes]) -> tuple[str, int, int]:
        """Append one file's content. Returns the pack's name, and the offset and length."""
        if self._file is None or self._file.tell() >= PACK_BYTES:
            self.close()
            self._folder.mkdir(exist_ok=True)
            path = self._folder / f"{self._prefix}{len(self.packs):05d}.pack"
            self.packs[path.name], self._file = path, path.open("w+b")
        start = self._file.tell()
        for piece in pieces:
            if isinstance(piece, bytes):
                self._file.write(piece)
            else:
                shutil.copyfileobj(piece, self._file)
        if self._forgotten and _sha256_from(self._file, start) in self._forgotten:
            self._file.seek(start)
            self._file.write(tombstones.STUB)
            self._file.truncate()
        return next(reversed(self.packs)), start, self._file.tell() - start

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _sha256_from(file: IO[bytes], start: int) -> str:
    file.seek(start)
    return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def folder_for(inputs: Sequence[object]) -> str:
    return f"cache/unpacked/{key_of(VERSION, *inputs)}"


def remembered(store: Store, folder: str, build: Callable[[Packer], Found]) -> Found:
    """What `build` gives, without secrets, and from the store if it is intact there."""
    if result := find_result(store, folder):
        with contextlib.suppress(DamagedError):
            return _load(result)
    with store.scratch() as scratch:
        with contextlib.closing(Packer(scratch, forgotten=tombstones.load(store).sha256s)) as packer:
            found = build(packer)
        tables = {
            "samples.parquet": without_secrets(found.samples, set(found.samples.column_names) - {"uri"})
        }
        if found.objects is not None:
            tables["objects.parquet"] = found.objects
        summary = {"classes": found.classes, "categories": found.categories, "notes": found.notes}
        return _load(save_result(store, folder, {**packer.packs, **tables}, files.redact_within(summary)))


def _load(result: Result) -> Found:
    samples = result.table("samples.parquet")
    if packs := [name for name in result.hashes if name.endswith(".pack")]:
        uris = pa.array(map(result.uri, packs)).take(pc.index_in(samples["uri"], pa.array(packs)))
        samples = with_columns(samples, {"uri": pc.coalesce(uris, samples["uri"])})
    objects = result.table("objects.parquet") if "objects.parquet" in result.hashes else None
    return Found(samples, objects, *(result.summary[name] for name in ("classes", "categories", "notes")))
