"""Boxes, masks and keypoints follow their picture when it is turned upright or resized."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from shardmill.extras import require_extra
from shardmill.samples.codes import places
from shardmill.samples.schema import USER_PREFIX, with_columns

# A COCO image's licence travels as the user's columns do, and so reaches every output.
LICENSE = pa.schema(
    {
        f"{USER_PREFIX}license_id": pa.int64(),
        f"{USER_PREFIX}license": pa.string(),
        f"{USER_PREFIX}license_url": pa.string(),
    }
)


@dataclass(frozen=True)
class _Moves:
    """For each object: its frame's width and height before and after, and the EXIF orientation between."""

    before: np.ndarray
    after: np.ndarray
    orientation: np.ndarray  # 1, or one of 5 to 8, which swap the axes

    @property
    def upright(self) -> np.ndarray:
        return np.where((self.orientation > 4)[:, None], self.before[:, ::-1], self.before)

    @property
    def scale(self) -> np.ndarray:
        return self.after / self.upright

    def points(self, xy: np.ndarray, owners: np.ndarray) -> np.ndarray:
        orientation = self.orientation[owners]
        xy = np.where((orientation > 4)[:, None], xy[:, ::-1], xy)
        mirrored = np.stack([np.isin(orientation, (6, 7)), np.isin(orientation, (7, 8))], axis=1)
        return np.where(mirrored, self.upright[owners] - xy, xy) * self.scale[owners]


def objects_of(objects: pa.Table, samples: pa.Table) -> pa.Table:
    """The objects of these samples, in their own order."""
    return objects.filter(pc.is_in(objects["id"], samples["id"].combine_chunks()))


def objects_by_rows(objects: pa.Table, samples: pa.Table) -> Callable[[np.ndarray], pa.Table]:
    """`objects_of` for many sets of the samples' rows, each in a time that follows its own size."""
    if not len(objects):
        return lambda _: objects
    objects = objects.combine_chunks()
    owners = places(objects["id"], samples["id"])
    order = np.argsort(owners, kind="stable")
    bounds = np.searchsorted(owners[order], np.arange(len(samples) + 1))

    def of_rows(rows: np.ndarray) -> pa.Table:
        rows = np.unique(rows)
        counts = bounds[rows + 1] - bounds[rows]
        places = np.arange(counts.sum()) + np.repeat(bounds[rows] - (np.cumsum(counts) - counts), counts)
        return objects.take(np.sort(order[places]))

    return of_rows


def displayed_objects(objects: pa.Table, samples: pa.Table) -> pa.Table:
    """Objects moved from the frame that they were drawn in to displayed pixels, without failed samples'."""
    if not len(objects):
        return objects
    samples, drawn, shown = _frames(samples)
    orientation = samples["orientation"].fill_null(1).to_numpy()
    # A landscape frame for a portrait picture, or the reverse: drawn on the pixels as they are stored.
    sideways = (orientation > 4) & ((drawn[:, 0] - drawn[:, 1]) * (shown[:, 0] - shown[:, 1]) < 0)
    if (swapped := _is_swapped(samples, drawn, shown)).any():
        # An RLE has the stated size whatever the picture's, so its object still moves.
        encoded = objects["id"].filter(objects["rle"].is_valid())
        swapped &= places(samples["id"], encoded.combine_chunks()) < 0
    drawn = np.where(swapped[:, None], shown, drawn)
    return _move(objects, samples, drawn, shown, np.where(sideways, orientation, 1))


def frame_notes(samples: pa.Table) -> list[str]:
    """Sentences on the images whose annotations state another size than they have."""
    samples, drawn, shown = _frames(samples)
    swapped, notes = _is_swapped(samples, drawn, shown), []
    # A frame of one pixel holds fractions, and a rotated one is explained by EXIF.
    other = (drawn != shown).any(1) & (drawn != shown[:, ::-1]).any(1) & (drawn != 1).any(1)
    for rows, what in (
        (swapped, "swapped, so their boxes stay as given"),
        (other, "unlike their own, so their objects are scaled"),
    ):
        if rows.any():
            row = int(rows.argmax())
            notes.append(
                f"Images whose annotations give a width and height {what}: {rows.sum():,}, such as "
                f"{samples['source'][row]} (stated {drawn[row, 0]:.0f}x{drawn[row, 1]:.0f}, "
                f"really {shown[row, 0]:.0f}x{shown[row, 1]:.0f})."
            )
    return notes


def _frames(samples: pa.Table) -> tuple[pa.Table, np.ndarray, np.ndarray]:
    """The samples that were read, the size that each one's objects were drawn in, and its displayed size."""
    wanted = ("id", "source", "status", "width", "height", "drawn_width", "drawn_height", "orientation")
    samples = samples.select([name for name in wanted if name in samples.column_names])
    samples = samples.filter(pc.and_(pc.not_equal(samples["status"], "failed"), samples["width"].is_valid()))
    shown = _sizes(samples["width"], samples["height"])
    drawn = _sizes(samples["drawn_width"].fill_null(0), samples["drawn_height"].fill_null(0))
    return samples, np.where((drawn > 0).all(axis=1, keepdims=True), drawn, shown), shown


