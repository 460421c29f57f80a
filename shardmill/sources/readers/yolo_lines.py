"""The objects in one of YOLO's label files, in fractions of the picture's sides."""

import re
from typing import Any

from shardmill.sources.readers.coco_shapes import shapes_of
from shardmill.sources.tables.values import numbers
from shardmill.store import files

# Boxes may hang over the picture's edge. A number beyond these is in pixels.
_LEAST, _MOST = -0.5, 1.5
_MOST_CLASSES = 1 << 20
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")


def label_lines(data: bytes) -> list[tuple[int, str]]:
    """Each line with its number, without blank lines and comments."""
    lines = enumerate((line.strip("\ufeff\0\x1a \t") for line in files.to_text(data).splitlines()), 1)
    return [(number, line) for number, line in lines if line.strip() and not line.startswith("#")]


def line_numbers(line: str) -> list[float] | None:
    """The numbers of a line that has enough of them for a box."""
    cells = line.split()
    if "," in line:
        spaced = len(cells) >= 5 and "." not in line
        cells = (_DECIMAL_COMMA.sub(".", line) if spaced else line).replace(",", " ").split()
    return numbers(cells) if len(cells) >= 5 else None


def parse_line(line: str, names: list[str], keypoints: tuple[int, int] | None) -> dict[str, Any]:
    """An object's columns. Raises ValueError with what is wrong.

    `keypoints` is data.yaml's `kpt_shape`: how many there are, and how many numbers each has.
    """
    if not (found := line_numbers(line)):
        raise ValueError("they are not a class number and four or more numbers")
    number, *values = found
    if number % 1 or not 0 <= number < (len(names) or _MOST_CLASSES):
        raise ValueError(f"their class is not one of the {len(names) or 'whole'} class numbers")
    annotation: dict[str, Any] = {}
    if keypoints and len(values) == 4 + keypoints[0] * keypoints[1]:
        annotation["keypoints"] = _keypoints(values[4:], keypoints[1])
        values = values[:4]
    elif len(values) % 2 and not 0 <= values.pop() <= 1:  # a prediction ends in its confidence
        raise ValueError("they have an x without its y")
    if min(values) < _LEAST or max(values) > _MOST:
        raise ValueError("their numbers are not fractions of the picture's sides")
    if len(values) > 4:
        annotation["segmentation"] = [values]
    else:
        x, y, width, height = values
        if min(width, height) < 0:
            raise ValueError("their width or height is negative")
        annotation["bbox"] = [x - width / 2, y - height / 2, width, height]
    label = names[int(number)] if names else str(int(number))
    return shapes_of(annotation, {}, lambda _: None) | {"label": label, "iscrowd": False, "difficult": False}


def _keypoints(values: list[float], each: int) -> list[float]:
    if each == 3:
        return values
    points = zip(values[0::2], values[1::2], strict=True)
    return [value for x, y in points for value in ((x, y, 2) if x > 0 or y > 0 else (0, 0, 0))]
