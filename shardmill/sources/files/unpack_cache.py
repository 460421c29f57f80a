"""What was parsed or unpacked from a file once, kept in the store's cache while the file is unchanged."""

import contextlib
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError
from shardmill.samples.schema import with_columns
from shardmill.sources.result import Found
from shardmill.store.keys import key_of
from shardmill.store.objects import Store
from shardmill.store.results import Result, find_result, save_result

VERSION = 3
PACK_BYTES = 256 << 20


class Packer:
    """Appends files to packs. Put the pack's name in the `uri` column: it becomes the stored pack's URI."""

    def __init__(self, folder: Path) -> None:
        self.packs: dict[str, Path] = {}
        self._folder = folder
        self._file: IO[bytes] | None = None

    def add(self, content: bytes | IO[bytes]) -> tuple[str, int, int]:
        """The pack's name, and the content's offset and length."""
        if self._file is None or self._file.tell() >= PACK_BYTES:
            self.close()
            path = self._folder / f"{len(self.packs):05d}.pack"
            self.packs[path.name], self._file = path, path.open("wb")
        start = self._file.tell()
        if isinstance(content, bytes):
            self._file.write(content)
        else:
            shutil.copyfileobj(content, self._file)
        return next(reversed(self.packs)), start, self._file.tell() - start

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def folder_for(inputs: Sequence[object]) -> str:
    return f"cache/unpacked/{key_of(VERSION, *inputs)}"


def remembered(store: Store, folder: str, build: Callable[[Packer], Found]) -> Found:
    """What `build` gives, from the store if it is whole there."""
    if result := find_result(store, folder):
        with contextlib.suppress(DamagedError):
            return _load(result)
    with store.scratch() as scratch:
        with contextlib.closing(Packer(scratch)) as packer:
            found = build(packer)
        tables = {"samples.parquet": found.samples}
        if found.objects is not None:
            tables["objects.parquet"] = found.objects
        summary = {"classes": found.classes, "categories": found.categories, "notes": found.notes}
        return _load(save_result(store, folder, {**packer.packs, **tables}, summary))


def _load(result: Result) -> Found:
    samples = result.table("samples.parquet")
    if packs := [name for name in result.hashes if name.endswith(".pack")]:
        uris = pa.array(map(result.uri, packs)).take(pc.index_in(samples["uri"], pa.array(packs)))
        samples = with_columns(samples, {"uri": uris})
    objects = result.table("objects.parquet") if "objects.parquet" in result.hashes else None
    return Found(samples, objects, *(result.summary[name] for name in ("classes", "categories", "notes")))
