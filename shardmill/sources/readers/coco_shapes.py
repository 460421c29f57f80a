"""The box, mask and keypoints of one COCO annotation, checked before any other code trusts them."""

from collections.abc import Callable
from typing import Any

from shardmill.extras import require_extra
from shardmill.sources.limits import MAX_MASK_PIXELS
from shardmill.sources.readers.annotation_files import frame
from shardmill.sources.tables.values import numbers, whole_number


def shapes_of(
    annotation: dict[str, Any], sample: dict[str, Any], report: Callable[[str], None]
) -> dict[str, Any]:
    """An object's columns, without those that are absent or wrong. A mask can give `sample` its frame."""
    shapes: dict[str, Any] = {}
    segmentation = annotation.get("segmentation")
    if isinstance(segmentation, dict):
        if not (shapes := _mask(segmentation, sample)):
            report("Masks left out because their counts or size don't fit the image")
    elif segmentation and (polygons := _polygons(segmentation, report)):
        shapes["polygons"] = polygons
    if given := annotation.get("keypoints"):
        if (keypoints := numbers(given)) and not len(keypoints) % 3:
            shapes["keypoints"] = keypoints
        else:
            report("Keypoints left out because they are not triples of numbers")
    if (box := numbers(annotation.get("bbox"))) and len(box) == 4 and min(box[2:]) >= 0:
        shapes["bbox"] = box
    else:
        if "bbox" not in shapes and (points := _points(shapes)):
            xs, ys = points[0::2], points[1::2]
            shapes["bbox"] = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
        if annotation.get("bbox") and "bbox" in shapes:
            report("Boxes computed from the mask or keypoints because they are not four usable numbers")
    if area := numbers([annotation.get("area")]):
        shapes["area"] = area[0]
    elif "polygons" in shapes:
        shapes["area"] = sum(map(_enclosed, shapes["polygons"]))
    elif "bbox" in shapes:
        shapes.setdefault("area", shapes["bbox"][2] * shapes["bbox"][3])
    return shapes


def _points(shapes: dict[str, Any]) -> list[float]:
    if "polygons" in shapes:
        return [value for polygon in shapes["polygons"] for value in polygon]
    marks = shapes.get("keypoints", [])
    return [value for at in range(0, len(marks), 3) if marks[at + 2] > 0 for value in marks[at : at + 2]]


def _enclosed(polygon: list[float]) -> float:
    xs, ys = polygon[0::2], polygon[1::2]
    return abs(sum(xs[at - 1] * ys[at] - xs[at] * ys[at - 1] for at in range(len(xs)))) / 2


def _polygons(segmentation: object, report: Callable[[str], None]) -> list[list[float]]:
    nested = isinstance(segmentation, list) and isinstance(segmentation[0], list)
    polygons = []
    for given in segmentation if isinstance(segmentation, list) and nested else [segmentation]:
        if (polygon := numbers(given)) and len(polygon) >= 6 and not len(polygon) % 2:
            polygons.append(polygon)
        elif given:
            report("Polygons left out because they are not three or more points")
    return polygons


def _mask(segmentation: dict[str, Any], sample: dict[str, Any]) -> dict[str, Any]:
    """pycocotools reads and writes past its buffers when the runs don't add up to the size."""
    size, counts = segmentation.get("size"), segmentation.get("counts")
    drawn = frame(size[1], size[0]) if isinstance(size, list) and len(size) == 2 else {}
    if not drawn or any(sample.get(side, length) != length for side, length in drawn.items()):
        return {}
    width, height = drawn.values()
    runs = _runs(counts) if isinstance(counts, str) else counts if isinstance(counts, list) else []
    lengths = [-1 if (length := whole_number(run)) is None else length for run in runs]
    if width * height > MAX_MASK_PIXELS or sum(lengths) != width * height or min(lengths) < 0:
        return {}
    sample.update(drawn)
    require_extra("coco", "A mask in COCO's run-length form")
    from pycocotools import mask as rle

    mask = rle.frPyObjects({"size": [height, width], "counts": lengths}, height, width)
    return {"rle": mask["counts"].decode(), "bbox": rle.toBbox(mask).tolist(), "area": float(rle.area(mask))}


def _runs(text: str) -> list[int]:
    """Compressed counts: five bits a character, each run from the fourth on as a step from two runs back."""
    runs: list[int] = []
    value = shift = 0
    for character in text:
        code = ord(character) - 48
        if not 0 <= code < 64 or shift > 35:
            return []
        value |= (code & 0x1F) << shift
        shift += 5
        if not code & 0x20:
            value -= (1 << shift) if code & 0x10 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return [] if shift else runs
