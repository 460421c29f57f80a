"""Pairing segmentation masks with images, by a folder, a suffix or a column."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.samples.codes import some
from shardmill.samples.masks import MASK_FILE, MASK_LOCATION
from shardmill.samples.schema import with_columns
from shardmill.sources.files.entries import MISSING
from shardmill.sources.files.images import IMAGE_NAME, are_images
from shardmill.sources.files.opener import Opener
from shardmill.sources.result import counted
from shardmill.store import files

# What a mask's name may add to its image's, as in 001_mask.png.
MASK_ENDING = r"[_.-](masks?|seg|segmentation|gt|labels?|labelids|annot|annotation)"
_EXTENSIONS = f"(?i)({IMAGE_NAME.removesuffix('$')})+$"
_WORDS = re.compile(r"[^/_. -]+").findall
_NONE, _AMBIGUOUS = -1, -2


class Paired(NamedTuple):
    samples: pa.Table  # with the column MASK_FILE, and a `reason` where a mask is missing
    unmatched: pa.Table  # the entries of masks that no image has
    notes: list[str]


def is_suffix(option: str) -> bool:
    """Whether `masks` is the end of the masks' names, such as _mask.png, and not a folder."""
    return bool(re.fullmatch(r"[_.-][^/\\]*[^/\\.]", option))


def take_masks(option: str, images: pa.Table, opener: Opener) -> tuple[pa.Table, pa.Table]:
    """A source's images without the masks among them, and the masks that its `masks` option names.

    A suffix is taken off the masks' keys.
    """
    if is_suffix(option):
        ending = re.escape(option) + ("$" if re.search(_EXTENSIONS, option) else r"\.[^./]+$")
        chosen = pc.match_substring_regex(images["key"], ending, ignore_case=True)
        masks = images.filter(chosen)
        masks = with_columns(masks, {"key": pc.replace_substring_regex(masks["key"], f"(?i){ending}", "")})
    else:
        found = opener.tree(option).files
        masks = found.filter(are_images(found))
        chosen = pc.is_in(images["source"], masks["source"].combine_chunks())
    if not len(masks):
        raise InputError(
            f"masks: {files.redact(option)} matches no image file; name the masks' folder, or the end of "
            "their names, such as _mask.png."
        )
    return images.filter(pc.invert(chosen)), masks


def pair_masks(samples: pa.Table, masks: pa.Table, *, required: bool = True) -> Paired:
    """Give each sample the mask of its name. Both tables have the columns of `entries.ENTRIES`.

    If masks are `required`, an image without one fails when others in its folder have theirs.
    """
    classes = are_class_masks(masks["key"])
    spare, masks = masks["source"].filter(~classes), masks.filter(classes)
    rows = match_masks(samples["key"], masks["key"])
    paired = rows >= 0
    folders = _folders(samples["key"]).dictionary_encode().indices.to_numpy()
    missing = (rows == _NONE) & np.isin(folders, folders[paired]) & required
    own = masks.take(pa.array(rows, mask=~paired))
    reasons = pc.if_else(
        rows == _AMBIGUOUS, "its name fits several images or masks", pc.if_else(missing, MISSING, None)
    )
    samples = with_masks(samples, with_columns(own, {"reason": pc.coalesce(own["reason"], reasons)}))
    unmatched = masks.filter(~np.isin(np.arange(len(masks)), rows))
    notes = []
    if len(spare):
        notes.append(
            f"Skipped {counted(len(spare), 'picture')} beside the labelIds masks, such as {spare[0]}."
        )
    if len(unmatched):
        names = some(sorted(unmatched["source"].to_pylist()))
        notes.append(f"No image was found for {counted(len(unmatched), 'mask')}: {names}.")
    if len(bare := samples["source"].filter((rows == _NONE) & ~missing)):
        places = some(sorted(pc.unique(_folders(bare)).to_pylist()))
        notes.append(f"Kept {counted(len(bare), 'image')} without a mask, in {places}.")
    return Paired(samples, unmatched, notes)


