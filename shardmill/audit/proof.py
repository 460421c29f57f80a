"""Whether two files show the same picture, judged on their own pixels, and which is the worse copy.

The pair is aligned and compared at the smaller one's size. Compression and resizing disturb all detail
about alike, while a scratch or another digit stands out in one spot. And a copy has its source's noise,
which a second shot has not.
"""

import io
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from shardmill.audit.differences import Differences
from shardmill.audit.previews import DETAILED
from shardmill.audit.registration import Placement, View, cut, placements
from shardmill.audit.rows import LOSSLESS
from shardmill.images.decoder import decode_and_probe, decode_values
from shardmill.images.limits import ImageError
from shardmill.images.plugins import opened
from shardmill.samples.blocks import blocks, in_threads

# Raise it when the same two files get another verdict.
VERSION = 3
# The longer side at which larger pictures are compared.
_LARGEST = 2048
# The most by which a spot of a copy differs: in levels, and in multiples of the pair's usual difference.
_WORST_SPOT, _STANDS_OUT = 24, 4.5
_COLOUR_SPOT, _COLOUR_PATCH = 3.2, 2.0
# Correlations: of a copy's detail at least, of two shots' noise at most, and of noise that is surely one.
_SAME_DETAIL, _OTHER_NOISE, _SAME_NOISE = 0.88, 0.08, 0.995
# The noise that rounding to 8 bits leaves, and that JPEG does for each step of its quantization table.
_ROUNDING, _PER_STEP = 0.14, 0.14
_EVEN = 1.3
# Where the usual spot differs by less than the first, nothing was compressed, and the second is an edit.
_UNTOUCHED, _FAINTEST_EDIT = 0.05, 0.5
# Two copies are as good as each other within this factor.
_MARGIN = 1.03
_MIDDLE = 384
_PAIRS_AT_ONCE = 32
_ENLARGERS = [Image.Resampling[name] for name in ("BICUBIC", "LANCZOS", "BILINEAR", "NEAREST")]


class Match(IntEnum):
    DIFFERENT = 0
    NO_SPOT_DIFFERS = 1  # but their noise does: compressed more than their files say, or two shots
    SAME = 2


class Verdict(NamedTuple):
    match: Match = Match.DIFFERENT
    # Whether each is the other made smaller, cropped, padded or enlarged.
    first_worse: bool = False
    second_worse: bool = False


# Verdicts as records.
VERDICT = np.dtype([("match", np.int8), ("first_worse", bool), ("second_worse", bool)])


class _File(NamedTuple):
    view: View
    reduction: float  # the file's pixels to one of the view's, along a side
    steps: list[int]  # a JPEG's quantization table for brightness
    lossless: bool
    deep: bool
    # What its picture hides: values of over 8 bits, levels too close to see (a label map's), or alpha.
    values: np.ndarray | None
    alpha: np.ndarray | None


