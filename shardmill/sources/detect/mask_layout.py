"""Which of a folder's pictures are masks: those that pair with the others by name, and look like masks."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from posixpath import basename
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.sources.detect.readings import Survey, peek_picture
from shardmill.sources.files.entries import Entry
from shardmill.sources.files.images import IMAGE_SUFFIXES
from shardmill.sources.folders import folders_of, is_filler
from shardmill.sources.mask_folders import in_folders_named, role_of
from shardmill.sources.masks import MASK_ENDING, are_class_masks, is_suffix, match_masks
from shardmill.sources.names import AMBIGUOUS, NONE
from shardmill.sources.splits import split_in_path, split_of

_is_mask_folder = re.compile(
    r"(?i)(^|[ _-])(masks?|labels?|gts?|gtfine|ground.?truths?|ann|annots?|annotations?|segs?"
    r"|seg(mentation|map)\w*|trimaps?|targets?|mattes?)($|[ _-])"
).search
_says_masks = re.compile(r"(?i)masks|gtfine|ground.?truths?|segmentation\w*").fullmatch
_holds_images = re.compile(r"(?i)(jpe?g|png)?_?(images?|imgs?)(_\d)?|rgb").fullmatch
_lacks_mask = re.compile(r"(?i)(no|without)[ _-]?masks?").fullmatch
_split_ending = re.compile(r"(?s)(.+)([_.-]\d*[A-Za-z][^/_.-]*)\.\w+").fullmatch
_is_jpeg = re.compile(r"(?i)\.jpe?g$").search
_PEEKS = 4
_RUN = 16
_MOST_RIVALS = 6


class Twins(NamedTuple):
    """Pictures that seem to belong to the others, and so to be no samples."""

    option: str  # the `masks` that names them
    chosen: np.ndarray
    are_masks: bool  # otherwise, only the user can tell


class _Candidate(NamedTuple):
    option: str
    chosen: np.ndarray
    named: bool  # as masks are
    beside_images: bool = False  # a folder with a name such as `images`, which is no class


def find_twins(survey: Survey) -> list[Twins]:
    """The masks, if any are plain to see, and then what else pairs with the remaining pictures."""
    candidates, everything = list(_candidates(survey)), np.ones(len(survey.images), bool)
    found = list(filter(None, (_judged(one, everything, survey) for one in candidates)))
    if masks := next((twins for twins in found if twins.are_masks), None):
        return [masks, *filter(None, (_judged(one, ~masks.chosen, survey) for one in candidates))]
    return found


def _judged(candidate: _Candidate, among: np.ndarray, survey: Survey) -> Twins | None:
    option, chosen, named, beside_images = candidate
    chosen = chosen & among
    if not 0 < chosen.sum() < among.sum():
        return None
    own, others = survey.images.filter(chosen), survey.images.filter(among & ~chosen)
    own = own.filter(are_class_masks(own))
    if not (named or beside_images) and _is_jpeg(own[0].as_py()):
        return None
    flat = _look_like_masks(survey, own)
    if not (flat or beside_images or (named and basename(option).lower() != "mask")):
        return None
    if not flat and (splits := _splits(own)) and splits.isdisjoint(_splits(others)):
        return None  # splits may reuse names
    names = pc.replace_substring_regex(own, rf"{re.escape(option)}\.\w+$", "") if is_suffix(option) else own
    rows = match_masks(pa.chunked_array([others]), pa.chunked_array([names]))
    pairs, unclear = (rows >= 0).sum(), (rows == AMBIGUOUS).sum()
    if 2 * (pairs + unclear) <= min(len(own), len(others)):
        lost = flat and (named or beside_images)
        lost = lost and bool(_says_masks(basename(option)) or not _look_like_masks(survey, others))
        return Twins(option, chosen, False) if lost else None
    if not (named or beside_images):
        return None if _look_like_masks(survey, others.filter(rows != NONE)) else Twins(option, chosen, False)
    if not named and _look_like_masks(survey, others.filter(rows != NONE)):
        flat = False
    sure = flat or (beside_images and _says_masks(basename(option)))
    return Twins(
        option, chosen, bool(sure and not unclear and 2 * pairs >= max(len(own), _beside(others, rows >= 0)))
    )


def _splits(images: pa.Array) -> set[str]:
    return set(filter(None, map(split_in_path, pc.unique(folders_of(images)).to_pylist())))


def _beside(images: pa.Array, paired: np.ndarray) -> int:
    """How many images lie in folders where some have a mask, and so need one."""
    folders = folders_of(images)
    return int(pc.is_in(folders, folders.filter(paired)).true_count)


def _candidates(survey: Survey) -> Iterator[_Candidate]:
    images = survey.images
    siblings, paths = defaultdict(set), defaultdict(set)
    for parts in (folder.split("/") for folder in survey.image_folders if folder):
        for depth, name in enumerate(parts):
            siblings[tuple(parts[:depth])].add(name)
            paths[name].add("/".join(parts[: depth + 1]))
    roles: dict[str, bool] = {}
    for names in siblings.values():
        few = len(own := set(map(role_of, names))) <= _MOST_RIVALS
        if (few and sum("mask" in role.lower() for role in own) == len(own) > 1) or any(
            map(_lacks_mask, own)
        ):
            continue  # with_mask and without_mask
        for role in sorted(own):
            if not (is_filler(role) or split_of(role)) and (few or _says_masks(role)):
                roles[role] = roles.get(role, False) or (few and any(map(_holds_images, own)))
    for role in sorted(roles, key=lambda role: (not _is_mask_folder(role), not roles[role]))[:_MOST_RIVALS]:
        places = {path for name in paths if role_of(name) == role for path in paths[name]}
        option = survey.at(min(places) if len(places) == 1 else role)
        chosen = in_folders_named(survey.folder_of_image, role)
        yield _Candidate(option, chosen, bool(_is_mask_folder(role)), roles[role])
    marked = images.filter(pc.match_substring_regex(images, rf"{MASK_ENDING}\.\w+$", ignore_case=True))
    if len(marked):
        endings = pc.struct_field(pc.extract_regex(marked, r"(?P<own>[_.-][^_.-]+)\.\w+$"), "own")
        ending = max(pc.value_counts(endings).to_pylist(), key=lambda pair: pair["counts"])["values"]
        chosen = np.asarray(pc.match_substring_regex(images, rf"{re.escape(ending)}\.\w+$"))
        yield _Candidate(ending, chosen, named=True)
    elif ending := _added_ending(images):
        chosen = np.asarray(pc.match_substring_regex(images, rf"{re.escape(ending)}\.\w+$"))
        yield _Candidate(ending, chosen, named=False)
    png = np.asarray(pc.ends_with(images, ".png"))
    if png.any() and not png.all():
        stems = pc.utf8_slice_codeunits(images.filter(png)[:_PEEKS], 0, -len("png"))
        beside = pc.is_in(images, pc.binary_join_element_wise(stems, "jpg", "")).true_count
        if beside and _look_like_masks(survey, images.filter(png)):
            yield _Candidate(".png", png, named=False, beside_images=True)


def _added_ending(images: pa.Array) -> str | None:
    """What many names add to another image's, as 01_expert.png does to 01.jpg."""
    # Runs of neighbours, since a stride may meet only one kind of name.
    starts = range(0, len(images), len(images) // _PEEKS + 1)
    keys = {key for start in starts for key in images[start : start + _RUN].to_pylist()}
    found = sorted(match.groups() for match in map(_split_ending, keys) if match)
    counts = Counter(ending for _, ending in found)
    for ending, count in counts.most_common(_PEEKS):
        if count > 1:
            plain = [f"{stem}.{kind}" for stem, own in found if own == ending for kind in IMAGE_SUFFIXES[:8]]
            if 2 * pc.is_in(images, pa.array(plain)).true_count > count:
                return ending
    return None


def _look_like_masks(survey: Survey, keys: pa.Array) -> bool:
    """A file that can't be decoded has no say, and one stray picture is outvoted by three masks."""
    votes: Counter[bool | None] = Counter()
    for key in keys.take(np.linspace(0, len(keys), min(_PEEKS, len(keys)), False, dtype=int)).to_pylist():
        votes[_is_flat(survey.tree.entry(key))] += 1
        if votes[False] > 1:
            return False
    return votes[True] >= max(1, 3 * votes[False])


def _is_flat(entry: Entry) -> bool | None:
    """A few values fill a mask, even one that was saved as a JPEG."""
    from PIL import Image

    with suppress(Exception):
        picture = peek_picture(entry.read())
        pixels = np.asarray(picture.resize((64, 64), Image.Resampling.NEAREST), np.int64).reshape(4096, -1)
        lossy = picture.format in ("JPEG", "WEBP")
        counts = np.sort(np.unique(pixels // 16 if lossy else pixels, axis=0, return_counts=True)[1])
        return bool(counts[-2 if lossy else -24 :].sum() >= 0.85 * counts.sum())
    return None
