"""What the folders around each image say: its split, at any depth, and its class."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import takewhile
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.codes import whole
from shardmill.samples.schema import TRAIN
from shardmill.sources.splits import (
    SPLIT_NAME,
    SPLIT_WORD,
    is_usual_split,
    name_splits,
    split_in_path,
    split_name,
    split_of,
    twin_splits,
)

# A folder with such a name, and no other beside it, holds the images and says nothing about them.
is_filler = re.compile(r"(?i)(jpe?g|png)?_?(images?|imgs?)|jpe?g|png|rgb|data|dataset").fullmatch
_DOMAIN = re.compile(r"(train|val|test)([A-Z])").fullmatch
_DECATHLON = {"imagesTr": TRAIN, "imagesTs": "test"}  # as nnU-Net has them too
_ORDER = {TRAIN: 0, "val": 1, "test": 2}

Path = tuple[str, ...]


class Layout(NamedTuple):
    """Each list has an item for each distinct folder of images."""

    rows: pa.Array  # each image's folder, as its place in the lists
    folders: list[str]
    splits: list[str | None]
    labels: list[str | None]
    ranks: list[int]  # by split, then as torchvision's ImageFolder orders them
    class_parents: set[str]  # the folders that hold class folders
    doubtful: list[str]  # read as classes, though they may be splits

    @property
    def has_classes(self) -> bool:
        return len(set(self.labels) - {None}) > 1

    def of_images(self, values: list[str | None]) -> pa.Array:
        return pa.array(values, pa.string()).take(self.rows)


def folders_of(keys: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Each key's folder, which is empty at the root."""
    halves = pc.split_pattern(
        pc.binary_join_element_wise("/", whole(keys), ""), "/", max_splits=1, reverse=True
    )
    return pc.utf8_slice_codeunits(pc.list_element(halves, 0), 1)


def read_layout(
    keys: pa.Array | pa.ChunkedArray, split_folders: list[str] | None = None, *, unwrap: bool = False
) -> Layout:
    """With `unwrap`, a lone folder of other folders is no class, whatever its name."""
    encoded = folders_of(keys).dictionary_encode()
    folders = encoded.dictionary.to_pylist()
    # A member that leaves its archive names no class.
    paths = [
        tuple(folder.split("/")) if folder and folder[:3] not in ("..", "../") else () for folder in folders
    ]
    children = _children(paths)
    doubtful: list[str] = []
    if split_folders is None:
        marks = _split_marks(children, doubtful)
    else:
        marks = {
            (*parent, name): _Mark(name)
            for parent in children
            for name in children[parent] & {*split_folders}
        }
    depths = [_split_depth(path, marks, children) for path in paths]
    found = [marks[path[:depth]] if depth else None for path, depth in zip(paths, depths, strict=True)]
    words = name_splits({mark.word for mark in found if mark})
    if (
        0 in depths
        and 1 not in depths
        and set(map(split_name, words.values())) == {TRAIN}
        and not split_folders
    ):
        depths, found = [0] * len(paths), [None] * len(paths)  # toys/train beside animals/cat
    splits = [words.get(mark.word) if mark else None for mark in found]
    outer = _outer_class_depth(paths, depths)
    places = [
        _class_depth(path, depth, outer, children, unwrap) for path, depth in zip(paths, depths, strict=True)
    ]
    labels = [
        (mark and mark.label) or (path[place] if place < len(path) else None)
        for path, place, mark in zip(paths, places, found, strict=True)
    ]

    def order(at: int) -> tuple[object, ...]:
        split = splits[at] if outer is None else TRAIN
        start = paths[at][: depths[at]] if outer is None else ()
        return _ORDER.get(split_name(split), 3) if split else 4, start, labels[at] or "", folders[at]

    ranks = [0] * len(paths)
    for rank, at in enumerate(sorted(range(len(paths)), key=order)):
        ranks[at] = rank
    parents = {"/".join(path[:place]) for path, place in zip(paths, places, strict=True) if place < len(path)}
    return Layout(encoded.indices, folders, splits, labels, ranks, parents, sorted(doubtful))


def splits_in_paths(keys: pa.Array | pa.ChunkedArray) -> pa.Array | None:
    """Each image's split, if its folders tell two or more apart."""
    if not pc.any(pc.match_substring_regex(keys, f"(?i){SPLIT_WORD}[^/]*/")).as_py():
        return None
    layout = read_layout(keys)
    return layout.of_images(layout.splits) if len(set(layout.splits) - {None}) > 1 else None


def splits_in_names(keys: pa.Array | pa.ChunkedArray) -> pa.Array | None:
    """Each image's split, if all are named as train_1.jpg and test_1.jpg are."""
    pattern = rf"(?i)(?:^|/)(?P<word>{SPLIT_WORD})[ _.-]?\d[^/]*$"
    if not len(keys) or not re.search(pattern, keys[0].as_py()):
        return None
    words = whole(pc.ascii_lower(pc.struct_field(pc.extract_regex(keys, pattern), "word")))
    if words.null_count or len(names := name_splits(pc.unique(words).to_pylist())) < 2:
        return None
    return pa.array(names.values()).take(pc.index_in(words, pa.array(names.keys())))


class _Mark(NamedTuple):
    """A folder that is a split. The rest of its name may be a class, as in cats_train."""

    word: str
    label: str | None = None


def _children(paths: Iterable[Path]) -> dict[Path, set[str]]:
    children = defaultdict(set)
    for path in paths:
        for depth, name in enumerate(path):
            children[path[:depth]].add(name)
    return dict(children)


