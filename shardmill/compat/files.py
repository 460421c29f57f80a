"""Local files for libraries that can't use S3 themselves."""

import hashlib
import os
from pathlib import Path

from filelock import FileLock

from shardmill.errors import InputError
from shardmill.store import files

AnyPath = str | os.PathLike[str]
_DIGITS = 32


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
            for earlier in folder.glob("[0-9a-f]" * _DIGITS):
                earlier.unlink()
            with files.writing(str(copy)) as partial:
                fs.get_file(path, str(partial))
    return copy


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:_DIGITS]