def _is_swapped(samples: pa.Table, drawn: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """Where a tool wrote the height as the width, and EXIF does not rotate the picture."""
    upright = samples["orientation"].fill_null(1).to_numpy() <= 4
    return upright & (drawn == shown[:, ::-1]).all(1) & (drawn != shown).any(1)


def scale_objects(objects: pa.Table, samples: pa.Table, widths: ArrayLike, heights: ArrayLike) -> pa.Table:
    """The objects of `samples`, from each one's displayed size to its new width and height."""
    shown = _sizes(samples["width"], samples["height"])
    return _move(objects, samples, shown, _sizes(widths, heights), np.ones(len(samples), np.int8))


def _sizes(widths: ArrayLike, heights: ArrayLike) -> np.ndarray:
    return np.stack([np.asarray(widths, np.float64), np.asarray(heights, np.float64)], axis=1)


def _move(
    objects: pa.Table, samples: pa.Table, before: np.ndarray, after: np.ndarray, orientation: np.ndarray
) -> pa.Table:
    objects = objects_of(objects, samples)
    rows = pc.index_in(objects["id"], samples["id"].combine_chunks()).to_numpy()
    moves = _Moves(before[rows], after[rows], orientation[rows])
    moved = (moves.before != moves.after).any(axis=1)
    if not moved.any():
        return objects
    # Only what moves is computed again, so the others keep their exact numbers.
    moves = _Moves(moves.before[moved], moves.after[moved], moves.orientation[moved])
    moving = objects.filter(moved)
    columns = {
        "bbox": _boxes(moving["bbox"].combine_chunks(), moves),
        "area": pc.multiply(moving["area"], moves.scale.prod(axis=1)),
        "polygons": _polygons(moving["polygons"].combine_chunks(), moves),
        "rle": _masks(moving["rle"].to_pylist(), moves),
        "keypoints": _keypoints(moving["keypoints"].combine_chunks(), moves),
    }
    both = pa.concat_tables([objects.filter(~moved), with_columns(moving, columns).cast(objects.schema)])
    return both.take(np.argsort(np.argsort(moved, kind="stable")))


def _lengths(lists: pa.ListArray) -> np.ndarray:
    return np.asarray(pc.list_value_length(lists).fill_null(0))


def _owners(lists: pa.ListArray, numbers_each: int = 1) -> np.ndarray:
    return np.repeat(np.arange(len(lists)), _lengths(lists) // numbers_each)


def _refill(lists: pa.ListArray, values: np.ndarray | pa.Array) -> pa.ListArray:
    offsets = pa.array(np.concatenate([[0], np.cumsum(_lengths(lists))]), pa.int32())
    return pa.ListArray.from_arrays(offsets, values, mask=lists.is_null())


def _boxes(lists: pa.ListArray, moves: _Moves) -> pa.ListArray:
    boxes, owners = np.asarray(lists.flatten()).reshape(-1, 4), _owners(lists, 4)
    near, far = moves.points(boxes[:, :2], owners), moves.points(boxes[:, :2] + boxes[:, 2:], owners)
    return _refill(lists, np.hstack([np.minimum(near, far), np.abs(far - near)]).ravel())


def _polygons(lists: pa.ListArray, moves: _Moves) -> pa.ListArray:
    rings = lists.flatten()
    points = moves.points(np.asarray(rings.flatten()).reshape(-1, 2), _owners(lists)[_owners(rings, 2)])
    return _refill(lists, _refill(rings, points.ravel()))


def _keypoints(lists: pa.ListArray, moves: _Moves) -> pa.ListArray:
    points = np.array(lists.flatten()).reshape(-1, 3)
    marked = points[:, 2] > 0
    points[marked, :2] = moves.points(points[marked, :2], _owners(lists, 3)[marked])
    return _refill(lists, points.ravel())


def _masks(counts: list[str | None], moves: _Moves) -> pa.Array:
    if not any(counts):
        return pa.array(counts, pa.string())
    require_extra("coco", "Turning or resizing a mask")
    from pycocotools import mask as rle

    for row, text in enumerate(counts):
        if text is None:
            continue
        (width, height), (new_width, new_height) = moves.before[row].astype(int), moves.after[row].astype(int)
        mask = rle.decode({"size": [height, width], "counts": text.encode()})
        if (orientation := moves.orientation[row]) > 4:
            mask = mask.T[:: -1 if orientation in (7, 8) else 1, :: -1 if orientation in (6, 7) else 1]
        mask = mask[np.ix_(_nearest(mask.shape[0], new_height), _nearest(mask.shape[1], new_width))]
        counts[row] = rle.encode(np.asfortranarray(mask))["counts"].decode()
    return pa.array(counts, pa.string())


def _nearest(old: int, new: int) -> np.ndarray:
    return ((np.arange(new) + 0.5) * old / new).astype(int)
