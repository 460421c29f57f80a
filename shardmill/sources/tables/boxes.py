"""Tables with a row for each box: which columns hold it, and in what form."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.sources import TableSource
from shardmill.samples.codes import some
from shardmill.sources.tables.columns import PROBLEM, as_floats, is_list, plain_name, texts

# A row's box as x, y, width and height. It is NaN where the cells hold something else.
BOX = "\0box"
# The names of four numbers in a table without a header.
UNNAMED_BOX = ("box_1", "box_2", "box_3", "box_4")

_CORNERS = (("xmin", "ymin"), ("x1", "y1"), ("x0", "y0"), ("left", "top"), ("minx", "miny"), ("x", "y"))
_FAR_CORNERS = (("xmax", "ymax"), ("x2", "y2"), ("x1", "y1"), ("right", "bottom"), ("maxx", "maxy"))
_CENTRES = (
    ("xcenter", "ycenter"),
    ("centerx", "centery"),
    ("xcentre", "ycentre"),
    ("cx", "cy"),
    ("xc", "yc"),
)
_SIZES = (("w", "h"), ("width", "height"))
_FORMS: list[tuple[str | None, tuple[str, ...]]] = [
    *(("xyxy", near + far) for near, far in zip(_CORNERS, _FAR_CORNERS, strict=False)),
    *(("cxcywh", centre + size) for centre in _CENTRES for size in _SIZES),
    *(("xywh", corner + size) for corner in _CORNERS for size in _SIZES),
    (None, ("1", "2", "3", "4")),
]
_FRAMES = (("imagewidth", "imageheight"), ("imgwidth", "imgheight"), ("imgw", "imgh"), ("width", "height"))
_LABELS = ("labelname", "categoryname", "category", "name", "classid", "categoryid", "cls", "tag")
# So many boxes that all fit two corners are not a corner and a size by chance.
_ENOUGH_BOXES = 30
_BOX_PREFIX = re.compile("^(bounding|b|bnd)?box")


def box_columns(names: list[str], source: TableSource, where: str) -> tuple[list[str], str | None]:
    """The columns of the box, if there are any, and its form if that is known."""
    by_plain = {plain_name(name): name for name in reversed(names)}
    if given := source.columns.box:
        chosen = [name if name in names else by_plain.get(plain_name(name), "") for name in given]
        if len(given) not in (1, 4) or not all(chosen):
            raise InputError(
                f"columns.box must name one or four columns of {where} ({some(names, 12)}); correct it."
            )
        short = tuple(_BOX_PREFIX.sub("", plain_name(name)) for name in chosen)
        return chosen, source.box_format or next((form for form, known in _FORMS if known == short), None)
    # bbox_width is the box's, beside the picture's width.
    by_short = by_plain | {
        _BOX_PREFIX.sub("", one): by_plain[one] for one in filter(_BOX_PREFIX.match, by_plain)
    }
    for form, known in _FORMS:
        if all(name in by_short for name in known):
            return [by_short[name] for name in known], source.box_format or form
    return [by_short[""]] if "" in by_short and "" not in by_plain else [], source.box_format


def box_label(names: list[str]) -> str | None:
    """Beside a box, more names stand for its class."""
    by_plain = {plain_name(name): name for name in reversed(names)}
    return next((by_plain[name] for name in _LABELS if name in by_plain), None)


def read_boxes(
    table: pa.Table, columns: list[str], form: str | None, where: str, *, needed: bool
) -> dict[str, pa.Array]:
    """BOX and the frame. Columns that may be something else give nothing, unless boxes are `needed`."""
    values, blank = _values(table, columns)
    usable = np.isfinite(values).all(axis=1)
    if not usable.any():
        return {}
    frame = _frame(table, columns)
    fractions = np.abs(values[usable]).max() <= 1.5 and bool((values[usable] % 1).any())
    frame = np.ones((len(table), 2)) if fractions else frame
    if not (form := form or _evident_form(values[usable], frame[usable], fractions)):
        if not needed:
            return {}
        raise InputError(
            f"The boxes of {where} ({some(columns)}) may be two corners, a corner and a size, or a centre "
            "and a size; give its source box_format: xyxy, xywh or cxcywh."
        )
    if form == "xyxy":
        values[:, 2:] -= values[:, :2]
    elif form == "cxcywh":
        values[:, :2] -= values[:, 2:] / 2
    blank |= (values == 0).all(axis=1)  # how some tables mark a picture without objects
    values[~usable | (values[:, 2:] < 0).any(axis=1)] = np.nan
    offsets = pa.array(np.arange(len(table) + 1) * 4, pa.int32())
    unknown = ~((frame >= 1) & (frame < 2**31) & (frame == np.floor(frame))).all(axis=1)
    sides = (pa.array(np.where(unknown, 0, side).astype(np.int32), mask=unknown) for side in frame.T)
    boxes = pa.ListArray.from_arrays(offsets, values.ravel(), mask=pa.array(blank))
    return {BOX: boxes} | dict(zip(("drawn_width", "drawn_height"), sides, strict=True))


def _values(table: pa.Table, columns: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Four numbers a row, and which rows have no box."""
    if len(columns) == 4:
        cells = [texts(table[name]) for name in columns]
    else:
        text = pc.utf8_trim(texts(table[columns[0]]), "[]() ")
        whole = pc.extract_regex(
            text, "^" + r"[\s,;]+".join(rf"(?P<n{at}>[^\s,;]+)" for at in range(4)) + "$"
        )
        cells = [
            pc.coalesce(pc.struct_field(whole, at), pc.if_else(pc.equal(text, ""), None, "?"))
            for at in range(4)
        ]
    empty = (pc.match_substring_regex(cell, "(?i)^(nan?|null|none)$").fill_null(True) for cell in cells)
    return np.stack(list(map(as_floats, cells)), axis=1), np.all(list(map(np.asarray, empty)), axis=0)


def _frame(table: pa.Table, taken: list[str]) -> np.ndarray:
    free = (name for name in table.column_names if name not in (*taken, PROBLEM) and not is_list(table[name]))
    by_plain = {plain_name(name): name for name in free}
    for sides in _FRAMES:
        if all(side in by_plain for side in sides):
            return np.stack([as_floats(texts(table[by_plain[side]])) for side in sides], axis=1)
    return np.full((len(table), 2), np.nan)


def _evident_form(values: np.ndarray, frame: np.ndarray, fractions: bool) -> str | None:
    """The one form that the numbers allow. Centres are usual only in fractions."""
    near, far, slack = values[:, :2], values[:, 2:], frame * 0.02
    fits = {
        "xyxy": (far >= near).all(axis=1),
        "xywh": ~(near + far > frame + slack).any(axis=1),
        "cxcywh": ~((near + far / 2 > frame + slack) | (near - far / 2 < -slack)).any(axis=1) & fractions,
    }
    forms = [form for form, rows in fits.items() if rows.mean() >= 0.98]
    if "xyxy" in forms and len(np.unique(values, axis=0)) >= _ENOUGH_BOXES:
        return "xyxy"
    return forms[0] if len(forms) == 1 else None
