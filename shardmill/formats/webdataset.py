"""Plain tars, as webdataset, timm and Hugging Face datasets read them."""

import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardmill.formats.base import Rows
from shardmill.formats.general import GeneralWriter, Places, Sample, write_dataset_card
from shardmill.formats.index import Place
from shardmill.recipe.outputs import WebDatasetOutput


class WebDatasetWriter(GeneralWriter[WebDatasetOutput]):
    suffix = ".tar"
    overhead = 6 * tarfile.BLOCKSIZE

    def store(
        self, details: dict[str, Any], rows: Rows, samples: Iterator[Sample], path: Path
    ) -> list[Places]:
        places = []
        with path.open("wb") as tar:
            for sample in samples:
                ends = {}
                for extension, data in sample.members(details).items():
                    header = tarfile.TarInfo(f"{sample.key}.{extension}")
                    header.size = len(data)
                    tar.write(header.tobuf(tarfile.USTAR_FORMAT))
                    tar.write(data)
                    ends[extension] = tar.tell()
                    tar.write(bytes(-len(data) % tarfile.BLOCKSIZE))
                image = Place.of(sample.image, path.name, ends[details["extension"]] - len(sample.image))
                vector = None
                if sample.vector is not None:
                    vector = Place.of(sample.vector.tobytes(), path.name, ends["npy"] - sample.vector.nbytes)
                places.append((image, vector))
            tar.write(bytes(2 * tarfile.BLOCKSIZE))
        return places

    def describe(self, info: dict[str, Any], folder: Path) -> None:
        super().describe(info, folder)
        write_dataset_card(info, folder)