def compare_images(
    read: Callable[[np.ndarray], Iterator[bytes]], first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """The VERDICT of each pair of images. `read` gives the files of some images."""

    def pairs() -> Iterator[tuple[bytes, bytes]]:
        """The next files are read while the last are compared."""
        for part in blocks(len(first), _PAIRS_AT_ONCE):
            images, places = np.unique(np.stack([first[part], second[part]], 1), return_inverse=True)
            files = list(read(images))
            yield from ((files[one], files[other]) for one, other in places.reshape(-1, 2))

    # Pairs are spread over threads, so OpenCV's own would only wait for one another.
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        return np.array(in_threads(lambda pair: tuple(compare(*pair)), pairs()), VERDICT)
    finally:
        cv2.setNumThreads(threads)


def compare(first: bytes, second: bytes) -> Verdict:
    files = one, other = _open(first), _open(second)
    if _differ(one.values, other.values, 0) or _differ(one.alpha, other.alpha, _WORST_SPOT):
        return Verdict()
    verdict = _compare_pictures(files)
    if verdict.match and one.deep != other.deep:
        return Verdict(verdict.match, first_worse=other.deep, second_worse=one.deep)
    return verdict


def _differ(first: np.ndarray | None, second: np.ndarray | None, tolerance: float) -> bool:
    """Whether arrays of one shape differ, mirrored or not."""
    if first is None or second is None or first.shape != second.shape:
        return False
    sides = second, second[:, ::-1]
    return not any(np.allclose(first, side, rtol=0, atol=tolerance, equal_nan=True) for side in sides)


def _compare_pictures(files: tuple[_File, _File]) -> Verdict:
    for placement in placements(files[0].view, files[1].view):
        for box in _common_parts(placement):
            best = Match.DIFFERENT
            for pictures in _renderings(placement, box):
                found = Differences(*pictures, reframed=placement.offset > 2)
                best = max(best, _match(found, files, placement))
                # A wrong placement or another way to resize leaves differences all over, not in one spot.
                in_one_spot = found.worst_spot > 3 * _STANDS_OUT * (found.usual_spot + 1)
                if best == Match.SAME or in_one_spot:
                    break
            if best:
                return Verdict(best, *_worse(files, placement, box))
            if in_one_spot and placement.offset < 2:
                return Verdict()
    return Verdict()


def _open(data: bytes) -> _File:
    picture, probe = decode_and_probe(data, longer_side=_LARGEST)
    steps = _quantization(data) if probe.format == "jpeg" else []
    view, deep = View(picture), probe.depth != "uint8"
    values = alpha = None
    if deep:
        values = decode_values(data)
    elif not steps and np.ptp(view.gray.getextrema()) <= _WORST_SPOT:
        values = np.asarray(picture)
    if not (deep or steps or probe.plain):
        alpha = _alpha(data, probe.format)
    return _File(view, probe.width / picture.width, steps, probe.format in LOSSLESS, deep, values, alpha)


def _alpha(data: bytes, format: str) -> np.ndarray | None:
    try:
        with opened(data, format) as image:
            return np.asarray(image.convert("RGBA").getchannel("A")) if image.has_transparency_data else None
    except ImageError:  # The decoder reads some files that Pillow refuses.
        return None


def _quantization(data: bytes) -> list[int]:
    try:
        tables = JpegImageFile(io.BytesIO(data)).quantization
    except (OSError, SyntaxError, ValueError):  # Pillow refuses some headers that the decoder reads.
        return []
    return tables[min(tables)] if tables else []


def _common_parts(placement: Placement) -> Iterator[np.ndarray]:
    """The boxes to compare. One picture must hold all of the other: views that only overlap are two."""
    first, second = placement.first, placement.second
    pixel = np.maximum(1 / placement.scale, 1)
    # A figure that moves or grows on a plain ground would pass for a cropped or padded copy.
    one_size = first.picture.size == second.picture.size and min(first.picture.size) >= DETAILED
    if one_size and placement.offset > 0.75 and _on_one_ground(first, second):
        return

    def within(ours: np.ndarray, theirs: np.ndarray, slack: float) -> Iterator[np.ndarray]:
        box = placement.overlap(ours, theirs)
        held = any((np.abs(box - one) <= slack * pixel).all() for one in (ours, placement.backward(theirs)))
        if held and (box[1] - box[0] >= 4 * pixel).all():
            yield box

    yield from within(first.frame, second.frame, 1.5)
    # A copy may be both cropped and padded. Pictures with one frame must agree in their borders too.
    if placement.offset > 2 and (first.padded or second.padded):
        yield from within(first.content, second.content, 3)


def _on_one_ground(*views: View) -> bool:
    """Whether the pictures' outermost pixels are nearly all of one level."""
    grays = [np.asarray(view.gray) for view in views]
    rim = np.concatenate([side.ravel() for gray in grays for side in (gray[[0, -1]], gray[:, [0, -1]])])
    return bool(np.mean(np.abs(rim - np.median(rim)) <= 6) > 0.9)


def _renderings(placement: Placement, box: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The box of both pictures at one size: resized well, then in the coarse ways that programs also use."""
    first, second = placement.first.picture, placement.second.picture
    size = (box[1] - box[0]) * np.minimum(placement.scale, 1)
    size = np.maximum(np.rint(size * min(1, _LARGEST / size.max())), 4).astype(int)
    yield cut(first, box, size), cut(second, placement.forward(box), size)
    small, large = sorted((first, second), key=lambda picture: picture.width * picture.height)
    if placement.offset < 1e-6 and small.size != large.size and max(small.size) <= _LARGEST:
        for method in (cv2.INTER_LINEAR, cv2.INTER_NEAREST_EXACT):
            yield np.asarray(small), cv2.resize(np.asarray(large), small.size, interpolation=method)
        yield np.asarray(small), np.asarray(large.resize(small.size, Image.Resampling.BOX))


def _match(found: Differences, files: tuple[_File, _File], placement: Placement) -> Match:
    if (
        found.worst_spot > _WORST_SPOT
        or found.worst_spot > _STANDS_OUT * (found.usual_spot + 1)
        or found.detail.correlation < _SAME_DETAIL
        or found.colour_spot > min(_COLOUR_SPOT * (found.usual_spot + 2), _WORST_SPOT)
        or found.colour_patch > _COLOUR_PATCH * (found.usual_spot + 2)
        or found.repainted
    ):
        return Match.DIFFERENT
    same_size = files[0].view.picture.size == files[1].view.picture.size
    if same_size and placement.offset < 1e-6 and files[0].lossless and files[1].lossless:
        allowed = _FAINTEST_EDIT if found.usual_spot < _UNTOUCHED else _WORST_SPOT / 2
        if max(found.worst_spot, found.colour_spot) > allowed:
            return Match.DIFFERENT
    # One camera gives all its shots one size and one table, while saving so again changes next to nothing.
    one_camera = same_size and files[0].steps == files[1].steps and placement.second is files[1].view
    step = max(np.reshape(file.steps, (8, 8))[:4, :4].mean() if file.steps else 0 for file in files)
    compression = _ROUNDING + _PER_STEP * step * (0.2 if one_camera else 1)
    grain = found.grain
    explained = grain.difference < compression or grain.correlation > _SAME_NOISE
    # Each shot has noise of its own, as much in flat parts as on edges. Compression does more to edges.
    even = found.detail.difference < _EVEN * grain.difference and grain.unshared > 0.55 * grain.difference
    independent = grain.unshared > 1.5 * _ROUNDING and (
        grain.correlation < _OTHER_NOISE or (one_camera and even)
    )
    if explained:
        return Match.NO_SPOT_DIFFERS if grain.correlation < _OTHER_NOISE and independent else Match.SAME
    return Match.DIFFERENT if independent else Match.NO_SPOT_DIFFERS


def _worse(files: tuple[_File, _File], placement: Placement, box: np.ndarray) -> tuple[bool, bool]:
    """The better copy shows more, or more finely. Of two that show the same, it has fewer pixels."""
    views, boxes = (placement.first, placement.second), np.stack([box, placement.forward(box)])
    contents = np.stack([view.content for view in views])
    inside = contents.clip(boxes[:, :1], boxes[:, 1:])
    more = [_shows_more(view, own) for view, own in zip(views, boxes, strict=True)]
    shown = 1 + more * (_areas(contents) - _areas(inside)) / _areas(boxes)
    reductions = np.square([file.reduction for file in files])
    pixels = _areas(boxes) * reductions
    small, large = np.argsort(pixels, kind="stable")
    finer = pixels[large] / pixels[small]
    # A crop is often enlarged back to its source's size, which is too little to detect.
    real = finer > 1.1 * shown[small] / shown[large] or shown[small] < 1.1 * shown[large]
    if real and finer > _MARGIN:
        real = not _is_enlarged(views[large], boxes[large], views[small], boxes[small], files[large])
    worth = shown * pixels if real else shown
    if worth.max() < _MARGIN * worth.min():
        worth = 1 / (_areas(np.stack([view.frame for view in views])) * reductions)
    return bool(_MARGIN * worth[0] < worth[1]), bool(_MARGIN * worth[1] < worth[0])


def _shows_more(view: View, box: np.ndarray) -> bool:
    """Whether what lies around the box is more than padding."""
    (left, top), (right, bottom) = np.rint(box + np.array([[-3], [3]])).clip(0).astype(int)
    around = np.ones(view.gray.size[::-1], bool)
    around[top:bottom, left:right] = False
    if not (levels := np.asarray(view.gray)[around].astype(np.int16)).size:
        return False
    away = np.abs(levels - np.median(levels))
    return bool(np.median(away) > 1 or (away > 24).mean() > 0.002)


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 1] - boxes[:, 0]).prod(1)


def _is_enlarged(large: View, box: np.ndarray, small: View, small_box: np.ndarray, file: _File) -> bool:
    """Whether the small picture, enlarged and compressed as the large one is, has all that this has."""
    # The middle serves, from a corner on JPEG's grid.
    start = np.maximum(np.ceil(box[0] / 8), (box.mean(0) - _MIDDLE / 2) // 8) * 8
    part = np.stack([start, np.minimum(np.floor(box[1]), start + _MIDDLE)]).astype(int)
    if (part[1] - part[0]).min() < 8:
        return False
    scale = (box[1] - box[0]) / (small_box[1] - small_box[0])
    source = small_box[0] + (part - box[0]) / scale
    target = np.asarray(large.gray, np.float32)[part[0, 1] : part[1, 1], part[0, 0] : part[1, 0]]
    for method in _ENLARGERS:
        guess = Image.fromarray(cut(small.picture, source, part[1] - part[0], method)).convert("L")
        levels, noise = np.asarray(guess, np.float32), 0.0
        if file.steps and file.reduction == 1:
            guess.save(data := io.BytesIO(), "JPEG", qtables=[file.steps])
            noise = np.std(np.asarray(Image.open(data, formats=["JPEG"])) - levels)
        # Other programs' filters differ a little from these, in proportion to the detail that they enlarge.
        leeway = 0.15 + 0.1 * min(scale.min() - 1, 1) * np.std(levels - cv2.blur(levels, (5, 5)))
        if np.std(target - levels) < 1.05 * noise + leeway:
            return True
    return False
