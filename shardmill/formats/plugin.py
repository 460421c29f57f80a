"""The writer of a format that an installed package adds. The plug-in stores each shard, and no more."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardmill.errors import ShardmillError
from shardmill.formats.base import Rows, Writer
from shardmill.formats.general import GeneralWriter, Sample
from shardmill.formats.index import INDEX
from shardmill.formats.removal import Removal
from shardmill.recipe.outputs import FormatPlugin


class PluginWriter(GeneralWriter[FormatPlugin]):
    """It does not know where the images lie, so it writes no index, and the loaders pass it over."""

    def store(self, details: dict[str, Any], rows: Rows, samples: Iterator[Sample], path: Path) -> list[Any]:
        self.options.write(samples, path)
        problem = f"The plug-in of the format {self.options.format!r}"
        if next(samples, None) is not None:
            raise ShardmillError(f"{problem} did not take every sample of {path.name}.")
        if self.suffix and not (path.is_file() and path.stat().st_size):
            raise ShardmillError(f"{problem} did not write the file {path.name}.")
        return [(None, None)] * len(rows.samples)

    def finish(self, written: list[pa.Table], folder: Path) -> None:
        super().finish(written, folder)
        (folder / INDEX).unlink(missing_ok=True)

    def remove(self, removal: Removal) -> set[str]:
        return Writer.remove(self, removal)


def writer_for(plugin: type[FormatPlugin]) -> type[Writer]:
    settings = {"version": (PluginWriter.version, plugin.version), "suffix": plugin.suffix}
    return type(f"{plugin.__name__}Writer", (PluginWriter,), settings)
