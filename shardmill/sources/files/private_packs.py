"""An archive's members that hold a password or a signature. They are unpacked for one listing only."""

import io
import shutil
import tempfile
from contextlib import closing
from pathlib import Path
from typing import IO

from shardmill.sources.files.archives import index_archive, is_archive_name, is_image_name
from shardmill.sources.files.entries import Entry
from shardmill.sources.files.unpack_cache import Packer
from shardmill.sources.limits import Allowance
from shardmill.sources.result import Found
from shardmill.sources.secrets import HEAD_BYTES, can_hold_urls, file_holds_a_secret

PRIVATE = "private-"
_SPOOLED_BYTES = 32 << 20


def unpack(archive: Entry, allowance: Allowance, cached: Packer | None, private_folder: Path) -> Found:
    """Index an archive. Members with secrets go to the folder, and the others to `cached`, if it is given."""

    def cache(*pieces: bytes | IO[bytes]) -> tuple[str, int, int]:
        return cached.add(*pieces) if cached else ("", 0, 0)

    def add(name: str, content: IO[bytes]) -> tuple[str, int, int]:
        if is_image_name(name) or is_archive_name(name):
            return cache(content)
        if not can_hold_urls(head := content.read(HEAD_BYTES)):
            return cache(head, content)
        if not (more := content.read(1)):
            return private.add(head) if file_holds_a_secret(io.BytesIO(head)) else cache(head)
        with tempfile.SpooledTemporaryFile(_SPOOLED_BYTES) as copy:
            copy.write(head + more)
            shutil.copyfileobj(content, copy)
            is_secret = file_holds_a_secret(copy)
            copy.seek(0)
            return private.add(copy) if is_secret else cache(copy)

    with closing(Packer(private_folder, PRIVATE)) as private:
        return index_archive(archive, add, allowance)