def _split_marks(children: dict[Path, set[str]], doubtful: list[str]) -> dict[Path, _Mark]:
    mentions_split = re.compile(SPLIT_WORD, re.IGNORECASE).search
    marks: dict[Path, _Mark] = {}
    for parent, names in children.items():
        if "imagesTr" in names:
            marks |= {(*parent, name): _Mark(_DECATHLON[name]) for name in names & _DECATHLON.keys()}
        elif named := set(filter(mentions_split, names)):
            found = _splits_among(named, parent, children)
            marks |= {(*parent, name): mark for name, mark in found.items()}
            if not found and len(names) > 1:
                doubtful += [
                    "/".join((*parent, name)) for name in named if _may_be_split(name, parent, children)
                ]
    return marks


def _splits_among(named: set[str], parent: Path, children: dict[Path, set[str]]) -> dict[str, _Mark]:
    """A folder's siblings tell whether it is a split: `train` among `bus` and `car` is a class."""
    names = children[parent]
    plain = {name for name in named if split_of(name)}
    usual = set(filter(is_usual_split, plain))
    nested = {name for name in names if (*parent, name) in children}
    alone = all(len(children[parent[:depth]]) == 1 for depth in range(len(parent)))
    if usual and all(map(split_in_path, names)):
        return {name: _Mark(name) for name in names}
    if (
        (plain == names and (alone or len(plain) > 1))
        or len(set(map(split_of, usual))) > 1
        or (usual and len(set(map(split_of, plain))) > 1 and 2 * len(plain) >= len(names))
        or (usual and plain == nested)
    ):
        return {name: _Mark(name) for name in plain}
    domains = {name: _Mark(*found.groups()) for name in named if (found := _DOMAIN(name))}
    return domains if len(domains) > 1 else {name: _Mark(*twin) for name, twin in twin_splits(names).items()}


def _may_be_split(name: str, parent: Path, children: dict[Path, set[str]]) -> bool:
    """A name that says less, as `train` or `pets_test`, must repeat a sibling's sub-folders or name."""
    if split_of(name) not in (None, TRAIN):
        return is_usual_split(name) or split_of(name) == "val"
    siblings = children[parent] - {name}
    if len(siblings) > 2:
        return False
    if not split_of(name):
        if split_in_path(name) not in ("val", "test") or any(map(split_of, parent)):
            return False  # bullet_train, extra_large, train/crash_test
        siblings = {other for other in siblings if not split_in_path(other)}
        if re.sub(rf"(?i)[ _.-]{SPLIT_NAME}$", "", name) in siblings:  # in front, it is test_tube
            return True
    own = {inner for inner in children.get((*parent, name), ()) if not is_filler(inner)}
    return len(own) > 1 and own in [children.get((*parent, other)) for other in siblings]


def _split_depth(path: Path, marks: dict[Path, _Mark], children: dict[Path, set[str]]) -> int:
    """How many folders lead to the split, or 0. The outermost decides, unless train is divided again."""
    found = 0
    for depth in range(1, len(path) + 1) if marks else ():
        if mark := marks.get(path[:depth]):
            if split_in_path(mark.word) != TRAIN:
                return depth
            if not found or any(
                (*path[: depth - 1], other) in marks
                for other in children[path[: depth - 1]] - {path[depth - 1]}
            ):
                found = depth
    return found


def _outer_class_depth(paths: list[Path], depths: list[int]) -> int | None:
    """Where the classes are if they lie above the splits, as in cat/train."""
    assigned = [(path, depth) for path, depth in zip(paths, depths, strict=True) if depth]
    if not assigned:
        return None
    above = zip(*(path[: depth - 1] for path, depth in assigned), strict=False)
    place = len(list(takewhile(lambda names: len(set(names)) == 1, above)))
    if any(depth - 1 == place or split_of(path[place]) for path, depth in assigned):
        return None
    splits = defaultdict(set)
    for path, depth in assigned:
        splits[path[place]].add(path[depth - 1])
    inner: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
    for path, depth in assigned:
        inner[path[:depth]].update(path[depth : depth + 1])
    first, *others = inner.values()
    if len(first) > 1 and all(own == first for own in others):
        return None  # as in site_a/train/cat
    divided = any(len(own) > 1 for own in splits.values())
    return place if divided or all(len(path) == depth for path, depth in assigned) else None


def _class_depth(
    path: Path, depth: int, outer: int | None, children: dict[Path, set[str]], unwrap: bool
) -> int:
    """The place in a path of the folder that names its class, or a place past its end."""
    if outer is not None:
        return outer
    place = depth
    while place < len(path) and len(children[path[:place]]) == 1:
        wraps = unwrap and not depth and place + 1 < len(path)
        if not (wraps or is_filler(path[place]) or (depth and _repeats(path[place], path[depth - 1]))):
            break
        place += 1
    return place


def _repeats(name: str, split_folder: str) -> bool:
    return name.lower() == split_folder.lower() or (split_of(name) or "") == split_in_path(split_folder)


def are_numbered(labels: Collection[str | None]) -> bool:
    """Whether folders are named as downloaders name their batches."""
    return all(
        re.fullmatch(r"(?i)(part|shard|batch|chunk)[ _-]?\d+|\d{3,}", label) for label in labels if label
    )


def lineage(folder: str) -> list[str]:
    """A folder and those above it, from the outermost."""
    parts = folder.split("/") if folder else []
    return ["/".join(parts[: depth + 1]) for depth in range(len(parts))]
