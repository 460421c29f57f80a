"""Plain tars, as webdataset, timm and Hugging Face datasets read them."""

import functools
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardmill.formats.base import Rows
from shardmill.formats.general import MASK_MEMBER, GeneralWriter, Places, Sample, write_dataset_card
from shardmill.formats.index import Place
from shardmill.recipe.outputs import WebDatasetOutput

_BUFFER_BYTES = 1 << 20
_BLANK = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
# What lies between a header's name and size, between its size and checksum, and after that.
_OWNER, _TIME, _REST = _BLANK[100:124], _BLANK[136:148], _BLANK[154:]
_FIXED_SUM = sum(_OWNER + _TIME + b" " * 8 + _REST[2:])


def tar_header(name: bytes, size: int) -> bytes:
    """What `tarfile` writes for a plain file with a short name, without its cost.

    A key and its extension take under 40 of the name's 100 bytes, and no image nears the size's 8 GiB.
    """
    middle, middle_sum = _size_fields(size)
    return b"%s%s%06o%s" % (name.ljust(100, b"\0"), middle, middle_sum + sum(name), _REST)


@functools.lru_cache(4096)
def _size_fields(size: int) -> tuple[bytes, int]:
    octal = b"%011o\0" % size
    return _OWNER + octal + _TIME, _FIXED_SUM + sum(octal)


class WebDatasetWriter(GeneralWriter[WebDatasetOutput]):
    suffix = ".tar"
    overhead = 6 * tarfile.BLOCKSIZE

    def store(
        self, details: dict[str, Any], rows: Rows, samples: Iterator[Sample], path: Path
    ) -> list[Places]:
        places: list[tuple[Place | None, ...]] = []
        shard, position = path.name, 0
        with path.open("wb", buffering=_BUFFER_BYTES) as tar:
            for sample in samples:
                image = Place.of(sample.image, shard, position + tarfile.BLOCKSIZE)
                mask = None
                for extension, data in sample.members(details).items():
                    if extension == MASK_MEMBER:
                        mask = Place.of(data, shard, position + tarfile.BLOCKSIZE)
                    size = len(data)
                    padding = -size % tarfile.BLOCKSIZE
                    tar.writelines(
                        (tar_header(f"{sample.key}.{extension}".encode(), size), data, bytes(padding))
                    )
                    position += tarfile.BLOCKSIZE + size + padding
                vector = None
                if sample.vector is not None:  # it ends the last member
                    vector = Place.of(
                        sample.vector.tobytes(), shard, position - padding - sample.vector.nbytes
                    )
                places.append((image, vector, mask))
            tar.write(bytes(2 * tarfile.BLOCKSIZE))
        return places

    def describe(self, info: dict[str, Any], folder: Path) -> None:
        super().describe(info, folder)
        write_dataset_card(info, folder)
