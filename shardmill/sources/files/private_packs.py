"""An archive's members that the store must not keep. They are unpacked for one listing only.

They are those with a password or a signature, those with a forgotten image in a row, and archives, which may
hold any of these.
"""

import io
import re
import shutil
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import IO

import pyarrow as pa

from shardmill.sources.files.archives import index_archive, is_archive_name, is_image_name
from shardmill.sources.files.entries import Entry
from shardmill.sources.files.forgotten import may_hold_rows, rows_hold
from shardmill.sources.files.unpack_cache import Packer
from shardmill.sources.limits import Allowance
from shardmill.sources.result import Found
from shardmill.sources.secrets import HEAD_BYTES, can_hold_urls, file_holds_a_secret

PRIVATE = "private-"
_is_private_pack = re.compile(rf"/{PRIVATE}\d+\.pack$").search
_SPOOLED_BYTES = 32 << 20


def unpack(
    archive: Entry,
    allowance: Allowance,
    cached: Packer | None,
    private_folder: Path,
    forgotten: frozenset[str],
) -> Found:
    """Index an archive. Private members go to the folder, and the others to `cached`, if it is given."""

    def cache(*pieces: bytes | IO[bytes]) -> tuple[str, int, int]:
        return cached.add(*pieces) if cached else ("", 0, 0)

    def add(name: str, content: IO[bytes]) -> tuple[str, int, int]:
        if is_archive_name(name):
            return private.add(content)
        if is_image_name(name):
            return cache(content)
        head = content.read(HEAD_BYTES)
        has_rows = bool(forgotten) and may_hold_rows(name, head)
        if not (has_rows or can_hold_urls(head)):
            return cache(head, content)
        if not (more := content.read(1)) and not has_rows:
            return private.add(head) if file_holds_a_secret(io.BytesIO(head)) else cache(head)
        with tempfile.SpooledTemporaryFile(_SPOOLED_BYTES) as copy:
            copy.write(head + more)
            shutil.copyfileobj(content, copy)
            is_private = (has_rows and rows_hold(name, copy, forgotten)) or (
                can_hold_urls(head) and file_holds_a_secret(copy)
            )
            copy.seek(0)
            return private.add(copy) if is_private else cache(copy)

    with closing(Packer(private_folder, PRIVATE)) as private:
        found = index_archive(archive, add, allowance)
        if not _is_private_pack(archive.uri or ""):
            return found
        # This archive goes when the listing ends, so no member can be read in place.
        members = found.samples.to_pylist()
        copies: dict[tuple[int, int], tuple[str, int, int]] = {}  # links share one
        for member in (each for each in members if each["uri"] is None and each["offset"] is not None):
            if (place := (member["offset"], member["length"])) not in copies:
                part = archive._replace(offset=(archive.offset or 0) + place[0], length=place[1])
                with part.open() as content:
                    copies[place] = add(member["key"], content)
            member["uri"], member["offset"], member["length"] = copies[place]
        return replace(found, samples=pa.Table.from_pylist(members, found.samples.schema))
