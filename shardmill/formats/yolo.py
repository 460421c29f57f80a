"""`images/<split>/`, `labels/<split>/` and `data.yaml`, as Ultralytics reads them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import yaml

from shardmill.errors import InputError
from shardmill.formats.base import Part, Rows
from shardmill.formats.coco import LooseImagesWriter
from shardmill.formats.general import Places, Sample
from shardmill.formats.removal import Removal
from shardmill.recipe.outputs import YoloOutput

DESCRIPTION = "data.yaml"


class YoloWriter(LooseImagesWriter[YoloOutput]):
    version = 1

    def plan(self, samples: pa.Table, earlier: pa.Table | None = None) -> list[Part]:
        if len(samples) and not self.dataset.has_objects:
            raise InputError(
                "The yolo output needs boxes or polygons, and no source has any; for classes of whole "
                "images, use format: folder."
            )
        return super().plan(samples, earlier)

    def store(
        self, details: dict[str, Any], rows: Rows, samples: Iterator[Sample], path: Path
    ) -> list[Places]:
        labels = path.parent / "labels" / details["stem"]
        labels.mkdir(parents=True, exist_ok=True)
        (path.parent / "images").mkdir(exist_ok=True)
        numbers = {name: number for number, name in enumerate(self.dataset.classes)}

        def labelled() -> Iterator[Sample]:
            for sample in samples:
                (labels / f"{sample.key}.txt").write_bytes("".join(self._lines(sample, numbers)).encode())
                yield sample

        return super().store(details | {"stem": f"images/{details['stem']}"}, rows, labelled(), path)

    def describe(self, info: dict[str, Any], folder: Path) -> None:
        super().describe(info, folder)
        stems = [split["filenames"][0].rpartition("-")[0] for split in info["splits"].values()]
        # Without `path`, readers start at this file's folder.
        description: dict[str, Any] = {stem: f"images/{stem}" for stem in stems if stem != "path"}
        description |= {"nc": len(info["classes"]), "names": dict(enumerate(info["classes"]))}
        text = yaml.safe_dump(description, allow_unicode=True, sort_keys=False)
        (folder / DESCRIPTION).write_bytes(text.encode())

    def remove(self, removal: Removal) -> set[str]:
        dropped = super().remove(removal)
        images = (name.removeprefix("images/") for name in dropped if name.startswith("images/"))
        return dropped | {f"labels/{name.rpartition('.')[0]}.txt" for name in images}

    def _lines(self, sample: Sample, numbers: dict[str, int]) -> Iterator[str]:
        objects = json.loads(sample.record["objects"])
        objects = [found for found in objects if self.options.crowds or not found.get("iscrowd")]
        # COCO's objects have boxes of their own, which most users want. YOLO's polygons have none.
        shapes = self.options.shapes or ("boxes" if self.dataset.categories else "polygons")
        # Readers take a file's lines for all boxes or all polygons.
        as_polygons = shapes == "polygons" and any(found.get("polygons") for found in objects)
        size = np.array([sample.record["width"], sample.record["height"]])
        for found in objects:
            x, y, width, height = found["bbox"]
            near, far = np.clip(np.array([[x, y], [x + width, y + height]]) / size, 0, 1)
            if not as_polygons:
                values = np.concatenate([(near + far) / 2, far - near])
            elif found.get("polygons"):
                values = np.clip(_one_outline(found["polygons"]) / size, 0, 1).ravel()
            else:
                values = np.array([*near, far[0], near[1], *far, near[0], far[1]])
            yield f"{numbers[found['label']]} {' '.join(f'{value:.6f}' for value in values)}\n"


def _one_outline(polygons: list[list[float]]) -> np.ndarray:
    """A line holds one polygon, so an object's parts are joined at their nearest points, there and back."""
    outline, *parts = (np.reshape(polygon, (-1, 2)) for polygon in polygons)
    for part in parts:
        step, own_step = len(outline) // 1000 + 1, len(part) // 1000 + 1
        distances = np.square(outline[::step, None] - part[::own_step]).sum(axis=2)
        at, own = np.multiply(np.unravel_index(distances.argmin(), distances.shape), (step, own_step))
        outline = np.concatenate([outline[: at + 1], part[own:], part[: own + 1], outline[at:]])
    return outline
