"""What a writer is given to take samples out of an output that it published."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from shardmill.errors import DamagedError
from shardmill.store import files
from shardmill.store.objects import file_sha256
from shardmill.store.versions import Version


@dataclass(frozen=True)
class Removal:
    """`samples` are the version's kept ones, with only the columns that it published. `gone` marks some."""

    version: Version
    format: str
    samples: pa.Table
    objects: pa.Table
    gone: np.ndarray
    # Gives an empty folder, whose files join the new output when the block ends.
    writing: Callable[[], AbstractContextManager[Path]]
    # Gives the indices and distances of the exact k nearest among a matrix's own rows: (matrix, k, metric).
    neighbors: Callable[[np.ndarray, int, str], tuple[np.ndarray, np.ndarray]]

    @property
    def names(self) -> list[str]:
        """The output's files, by their paths in its folder."""
        prefix = f"{self.format}/"
        return [path.removeprefix(prefix) for path in self.version.files if path.startswith(prefix)]

    def file(self, name: str) -> AbstractContextManager[Path]:
        return checked_file(self.version, f"{self.format}/{name}")


@contextmanager
def checked_file(version: Version, path: str) -> Iterator[Path]:
    """A published file on this machine's disk. Damage must not pass into a file with a new hash."""
    with files.local_copy(version.file_uri(path)) as copy:
        if file_sha256(copy) != version.manifest["files"][path]["sha256"]:
            raise DamagedError(version.file_uri(path), "is corrupt; run the recipe with --refresh write.")
        yield copy
