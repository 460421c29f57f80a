"""The ways to read a tree of images, and the choice among them."""

import io
import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.samples.codes import some
from shardmill.sources.files.entries import Entry
from shardmill.sources.files.images import IMAGE_NAME
from shardmill.sources.files.opener import Opener, below
from shardmill.sources.files.trees import Tree
from shardmill.sources.folders import folders_of
from shardmill.sources.result import counted

if TYPE_CHECKING:
    from PIL import Image

Options = dict[str, Any]

_PEEK_BYTES = 1 << 16
_PEEK_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_PEEK_PIXELS = 1 << 26


@dataclass
class Survey:
    """The names of all files under a path."""

    uri: str
    tree: Tree
    opener: Opener

    @cached_property
    def _is_image(self) -> pa.Array:
        return pc.match_substring_regex(self.tree.keys, IMAGE_NAME, ignore_case=True)

    @cached_property
    def images(self) -> pa.Array:
        return self.tree.keys.filter(self._is_image)

    @cached_property
    def folder_of_image(self) -> pa.DictionaryArray:
        return folders_of(self.images).dictionary_encode()

    @cached_property
    def image_folders(self) -> list[str]:
        return sorted(self.folder_of_image.dictionary.to_pylist())

    @cached_property
    def image_list(self) -> list[str]:
        return list(self.images.sort().to_pylist())

    @cached_property
    def others(self) -> pa.Array:
        return self.tree.keys.filter(pc.invert(self._is_image)).sort()

    def named(self, pattern: str) -> list[str]:
        """The files, other than images, whose keys match in any letter case."""
        found = pc.match_substring_regex(self.others, pattern, ignore_case=True)
        return list(self.others.filter(found).to_pylist())

    def at(self, key: str) -> str:
        return below(self.uri, key)


@dataclass
class Reading:
    sources: list[Options]
    used: set[str]  # the annotation files that it reads, masks among them
    score: int  # the images that it accounts for, and what it knows about them
    doubt: str = ""  # why it can't be taken unasked
    instead: list[list[Options]] = field(default_factory=list)  # the other answers to that doubt


def choose(readings: list[Reading], annotations: list[str], where: str) -> Reading:
    """The reading that accounts for the most, or the first of those, if it leaves nothing open."""
    best = max(readings, key=lambda reading: reading.score)
    kinds = " and ".join(dict.fromkeys(source["kind"] for source in best.sources))
    if unused := [key for key in annotations if key not in best.used]:
        rivals = [reading for reading in readings if not reading.used.isdisjoint(unused)]
        problem = (
            f"read as {kinds}, it leaves {counted(len(unused), 'annotation file')} unused: {some(unused, 5)}"
        )
        others = [reading.sources for reading in rivals]
    elif best.doubt:
        problem, others = best.doubt, best.instead
    else:
        return best
    choices = "; or ".join(f"sources: {flow_yaml(sources)}" for sources in [best.sources, *others])
    raise InputError(f"{where} has no one clear reading: {problem}. Settle it in a recipe with {choices}")


def ends(entry: Entry) -> bytes:
    """The start and the end of a file, in ASCII even if it is UTF-16."""
    if entry.uri is None:
        return b""
    try:
        with entry.open() as file:
            head = file.read(_PEEK_BYTES)
            file.seek(max(len(head), (entry.length or 0) - _PEEK_BYTES))
            return (head + file.read(_PEEK_BYTES)).replace(b"\0", b"")
    except InputError:
        return b""


def peek_picture(data: bytes) -> "Image.Image":
    """A picture that is quick to decode, not yet loaded. Any other raises, and may do so in any way."""
    from PIL import Image

    picture = Image.open(io.BytesIO(data), formats=_PEEK_FORMATS)
    if picture.width * picture.height > _PEEK_PIXELS:
        raise ValueError("too large to peek at")
    return picture


def flow_yaml(value: Any) -> str:
    """On one line, and quoted wherever any YAML reader might take text for something else."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {flow_yaml(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow_yaml, value)) + "]"
    if re.fullmatch(r"(?i)(?!(y|n|yes|no|on|off|true|false|null)$)[a-z/][a-z0-9_./-]*", value, re.ASCII):
        return str(value)
    quoted = json.dumps(value, ensure_ascii=False)
    return "".join(mark if mark.isprintable() else f"\\U{ord(mark):08x}" for mark in quoted)
