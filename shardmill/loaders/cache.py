"""A folder of fetched pieces, bounded in size, that all the processes of a machine share."""

import contextlib
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from shardmill.errors import InputError

_LOCKS = 256
# Evicting a little extra spares a scan of the folder for every new piece.
_EVICT_TO = 0.9
# A shard's SHA-256 and a byte range. The folder may hold the user's files too, and only these are ours.
_is_piece = re.compile(r"[0-9a-f]{64}-\d+-\d+").fullmatch


class PieceCache:
    def __init__(self, folder: Path, limit: int | str) -> None:
        from pydantic import ByteSize, TypeAdapter

        try:
            self.limit = int(TypeAdapter(ByteSize).validate_python(limit))
        except ValueError as error:
            raise InputError(f"cache_size is {limit!r}; give bytes, or a size such as '20GB'.") from error
        self._folder, self._private = folder, folder / ".shardmill"

    def path(self, name: str) -> str:
        return f"{self._folder}/pieces/{name}"

    def fill(self, name: str, download: Callable[[], bytes]) -> None:
        """Make sure that a piece is here. Of all who ask at once, only one downloads it."""
        if self._touch(name):
            return
        with FileLock(self._private / "locks" / str(zlib.crc32(name.encode()) % _LOCKS)):
            if not self._touch(name):
                self._add(name, download())

    def discard(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path(name))

    def _touch(self, name: str) -> bool:
        try:
            os.utime(self.path(name))
        except FileNotFoundError:
            return False
        return True

    def _add(self, name: str, data: bytes) -> None:
        ledger, incoming = self._private / "bytes", self._private / "incoming"
        with FileLock(self._private / "locks" / "folder"):
            (self._folder / "pieces").mkdir(exist_ok=True)
            # The ledger is written first, so after a crash it errs high, and the next scan corrects it.
            noted = ledger.read_bytes() if ledger.exists() else b""
            if not noted.isdigit() or (held := int(noted)) + len(data) > self.limit:
                held = self._evict(int(_EVICT_TO * self.limit) - len(data))
            ledger.write_text(str(held + len(data)))
            incoming.write_bytes(data)
            incoming.replace(self.path(name))

    def _evict(self, room: int) -> int:
        """Delete the pieces that were asked for longest ago, until the rest fit. Returns their size."""
        pieces = []
        for entry in os.scandir(self._folder / "pieces"):
            with contextlib.suppress(FileNotFoundError):
                if _is_piece(entry.name) and entry.is_file(follow_symlinks=False):
                    pieces.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        held = sum(size for _, size, _ in pieces)
        for _, size, name in sorted(pieces):
            if held <= room:
                break
            self.discard(name)
            held -= size
        return held
