"""A remote store's arrays on this machine's disk, which spares each stage of a run the download."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

# One for each run in this process. A file's name is its SHA-256.
_folders: list[Path] = []


@contextlib.contextmanager
def keeping_arrays() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="shardmill-", ignore_cleanup_errors=True) as folder:
        _folders.append(Path(folder))
        try:
            yield
        finally:
            _folders.remove(Path(folder))


def keep(path: Path, sha256: str) -> None:
    """For a file in the temp folder that was just checked or stored."""
    for folder in _folders[-1:] if path.suffix == ".npy" else ():
        with contextlib.suppress(OSError):
            os.link(path, folder / sha256)


@contextlib.contextmanager
def kept(sha256: str) -> Iterator[Path | None]:
    """Under a name of its own, since the run that kept it may end meanwhile."""
    with tempfile.TemporaryDirectory(prefix="shardmill-") as own:
        for folder in list(_folders):
            with contextlib.suppress(OSError):
                os.link(folder / sha256, Path(own, sha256))
        yield next(Path(own).iterdir(), None)
