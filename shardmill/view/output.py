"""Images and masks as a version's output stores them."""

import threading
from contextlib import suppress

import numpy as np
import pyarrow as pa

from shardmill.errors import DamagedError
from shardmill.formats.index import IMAGE_PLACE, INDEX, MASK_PLACE, read_places
from shardmill.samples.rows import rows_of_images
from shardmill.store.versions import MANIFEST, Version
from shardmill.view.lazy import once
from shardmill.view.table import rows_of

_COLUMNS = ["id", "width", "height", *IMAGE_PLACE.names, *MASK_PLACE.names]


class Output:
    """Of those with an index, the one whose images are largest.

    Only the rows that are asked for are looked up and checked: all would take longer than a first screen.
    """

    def __init__(self, version: Version, samples: pa.Table) -> None:
        def size(format: str) -> float:
            resize = version.outputs[format].get("resize")
            return resize if isinstance(resize, int) else np.inf

        self._version, self._samples, self._files = version, samples, version.files
        indexed = [format for format in version.outputs if f"{format}/{INDEX}" in self._files]
        self._format = max(indexed, key=size, default="")
        self.index = once(self._read_index)
        self._holders = once(lambda: rows_of_images(samples))
        self._lock = threading.Lock()
        self._places: dict[int, int] = {}

    def locate(self, rows: list[int]) -> None:
        """Look up these samples, which takes no longer than one does."""
        if (index := self.index()) is None:
            return
        with self._lock:
            new = [row for row in map(self._holder, rows) if row is not None and row not in self._places]
            ids = [self._samples["id"][row].as_py() for row in new]
            self._places.update(zip(new, rows_of(index, ids), strict=True))

    def side(self, row: int) -> int:
        """The longer side of its image here, or 0."""
        place = self._place(row)
        return max(place[name][0].as_py() for name in ("width", "height")) if place else 0

    def image(self, row: int) -> bytes | None:
        return self._read(self._place(row), IMAGE_PLACE)

    def mask(self, row: int) -> bytes | None:
        return self._read(self._place(row), MASK_PLACE) if self._holder(row) == row else None

    def _holder(self, row: int) -> int | None:
        """The sample itself if it was kept, else an identical file that was."""
        if self._is_kept(row):
            return row
        if (image := self._samples["image"][row].as_py()) is None:
            return None
        return twin if self._is_kept(twin := int(self._holders()[image])) else None

    def _is_kept(self, row: int) -> bool:
        return bool(self._samples["status"][row].as_py() == "kept")

    def _place(self, row: int) -> pa.Table | None:
        if (holder := self._holder(row)) is None or (index := self.index()) is None:
            return None
        if holder not in self._places:
            self.locate([holder])
        return index.slice(at, 1) if (at := self._places[holder]) >= 0 else None

    def _read_index(self) -> pa.Table | None:
        """None also if it is damaged, since the sources may still serve."""
        with suppress(DamagedError):
            return self._version.table(f"{self._format}/{INDEX}", _COLUMNS) if self._format else None
        return None

    def _read(self, place: pa.Table | None, columns: pa.Schema) -> bytes | None:
        if not place or columns.names[0] not in place.column_names:
            return None
        file, offset, length, _ = (place[name][0].as_py() for name in columns.names)
        if (
            not 0
            <= offset
            <= offset + length
            <= self._files.get(f"{self._format}/{file}", {}).get("bytes", -1)
        ):
            raise DamagedError(
                self._version.file_uri(f"{self._format}/{INDEX}"),
                f"does not fit {MANIFEST}; delete their version and run the recipe again.",
            )
        return next(read_places(self._version, self._format, place, columns))
