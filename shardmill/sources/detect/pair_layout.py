"""Which folders show the same scenes under the same names, as HR/ and LR/ do, and so may be no classes.

Class folders share names too, so the pictures decide: a few from one folder must each be more like their
namesake in the other than like the rest.
"""

from collections import defaultdict
from contextlib import suppress
from itertools import combinations, permutations, takewhile
from posixpath import basename, dirname, splitext
from string import digits
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.sources.detect.readings import peek_picture
from shardmill.sources.files.entries import from_table, try_entries
from shardmill.sources.files.trees import Tree
from shardmill.sources.folders import Layout, lineage

_MOST_GROUPS = 3
_MOST_SIBLINGS = 4
_PEEKS = 12
_FIRST_NAMES = 4096
_SIDE = 32
# With fewer, namesakes may be the most alike by chance, so they must be several times closer than the rest.
_ENOUGH, _CLOSER = 5, 4
# The least correlations of two pictures' shading, or of their edges.
_NEARLY_SAME, _ALIKE, _ANY = (0.9, 0.6), (0.7, 0.4), (-1.0, -1.0)
# Pictures of different names whose edges correlate so well are frames of one scene.
_ONE_SCENE = 0.9


class Pair(NamedTuple):
    folders: tuple[str, str]
    example: tuple[str, str]


class _Side(NamedTuple):
    folder: str
    keys: pa.Array
    first: list[str]  # the first keys, sorted
    prefix: str  # what all names start and end with, as in rain-001 or 0001x2
    suffix: str


class _Look(NamedTuple):
    colored: bool
    size: tuple[int, int]
    # Unit vectors. Shading outlasts a shift or a blur, and edges a change of light or sensor.
    views: tuple[np.ndarray, np.ndarray]


def find_pair(tree: Tree, images: pa.Array, layout: Layout) -> Pair | None:
    looks: dict[str, _Look | None] = {}
    for siblings in _siblings(layout):
        sides = [_side(folder, images, layout, places) for folder, places in siblings.items()]
        for one, other in combinations(sides, 2):
            names = _namesakes(*sorted((one, other), key=lambda side: len(side.keys)))
            if new := sorted({key for pair in names for key in pair} - looks.keys()):
                looks |= zip(new, map(_look, try_entries(from_table(tree.find(new)))), strict=True)
            pairs = [(left, right) for key, twin in names if (left := looks[key]) and (right := looks[twin])]
            if len(pairs) > 1 and _show_the_same(pairs, among_more=len(sides) > 2):
                return Pair((one.folder, other.folder), names[0])
    return None


def _siblings(layout: Layout) -> list[dict[str, list[int]]]:
    """The largest groups of folders that lie side by side in one split, with their places in the layout."""
    sizes = np.bincount(layout.rows, minlength=len(layout.folders)).tolist()
    groups: dict[tuple[str, str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place, (folder, split) in enumerate(zip(layout.folders, layout.splits, strict=True)):
        for above in lineage(folder):
            groups[above.rpartition("/")[0], split or ""][above].append(place)
    ranked = []
    for group in groups.values():
        if len(group) > 1:
            counts = {folder: sum(sizes[place] for place in places) for folder, places in group.items()}
            largest = sorted(group, key=lambda folder: (-counts[folder], folder))[:_MOST_SIBLINGS]
            ranked.append((-sum(counts.values()), largest, group))
    ranked.sort(key=lambda entry: entry[:2])
    return [{folder: group[folder] for folder in largest} for _, largest, group in ranked[:_MOST_GROUPS]]


def _side(folder: str, images: pa.Array, layout: Layout, places: list[int]) -> _Side:
    keys = images.filter(pc.is_in(layout.rows, pa.array(places, layout.rows.type)))
    first = keys.take(pc.bottom_k_unstable(keys, _FIRST_NAMES)).to_pylist()
    stems = [splitext(basename(key))[0] for key in first]
    suffix = _shared_start([stem[::-1] for stem in stems])[::-1]
    return _Side(folder, keys, first, _shared_start(stems).rstrip(digits), suffix.lstrip(digits))


def _shared_start(names: list[str]) -> str:
    letters = zip(min(names), max(names), strict=False)
    return "".join(one for one, _ in takewhile(lambda pair: pair[0] == pair[1], letters))


def _namesakes(one: _Side, other: _Side) -> list[tuple[str, str]]:
    """A few keys of one side, each with the other's key of that name, if at least half have one."""
    peeked, pairs = one.first[:: -(-len(one.first) // _PEEKS)], {}
    for key in peeked:
        name = splitext(basename(key))[0].removesuffix(one.suffix)
        folders = other.folder + dirname(key).removeprefix(one.folder), dirname(other.first[0])
        for folder in dict.fromkeys(folders):
            start = f"{folder}/{other.prefix}{name.removeprefix(one.prefix)}"
            found = other.keys.filter(pc.starts_with(other.keys, start))
            rests = pc.utf8_slice_codeunits(found, len(start))
            if len(found := found.filter(pc.invert(pc.match_substring_regex(rests, r"^\d|/")))):
                pairs[pc.min(found).as_py()] = key
                break
    return [(key, twin) for twin, key in pairs.items()] if 2 * len(pairs) >= len(peeked) else []


def _look(data: bytes | InputError) -> _Look | None:
    """A file that can't be decoded has no say."""
    from PIL import Image

    if isinstance(data, bytes):
        with suppress(Exception):
            picture = peek_picture(data)
            size = picture.size
            picture.draft(None, (4 * _SIDE, 4 * _SIDE))
            small = picture.convert("F").resize((_SIDE, _SIDE), Image.Resampling.BOX)
            down, across = np.gradient(np.nan_to_num(np.asarray(small, float), posinf=0, neginf=0))
            slopes = across + 1j * down
            edges = slopes**2 / (np.abs(slopes) ** 1.5 + 1e-12)  # squared, so either side may be the brighter
            shading = np.nan_to_num(np.asarray(small.reduce(2), float), posinf=0, neginf=0)
            return _Look(picture.mode.startswith("RGB"), size, (_unit(shading), _unit(edges.view(float))))
    return None


def _unit(values: np.ndarray) -> np.ndarray:
    values = values.ravel() - values.mean()
    return values / (np.linalg.norm(values) or 1)


def _are_one_scene(pairs: list[tuple[_Look, _Look]]) -> bool:
    """Before a fixed camera every class may go through the same motions, so namesakes tell nothing."""
    edges = [one.views[1] @ other.views[1] for (one, _), (_, other) in permutations(pairs, 2)]
    return all(one.size == other.size for one, other in pairs) and bool(np.median(edges) > _ONE_SCENE)


def _show_the_same(pairs: list[tuple[_Look, _Look]], *, among_more: bool) -> bool:
    """Many classes may be shot in the same poses, so among more than two folders it takes more likeness.

    Colour and grey, as with a depth map, are never so alike.
    """
    count = len(pairs)
    if _are_one_scene(pairs):
        return False
    if among_more and any(one.colored == other.colored for one, other in pairs):
        bounds = _NEARLY_SAME
    else:
        bounds = _ALIKE if count < _ENOUGH else _ANY
    for view, least in enumerate(bounds):
        likeness = np.array([[one.views[view] @ other.views[view] for _, other in pairs] for one, _ in pairs])
        own, rivals = likeness.diagonal(), np.where(np.eye(count), -1, likeness).max(axis=1)
        closest = (1 - own) * (_CLOSER if count < _ENOUGH else 1) < 1 - rivals - 1e-9
        if closest.sum() >= count - count // 6 and np.median(own) >= least:
            return True
    return False
