"""CIFAR-10's binary layout: for each image a label byte, then red, green and blue planes of 32 by 32."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image, ImageOps

from shardmill.errors import InputError
from shardmill.formats.base import Part, Rows, Writer
from shardmill.formats.names import safe_names
from shardmill.formats.removal import Removal
from shardmill.images import decode
from shardmill.recipe.research_outputs import CifarBinOutput
from shardmill.samples.codes import places

SIDE = 32
RECORD = np.dtype([("label", np.uint8), ("planes", np.uint8, (3, SIDE, SIDE))])
MAX_CLASSES = 256


def to_records(labels: np.ndarray | int, planes: np.ndarray) -> np.ndarray:
    """Records from labels and uint8 pictures of shape (n, 3, 32, 32)."""
    records = np.empty(len(planes), RECORD)
    records["label"], records["planes"] = labels, planes
    return records


def open_records(path: Path, name: str) -> np.ndarray:
    """The file's records, memory-mapped. Errors call it `name`."""
    size = path.stat().st_size
    if not size or size % RECORD.itemsize:
        raise InputError(
            f"{name} is cut off or is not CIFAR's binary layout: its {size:,} bytes are not one or more "
            f"records of {RECORD.itemsize:,}; write it again."
        )
    return np.memmap(path, RECORD, "r")


class CifarBinWriter(Writer[CifarBinOutput]):
    """`<split>_data.bin`, class by class, in source order within a class."""

    def plan(self, samples: pa.Table) -> list[Part]:
        if len(self.dataset.classes) > MAX_CLASSES:
            raise InputError(
                f"The cifar_bin output has one byte for a label, so it holds at most {MAX_CLASSES} classes, "
                f"and there are {len(self.dataset.classes)}; use fewer classes or another format."
            )
        labels = places(samples["label"], self.dataset.classes)
        if (unlabelled := np.flatnonzero(labels < 0)).size:
            raise InputError(
                f"The cifar_bin output needs a label for each image, and {samples['source'][unlabelled[0]]} "
                f"is the first of {len(unlabelled):,} without; label them or use another format."
            )
        order = np.argsort(labels, kind="stable")
        order = np.repeat(order, samples["repeat"].to_numpy()[order])
        stems = safe_names(sorted(samples["split"].unique().to_pylist()))
        return [
            Part(
                stem, order[pc.equal(samples["split"], split).to_numpy()[order]], {"file": f"{stem}_data.bin"}
            )
            for split, stem in stems.items()
        ]

    def write(self, details: dict[str, Any], rows: Rows, folder: Path) -> pa.Table:
        labels = places(rows.samples["label"], self.dataset.classes)
        with (folder / details["file"]).open("wb") as file:
            for data, label in zip(rows.images(), labels, strict=True):
                file.write(to_records(label, _planes(data)[None]).tobytes())
        return pa.table({"file": [details["file"]]})

    def remove(self, removal: Removal) -> set[str]:
        dropped = set()
        for part in self.plan(removal.samples):
            name, gone = part.details["file"], removal.gone[part.rows]
            if gone.any():
                dropped.add(name)
            if gone.any() and not gone.all():
                with removal.file(name) as path, removal.writing() as folder:
                    open_records(path, name)[~gone].tofile(folder / name)
        return dropped


def _planes(data: bytes) -> np.ndarray:
    picture = decode(data, at_least=(4 * SIDE, 4 * SIDE))
    if picture.size != (SIDE, SIDE):
        picture = ImageOps.fit(picture, (SIDE, SIDE), Image.Resampling.BICUBIC)
    return np.asarray(picture).transpose(2, 0, 1)
