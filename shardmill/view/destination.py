"""Which file the decisions go to, and replacing it so that no other writer's change is lost."""

import fcntl
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass

from shardmill.errors import InputError
from shardmill.store import disk, files, s3
from shardmill.store.objects import Store
from shardmill.store.versions import Version

_is_table = re.compile(r"(/|s3://).*\.(csv|tsv|txt)", re.IGNORECASE).fullmatch


@dataclass(frozen=True)
class Destination:
    """`note` says why it is not the file that the recipe names."""

    uri: str
    in_recipe: bool = False
    note: str | None = None

    def read(self) -> bytes:
        """Empty if there is no file yet."""
        if files.is_local(self.uri) and os.path.lexists(self.uri):
            # A link that came with a dataset must not make a file elsewhere.
            empty_link = (
                os.path.islink(self.uri) and os.path.isfile(self.uri) and not os.path.getsize(self.uri)
            )
            if empty_link or not os.path.isfile(self.uri):
                raise InputError(f"{self.uri} is not a decisions file; name another with --decisions.")
        try:
            return files.read_bytes(self.uri)
        except FileNotFoundError:
            return b""

    def swap(self, expected: bytes, content: bytes) -> bool:
        """Store `content` whole, unless the file no longer holds `expected`."""
        if not files.is_local(self.uri):
            folder, name = self.uri.rsplit("/", 1)
            return Store(folder).swap(name, expected if expected or files.exists(self.uri) else None, content)
        path = os.path.realpath(self.uri) if expected else self.uri
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # The file is its own lock, which leaves nothing beside it.
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not os.path.samestat(os.fstat(file.fileno()), os.stat(path)) or file.read() != expected:
                return False
            with files.writing(path) as partial:
                partial.write_bytes(content)
                shutil.copymode(path, partial)
                disk.flush([str(partial)])
        disk.flush([os.path.dirname(path)])
        return True


def choose_destination(
    version: Version, given: str | None, is_about_it: Callable[[str], bool]
) -> Destination:
    """The file that the user gave, else the recipe's, else a new one in the current folder.

    Anyone may have written a manifest. So the file that it names is taken only if it is there already,
    and `is_about_it` finds it to be a decisions file for this dataset.
    """
    named = recipe_option(version, "audit", "decisions")
    if given is not None:
        uri = files.absolute(given)
        if not _is_writable_kind(uri):
            raise InputError(f"--decisions is {files.redact(uri)}; name a file on a disk or on S3.")
        return Destination(uri, in_recipe=uri == named)
    note = None
    if isinstance(named, str):
        if _is_table(named) and named.isprintable() and is_about_it(named):
            return Destination(named, in_recipe=True)
        note = (
            f"The recipe names {files.redact(named)}, which is no CSV here with a row for any of these "
            "samples. To write to it anyway, give it with --decisions."
        )
    name = re.sub(r"[^A-Za-z0-9._-]", "_", version.name).lstrip(".-")[:100]
    return Destination(files.absolute(f"{name}-decisions.csv"), note=note)


def recipe_option(version: Version, *keys: str) -> object:
    """A value of the recipe that a version was made from, or None. Nothing has checked its shape."""
    found = version.manifest.get("recipe")
    for key in keys:
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _is_writable_kind(uri: str) -> bool:
    return files.is_local(uri) or s3.is_s3(uri)