def are_class_masks(keys: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Where an image has several masks, as in Cityscapes, `labelIds` holds the classes."""
    chosen = np.asarray(pc.match_substring_regex(keys, r"(?i)_labelids\.\w+$"))
    return chosen if chosen.any() else ~chosen


def with_masks(samples: pa.Table, masks: pa.Table) -> pa.Table:
    """`masks` has an entry for each sample, as `Tree.find` gives them. One that is all null is no mask."""
    web = pc.match_substring_regex(masks["uri"], "^https?://", ignore_case=True).fill_null(False)
    if pc.any(web).as_py():
        raise InputError(
            f"The mask {masks['source'].filter(web)[0]} is at a web address, and masks are not downloaded "
            "one by one; put them in a folder, on S3, or in a zip or tar, which may be at a URL."
        )
    location = pa.StructArray.from_arrays(
        [masks[field.name].combine_chunks() for field in MASK_LOCATION],
        fields=list(MASK_LOCATION),
        mask=masks["uri"].is_null().combine_chunks(),
    )
    named = pc.binary_join_element_wise(" ", masks["source"], "").fill_null("")
    reasons = pc.binary_join_element_wise("its mask", named, " is unusable: ", masks["reason"], "")
    reasons = pc.if_else(
        pc.equal(masks["reason"], MISSING),
        pc.binary_join_element_wise("its mask", named, " is missing", ""),
        reasons,
    )
    if "reason" in samples.column_names:
        reasons = pc.coalesce(samples["reason"], reasons)
    return with_columns(samples, {MASK_FILE: location, "reason": reasons})


def match_masks(images: pa.ChunkedArray, masks: pa.ChunkedArray) -> np.ndarray:
    """For each image's key, the row of its mask's key: -1 for none, and -2 where that is ambiguous.

    Paths are compared without extensions, and without the words that only one side's folders have, such
    as `images` and `masks`. Of the ways to read the names, the one that pairs the most is taken.
    """
    best = np.full(len(images), _NONE)
    if not (len(images) and len(masks)):
        return best
    image_folders, mask_folders = _shared_words(_folders(images), _folders(masks))
    for image_names, mask_names in _readings(_stems(images), _stems(masks)):
        rows = _match(
            pc.binary_join_element_wise(image_folders, image_names, "/"),
            pc.binary_join_element_wise(mask_folders, mask_names, "/"),
        )
        if ((rows >= 0).sum(), (rows != _NONE).sum()) > ((best >= 0).sum(), (best != _NONE).sum()):
            best = rows
        if (best >= 0).sum() == min(len(images), len(masks)):
            break
    return best


def _match(images: pa.Array, masks: pa.Array) -> np.ndarray:
    rows = pc.index_in(images, masks).fill_null(_NONE).to_numpy().astype(np.int64)
    found = rows >= 0
    rivals = np.maximum(
        np.bincount(rows[found], minlength=len(masks)),
        np.bincount(pc.index_in(masks, masks).to_numpy(), minlength=len(masks)),
    )
    return np.where(found & (rivals[rows] > 1), _AMBIGUOUS, rows)


def _readings(images: pa.Array, masks: pa.Array) -> Iterator[tuple[pa.Array, pa.Array]]:
    yield images, masks
    yield images, pc.replace_substring_regex(masks, f"(?i){MASK_ENDING}$", "")
    yield images, _without_affixes(masks)
    yield _without_affixes(images), _without_affixes(masks)
    yield pc.replace_substring_regex(images, "_0000$", ""), masks  # nnU-Net numbers an image's channels


def _without_affixes(stems: pa.Array) -> pa.Array:
    """Without the words that all start or end with, as in image_001 or 001_leftImg8bit."""
    for affix in (r"^[A-Za-z]+[_.-]?", r"[_.-][A-Za-z][^_.-]*$"):
        while True:
            found = pc.struct_field(pc.extract_regex(stems, f"(?P<affix>{affix})"), "affix")
            if found.null_count or pc.count_distinct(found).as_py() > 1:
                break
            shorter = pc.replace_substring_regex(stems, affix, "", max_replacements=1)
            if pc.any(pc.equal(shorter, "")).as_py():
                break
            stems = shorter
    return stems


def _folders(keys: pa.ChunkedArray) -> pa.Array:
    return pc.replace_substring_regex(keys, "/?[^/]*$", "").combine_chunks()


def _stems(keys: pa.ChunkedArray) -> pa.Array:
    names = pc.replace_substring_regex(keys, "(?s)^.*/", "")
    return pc.replace_substring_regex(names, _EXTENSIONS, "").combine_chunks()


def _shared_words(*sides: pa.Array) -> list[pa.Array]:
    encoded = [side.dictionary_encode() for side in sides]
    words = [[_WORDS(folder.lower()) for folder in side.dictionary.to_pylist()] for side in encoded]
    shared = set.intersection(*({word for folder in side for word in folder} for side in words))
    return [
        pa.array(["/".join(filter(shared.__contains__, folder)) for folder in folders]).take(side.indices)
        for side, folders in zip(encoded, words, strict=True)
    ]
