"""Which image an annotation means, when its path doesn't lead there."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple

from shardmill.sources.files.images import IMAGE_NAME
from shardmill.sources.splits import split_of

NONE, AMBIGUOUS = -1, -2
_MOST_RIVALS = 64
_ENDING = re.compile(IMAGE_NAME, re.IGNORECASE)


class _Name(NamedTuple):
    folder: str
    file: str
    stem: str


def stem_of(name: str) -> str:
    """Without an image's suffix, if it has one."""
    return _ENDING.sub("", name)


def match_names(names: Sequence[str], images: Sequence[str]) -> list[int]:
    """For each name, the place of its image, NONE or AMBIGUOUS. Names that differ never share an image.

    The whole path is tried first, then the folders that both sides have, then a unique file name.
    """
    wanted, held = {name: _parse(name) for name in names}, list(map(_parse, images))
    shared = _words(list(wanted.values())) & _words(held)

    @cache
    def common(folder: str) -> frozenset[str]:
        return frozenset(map(_word, folder.split("/"))) & shared

    found: dict[_Name, int] = {}
    views: list[tuple[Callable[[_Name], Hashable], bool]] = [
        (lambda name: (name.folder, name.file), True),
        (lambda name: (name.folder, name.stem), True),
        (lambda name: (common(name.folder), name.file), False),
        (lambda name: (common(name.folder), name.stem), False),
        (lambda name: name.file, False),
        (lambda name: name.stem, False),
    ]

    def fits(name: _Name, image: _Name) -> bool:
        one, other = common(name.folder), common(image.folder)
        splits = {_split(name.folder), _split(image.folder)} - {None}
        return len(splits) < 2 and (one <= other or other <= one)

    for view, exact in views:
        if not (waiting := [name for name in set(wanted.values()) if name not in found]):
            break
        holders, taken = defaultdict(list), set(found.values())
        for place, image in enumerate(held):
            holders[view(image)].append(place)
        new = {}
        for name in waiting:
            places = holders.get(view(name), [])
            if not exact and len(places) <= _MOST_RIVALS:
                places = [place for place in places if fits(name, held[place])]
            if len(places) > 1:
                new[name] = AMBIGUOUS
            elif places and places[0] not in taken:
                new[name] = places[0]
        claims = Counter(new.values())
        found |= {name: place if claims[place] == 1 else AMBIGUOUS for name, place in new.items()}
    return [found.get(wanted[name], NONE) for name in names]


def _parse(name: str) -> _Name:
    plain = name if name.isascii() else unicodedata.normalize("NFC", name)
    folder, _, file = plain.replace("\\", "/").removeprefix("./").rpartition("/")
    return _Name(folder, file, stem_of(file))


def _word(folder: str) -> str:
    return split_of(folder) or folder


def _words(names: list[_Name]) -> set[str]:
    return {_word(part) for folder in {name.folder for name in names} for part in folder.split("/")} - {""}


def _split(folder: str) -> str | None:
    return next(filter(None, map(split_of, reversed(folder.split("/")))), None)
