"""Plain tars, as webdataset, timm and Hugging Face datasets read them."""

import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardmill.formats.base import Rows
from shardmill.formats.general import GeneralWriter, Places, Sample, write_dataset_card
from shardmill.formats.index import Place
from shardmill.recipe.outputs import WebDatasetOutput

_BUFFER_BYTES = 1 << 20
_BLANK = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
# What lies between a header's name and size, between its size and checksum, and after that.
_OWNER, _TIME, _REST = _BLANK[100:124], _BLANK[136:148], _BLANK[156:]
_FIXED_SUM = sum(_OWNER + _TIME + b" " * 8 + _REST)


def tar_header(name: bytes, size: int) -> bytes:
    """What `tarfile` writes for a plain file with a short name, without its cost."""
    octal = b"%011o\0" % size
    checksum = b"%06o\0 " % (_FIXED_SUM + sum(name) + sum(octal))
    return b"".join((name.ljust(100, b"\0"), _OWNER, octal, _TIME, checksum, _REST))


class WebDatasetWriter(GeneralWriter[WebDatasetOutput]):
    suffix = ".tar"
    overhead = 6 * tarfile.BLOCKSIZE

    def store(
        self, details: dict[str, Any], rows: Rows, samples: Iterator[Sample], path: Path
    ) -> list[Places]:
        places = []
        with path.open("wb", buffering=_BUFFER_BYTES) as tar:
            for sample in samples:
                ends = {}
                for extension, data in sample.members(details).items():
                    tar.write(tar_header(f"{sample.key}.{extension}".encode(), len(data)))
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
