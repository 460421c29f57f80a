"""The members of a zip or tar. Those stored plainly are read in place; the others are unpacked once."""

import gzip
import lzma
import math
import re
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from posixpath import dirname
from typing import IO, Any, NamedTuple

from shardmill.errors import InputError
from shardmill.sources.files.compression import decompressed, is_compressed
from shardmill.sources.files.entries import ESCAPES, MISSING, Entry, inside, printable, stamp_of, to_table
from shardmill.sources.files.images import IMAGE_NAME
from shardmill.sources.files.zip_members import is_bad_bzip2, open_member
from shardmill.sources.limits import MAX_HEADER_BYTES, MAX_MEMBERS, Allowance
from shardmill.sources.result import Found, counted

ARCHIVE_SUFFIX = r"\.(zip|tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz))"
is_archive_name = re.compile(f"{ARCHIVE_SUFFIX}$", re.IGNORECASE).search
is_image_name = re.compile(IMAGE_NAME, re.IGNORECASE).search
# Keeps a member's content, given its name, and returns its pack, offset and length.
Unpack = Callable[[str, IO[bytes]], tuple[str, int, int]]

_ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")
_ZIP_HEADER = struct.Struct("<4s22xHH")
_ZIP_ENCRYPTED, _ZIP_UTF8 = 0x1, 0x800
_ZERO_BLOCK = bytes(tarfile.BLOCKSIZE)
_MOST_LINKS = 8
_CORRUPTION = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, gzip.BadGzipFile, EOFError)
_BAD_HEADER = (struct.error, ValueError, IndexError, OverflowError, NotImplementedError, RecursionError)


class _Member(NamedTuple):
    name: str
    pack: str | None = None  # None: the bytes lie in the archive itself
    offset: int | None = None
    length: int | None = None
    reason: str | None = None
    link: str | None = None
    hard: bool = False


def is_archive(entry: Entry) -> bool:
    """By its name or, since many URLs have no telling name, by its first bytes."""
    if is_archive_name(entry.name):
        return True
    if re.search(r"\.[A-Za-z]\w*$", entry.name):
        return False
    with entry.open() as file:
        head = file.read(262)
    return head.startswith(_ZIP_STARTS) or is_compressed(head) or head[257:] == b"ustar"


def holds_a_tar(file: IO[bytes]) -> bool:
    file.seek(0)
    try:
        return decompressed(file).read(262)[257:] == b"ustar"
    except (OSError, *_CORRUPTION):
        return False


def index_archive(entry: Entry, unpack: Unpack, allowance: Allowance) -> Found:
    """Entries without `source`. One that has an offset and no `uri` lies in the archive itself."""
    members: dict[str, _Member] = {}
    notes: list[str] = []
    replaced = []
    try:
        with entry.open() as file:
            read = _zip_members if file.read(4) in _ZIP_STARTS else partial(_tar_members, notes=notes)
            file.seek(0)
            for count, member in enumerate(read(file, entry, unpack, allowance)):
                if count >= MAX_MEMBERS:
                    raise InputError(
                        f"{entry.source} exceeds the limit of {MAX_MEMBERS:,} members; split it."
                    )
                name = printable(member.name)
                # As tar does, drop a leading slash, and let a later member replace an earlier one.
                key = inside(name.lstrip("/"))
                if member.hard:  # to the file that has the name now, which may be this member's own name
                    member = _target(member, members)
                if key in members and members[key] is not member:
                    replaced.append(key)
                members[key or name] = member if key else _Member(name, reason=ESCAPES)
    except InputError:
        raise
    except (*_CORRUPTION, *_BAD_HEADER) as error:
        raise _corrupt(entry, error) from error
    except OSError as error:
        if is_bad_bzip2(error):
            raise _corrupt(entry, error) from error
        raise
    if replaced:
        notes.append(
            f"Skipped {counted(len(replaced), 'member')} of {entry.source}, such as {replaced[0]}: "
            "a later one has the same name."
        )
    return Found(
        to_table(_entry(key, member, members, entry) for key, member in members.items()), notes=notes
    )


def _corrupt(entry: Entry, problem: object) -> InputError:
    return InputError(f"{entry.source} is not a valid zip or tar ({problem}); fetch or pack it again.")


def _target(link: _Member, members: dict[str, _Member]) -> _Member:
    target = inside(printable(link.link or ""))
    return (
        members.get(target, _Member(link.name, reason=MISSING))
        if target
        else _Member(link.name, reason=ESCAPES)
    )


def _entry(key: str, member: _Member, members: dict[str, _Member], archive: Entry) -> Entry:
    links = 0
    while member.link is not None and links < _MOST_LINKS:
        member, links = _target(member, members), links + 1
    if member.offset is None:
        return Entry(key, "", reason=member.reason or "its links lead to no file")
    return Entry(key, "", member.pack, member.offset, member.length, stamp_of(f"{archive.stamp}\0{key}"))


