"""Local files for libraries that can't use S3 themselves, and outputs that appear whole or not at all."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from shardmill.errors import InputError
from shardmill.store import files

AnyPath = str | os.PathLike[str]


def local_file(uri: str, fix: str = "check the path") -> Path:
    """The file itself if it is local, else this machine's copy, fetched once for each revision of it."""
    fs, path = files.filesystem(uri)
    try:
        info = fs.info(path)
        if files.is_local(uri):
            if not os.path.isfile(path):
                raise InputError(f"{uri} is not a file; {fix}.")
            return Path(path)
        if info["type"] != "file":
            raise InputError(files.redact(f"{uri} is not a file; {fix}."))
    except OSError as error:
        problem = "does not exist" if isinstance(error, FileNotFoundError) else f"can't be read ({error})"
        raise InputError(files.redact(f"{uri} {problem}; {fix}.")) from error
    folder = files.machine_cache() / "copies" / _digest(uri)
    copy = folder / _digest(fs.ukey(path))
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The ranks and workers of one machine share one download.
    with FileLock(folder.with_suffix(".lock")):
        if not copy.exists():
            shutil.rmtree(folder, ignore_errors=True)
            with writing(str(copy)) as partial:
                fs.get_file(path, str(partial))
    return copy


@contextmanager
def writing(uri: str) -> Iterator[Path]:
    """A path to write, which becomes `uri` if the block succeeds."""
    fs, target = files.filesystem(uri)
    parent = os.path.dirname(target) if files.is_local(uri) else None
    try:
        if parent:
            os.makedirs(parent, exist_ok=True)
            if os.path.isdir(target):
                raise IsADirectoryError("it is a folder")
        scratch = tempfile.TemporaryDirectory(prefix=".shardmill-", dir=parent)
    except OSError as error:
        raise _unwritable(uri, error) from error
    with scratch as folder:
        partial = Path(folder, "partial")
        yield partial
        try:
            if parent:
                os.replace(partial, target)
            else:
                fs.put_file(str(partial), target)
        except (FileNotFoundError, PermissionError) as error:
            raise _unwritable(uri, error) from error


def _unwritable(uri: str, error: OSError) -> InputError:
    return InputError(
        files.redact(f"{uri} can't be written ({error.strerror or error}); choose another path.")
    )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:32]
