"""Which of a folder's pictures are masks: those that pair with the others by name, and look like masks."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.sources.detect.readings import Survey
from shardmill.sources.folders import folders_of, is_filler
from shardmill.sources.mask_folders import in_folders_named, role_of
from shardmill.sources.masks import MASK_ENDING, match_masks

_is_mask_folder = re.compile(
    r"(?i)(^|[ _-])(masks?|labels?|gts?|gtfine|ground.?truths?|ann|annots?|annotations?|segs?"
    r"|seg(mentation|map)\w*|trimaps?|targets?|mattes?)($|[ _-])"
).search
_PEEKS = 4
_MOST_RIVALS = 6
_MOST_PIXELS = 1 << 26


class Twins(NamedTuple):
    """Pictures that share their names with the others."""

    option: str  # the `masks` that names them
    chosen: np.ndarray
    are_masks: bool


def find_twins(survey: Survey, images: pa.Array) -> list[Twins]:
    """Masks come first. Other twins, such as previews, count only beside a folder named as `images` is."""
    found = []
    for option, chosen, suspect in _candidates(survey, images):
        if chosen.all() or not chosen.any():
            continue
        own, others = images.filter(chosen), images.filter(~chosen)
        if suspect or _look_like_masks(survey, own):
            rows = match_masks(pa.chunked_array([others]), pa.chunked_array([own]))
            pairs = len(np.unique(rows[rows != -1])) + (rows == -2).sum() // 2
            if 2 * pairs > min(len(own), len(others)):
                masks = _look_like_masks(survey, own)
                if suspect or not _look_like_masks(survey, others.filter(rows != -1)):
                    found.append(Twins(option, chosen, masks))
    return sorted(found, key=lambda twins: not twins.are_masks)


def _candidates(survey: Survey, images: pa.Array) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Each with whether its name alone makes it no class."""
    folders = pc.unique(folders_of(images)).to_pylist()
    siblings, paths = defaultdict(set), defaultdict(set)
    for parts in (folder.split("/") for folder in folders if folder):
        for depth, name in enumerate(parts):
            siblings[tuple(parts[:depth])].add(name)
            paths[name].add("/".join(parts[: depth + 1]))
    roles: dict[str, bool] = {}
    for names in siblings.values():
        beside_images = len(names) <= _MOST_RIVALS and any(is_filler(role_of(name)) for name in names)
        for name in (
            sorted(names, key=lambda name: (not _is_mask_folder(name), name)) if len(names) <= 100 else ()
        ):
            role = role_of(name)
            if not is_filler(role) and (beside_images or _is_mask_folder(role) or len(folders) == 2):
                roles[role] = roles.get(role, False) or beside_images
    for role in sorted(roles, key=lambda role: not _is_mask_folder(role))[:_MOST_RIVALS]:
        places = {path for name in paths if role_of(name) == role for path in paths[name]}
        yield (
            survey.at(min(places) if len(places) == 1 else role),
            in_folders_named(images, role),
            roles[role],
        )
    marked = np.asarray(pc.match_substring_regex(images, rf"{MASK_ENDING}\.\w+$", ignore_case=True))
    if marked.any():
        endings = pc.struct_field(
            pc.extract_regex(images.filter(marked), r"(?P<own>[_.-][^_.-]+)\.\w+$"), "own"
        )
        ending = max(pc.value_counts(endings).to_pylist(), key=lambda pair: pair["counts"])["values"]
        yield ending, np.asarray(pc.match_substring_regex(images, rf"{re.escape(ending)}\.\w+$")), False
    png = np.asarray(pc.ends_with(images, ".png"))
    if png.any() and not png.all():
        beside = pc.binary_join_element_wise(
            pc.utf8_slice_codeunits(images.filter(png)[:_PEEKS], 0, -3), "jpg", ""
        )
        if pc.any(pc.is_in(images, beside)).as_py():
            yield ".png", png, False


def _look_like_masks(survey: Survey, keys: pa.Array) -> bool:
    """A few values fill a mask, even one that was saved as a JPEG."""
    from PIL import Image

    verdicts = []
    for key in keys[:: len(keys) // _PEEKS + 1].to_pylist():
        with suppress(Exception):  # a file that can't be decoded has no say
            picture = Image.open(io.BytesIO(survey.tree.entry(key).read()))
            if picture.width * picture.height <= _MOST_PIXELS:
                pixels = np.asarray(picture.resize((64, 64), Image.Resampling.NEAREST), np.int64).reshape(
                    4096, -1
                )
                lossy = picture.format in ("JPEG", "WEBP")
                counts = np.sort(np.unique(pixels // 16 if lossy else pixels, axis=0, return_counts=True)[1])
                verdicts.append(counts[-2 if lossy else -24 :].sum() >= 0.85 * counts.sum())
    return bool(verdicts) and all(verdicts)