class _Headers:
    """A tar's stream. tarfile would read a header of any declared size into memory."""

    def __init__(self, file: IO[bytes], entry: Entry, size: float) -> None:
        self._file, self._entry, self._size = file, entry, size
        self.tell = file.tell
        self.last = b""

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> int:
        if not 0 <= position <= self._size:
            raise tarfile.ReadError("a member ends outside it")
        return self._file.seek(position)

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_HEADER_BYTES:
            raise InputError(
                f"{self._entry.source} exceeds the limit of {MAX_HEADER_BYTES >> 20} MiB for a member's "
                "header; pack it again."
            )
        self.last = self._file.read(size)
        return self.last


def _tar_members(
    file: IO[bytes], entry: Entry, unpack: Unpack, allowance: Allowance, notes: list[str]
) -> Iterator[_Member]:
    stream = decompressed(file)
    in_place = stream is file
    headers: Any = _Headers(stream, entry, (entry.length or 0) if in_place else math.inf)
    with tarfile.open(fileobj=headers, mode="r:", encoding="utf-8") as tar:
        start = zeros = 0
        while (info := tar.next()) or headers.last == _ZERO_BLOCK:
            if info is None:  # the end marker, unless `cat` joined another tar to this one
                zeros, tar.offset = zeros + 1, tar.offset + tarfile.BLOCKSIZE
                if not in_place:
                    allowance.spend(tarfile.BLOCKSIZE)
                continue
            tar.members.clear()  # type: ignore[attr-defined]
            if info.size < 0 or tar.offset <= start:
                raise _corrupt(entry, f"{printable(info.name)} has a bad size")
            if not in_place or info.issparse():
                allowance.spend(max(info.size, tar.offset - start))
            start, zeros = tar.offset, 0
            if info.islnk():
                yield _Member(info.name, link=info.linkname.lstrip("/"), hard=True)
            elif info.issym():
                yield _linked(info.name, info.linkname)
            elif info.isreg() and in_place and not info.issparse():
                yield _Member(info.name, None, info.offset_data, info.size)
            elif info.isreg() and (content := tar.extractfile(info)):
                yield _Member(info.name, *unpack(info.name, content))
        # tarfile stops without a word at a damaged or cut-off header, and the members after it would vanish.
        if headers.last.strip(b"\0"):
            if zeros < 2:
                raise _corrupt(entry, f"the header at byte {start:,} is damaged")
            notes.append(
                f"Skipped what follows the end marker at byte {start:,} of {entry.source}: it is no tar."
            )
        elif not zeros:
            notes.append(f"{entry.source} has no end marker, so it may have been cut off after a member.")
    while not in_place and (padding := stream.read(1 << 20)):  # the checksum is checked at the very end
        allowance.spend(len(padding))


def _linked(name: str, target: str) -> _Member:
    return _Member(name, link=target if target.startswith("/") else f"{dirname(name) or '.'}/{target}")


def _zip_members(file: IO[bytes], entry: Entry, unpack: Unpack, allowance: Allowance) -> Iterator[_Member]:
    with zipfile.ZipFile(file) as archive:
        infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
        allowance.spend(sum(info.file_size for info in infos if not _is_swollen_image(info)))
        for info in infos:
            name = _zip_name(info)
            if name.endswith(("/", "\\")):
                continue
            if info.flag_bits & _ZIP_ENCRYPTED:
                raise InputError(f"{entry.source} needs a password; unpack it and name the folder.")
            if not 0 <= info.header_offset < (entry.length or 0):
                raise _corrupt(entry, f"{name} lies outside it")
            try:
                if _is_swollen_image(info):
                    reason = f"expands to {info.file_size:,} bytes, past the limit on expansion"
                    yield _Member(name, reason=reason)
                elif stat.S_ISLNK(info.external_attr >> 16):
                    with open_member(archive, info) as content:
                        yield _linked(name, content.read(4096).decode(errors="replace"))
                elif info.compress_type == zipfile.ZIP_STORED:
                    yield _Member(name, None, _data_offset(file, info, entry.length or 0), info.file_size)
                else:
                    with open_member(archive, info) as content:
                        yield _Member(name, *unpack(name, content))
            except _CORRUPTION as error:
                yield _Member(name, reason=f"the archive's copy is damaged ({error})")


def _is_swollen_image(info: zipfile.ZipInfo) -> bool:
    """Whether it exceeds the limit alone. Any other file may stand for many samples, and stops the run."""
    exceeds = info.file_size > Allowance.of(info.filename, info.compress_size).left
    return exceeds and bool(is_image_name(info.filename))


def _zip_name(info: zipfile.ZipInfo) -> str:
    # macOS writes UTF-8 names without the flag that says so.
    if not info.flag_bits & _ZIP_UTF8:
        with suppress(UnicodeError):
            return info.filename.encode("cp437").decode()
    return info.filename


def _data_offset(file: IO[bytes], info: zipfile.ZipInfo, archive_size: int) -> int:
    file.seek(info.header_offset)
    start, name_length, extra_length = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
    offset: int = info.header_offset + _ZIP_HEADER.size + name_length + extra_length
    if start != _ZIP_STARTS[0] or offset + info.file_size > archive_size:
        raise zipfile.BadZipFile("bad header")
    return offset
