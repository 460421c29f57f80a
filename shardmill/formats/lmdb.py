"""LMDB shards, whose keys and values are the names and contents of WebDataset's files."""

import ctypes
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from shardmill.formats.base import Rows
from shardmill.formats.general import MASK_MEMBER, GeneralWriter, Places, Sample
from shardmill.formats.index import Place
from shardmill.formats.lmdbdict_file import write_lmdbdict
from shardmill.recipe.outputs import LmdbOutput


class LmdbWriter(GeneralWriter[LmdbOutput]):
    suffix = ".lmdb"
    # A large value fills whole pages.
    overhead = 2560

    def store(
        self, details: dict[str, Any], rows: Rows, samples: Iterator[Sample], path: Path
    ) -> list[Places]:
        written = []

        def items() -> Iterator[tuple[str, bytes]]:
            for sample in samples:
                written.append((sample.key, 0 if sample.vector is None else sample.vector.nbytes))
                for extension, data in sample.members(details).items():
                    yield f"{sample.key}.{extension}", data

        write_lmdbdict(path, items())
        with (
            lmdb.open(str(path), subdir=False, lock=False, readonly=True) as database,
            database.begin(buffers=True) as transaction,
        ):
            start = _map_start(database, transaction)

            def place(name: str, last: int = 0) -> Place:
                value = transaction.get(name.encode(), b"")[-last:]
                return Place.of(bytes(value), path.name, _address(value) - start)

            return [
                (
                    place(f"{key}.{details['extension']}"),
                    place(f"{key}.npy", vector) if vector else None,
                    place(f"{key}.{MASK_MEMBER}") if details["layout"]["masks"] else None,
                )
                for key, vector in written
            ]


def _address(view: memoryview | bytes) -> int:
    return int(np.frombuffer(view, np.uint8).ctypes.data)


def _map_start(database: lmdb.Environment, transaction: lmdb.Transaction) -> int:
    """Where the file is mapped. A key lies in a leaf page, and a page begins with its own number."""
    page_size = int(database.stat()["psize"])
    page = _address(next(transaction.cursor().iternext(values=False))) // page_size * page_size
    return page - ctypes.c_size_t.from_address(page).value * page_size
