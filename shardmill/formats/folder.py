"""`<split>/<class>/<id>.<extension>` for ImageFolder, with records and features beside the splits."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.formats.base import Rows
from shardmill.formats.general import GeneralWriter, Places, Sample, write_mask_file
from shardmill.formats.index import Place
from shardmill.formats.names import safe_names
from shardmill.formats.pictures import EXTENSIONS
from shardmill.formats.records import to_json
from shardmill.recipe.outputs import FolderOutput

# ImageFolder passes over any other extension, though it opens a file by its content.
_EXTENSIONS = EXTENSIONS | {"bmp": "bmp", "tiff": "tif", "ppm": "ppm"}


class FolderWriter(GeneralWriter[FolderOutput]):
    suffix = ".jsonl"

    def store(
        self, details: dict[str, Any], rows: Rows, samples: Iterator[Sample], path: Path
    ) -> list[Places]:
        # Among labelled images, one without a label lies outside the classes. ImageFolder needs one folder.
        folders = [f"{name}/" for name in self._class_folders()]
        folders.append("" if details["split_labelled"] else "unlabelled/")
        images, vectors, masks = [], [], []
        with path.open("wb") as lines:
            for sample in samples:
                extension = _EXTENSIONS.get(sample.record["format"], "jpg")
                name = f"{details['stem']}/{folders[sample.label]}{sample.key}.{extension}"
                (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
                (path.parent / name).write_bytes(sample.image)
                masks.append(mask := write_mask_file(sample, path.parent, details["stem"]))
                files = {"file": name} | ({"mask": mask.file} if mask else {})
                lines.write(f"{to_json(files | sample.record)}\n".encode())
                images.append(Place.of(sample.image, name, 0))
                if sample.vector is not None:
                    vectors.append(sample.vector)
        if not vectors:
            return [(image, None, mask) for image, mask in zip(images, masks, strict=True)]
        npy, matrix = path.with_suffix(".npy"), np.stack(vectors)
        np.save(npy, matrix)
        start = npy.stat().st_size - matrix.nbytes
        return [
            (image, Place.of(vector.tobytes(), npy.name, start + row * vector.nbytes), masks[row])
            for row, (image, vector) in enumerate(zip(images, matrix, strict=True))
        ]

    def dataset_facts(self, samples: pa.Table, objects: pa.Table) -> Any:
        # A new class whose name differs only in case may rename an old one's folder.
        folders, own = safe_names(self.dataset.classes), samples["label"].unique().to_pylist()
        return [super().dataset_facts(samples, objects), list(map(folders.get, own))]

    def describe(self, info: dict[str, Any], folder: Path) -> None:
        super().describe(info | {"folders": self._class_folders()}, folder)

    def _class_folders(self) -> list[str]:
        return list(safe_names(self.dataset.classes).values())
