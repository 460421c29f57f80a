"""What a column without a known name is, from its values."""

import re
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.schema import TRAIN, USER_PREFIX
from shardmill.sources.files.images import IMAGE_SUFFIXES
from shardmill.sources.splits import split_of
from shardmill.sources.tables.boxes import UNNAMED_BOX
from shardmill.sources.tables.columns import PROBLEM, plain_name, texts

IMAGE_SUFFIX = rf"\.(?:{'|'.join(IMAGE_SUFFIXES)})"
has_image_suffix = re.compile(rf"(?i){IMAGE_SUFFIX}([?#]|$)").search
is_url = re.compile(r"\w+://\S+").fullmatch
_is_number = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?").fullmatch
_is_whole = re.compile(r"-?\d+(\.0)?").fullmatch
# Among fewer rows, each may well have a class of its own.
_MANY_ROWS = 20
_MOST_COLUMNS = 24
_PEEKED_ROWS = 200
_RUN_LENGTHS = ("encodedpixels", "rle", "rlemask")
_is_split_flag = re.compile(r"is(train|test)(ing)?(image|img|set)?").fullmatch
has_shape_keys = re.compile(
    r'(?i)"(x_?min|bbox|all_points_x|rle)":|"points":\s*\[\s*\[|"x":[^{}]*"(w|width)":'
).search
_is_box_list = re.compile(r"[\d.]+(,[\d.]+){4}( [\d.]+(,[\d.]+){4})*").fullmatch
_MOST_ROWS = 100_000
_is_class_name = re.compile(
    r"(label|class|category)(name|id|idx|index)?s?|targets?|diagnosis|dx|species|breed|choice|tags?|level|y"
).fullmatch
# What a list of credits or of files says is no class.
_is_no_class = re.compile(
    r"author|artist|creator|photographer|credit|copyright|licen[cs]e|owner|source|url|link|user|date|time|"
    r"year|size|bytes|width|height|hash|md5|sha\d|fold|note|comment|unnamed|index$|^n$|(?<!class)id$|"
    r"encodedpixels|rle|predictionstring"
).search


def is_location(text: str) -> bool:
    return bool(is_url(text) or ends_as_image(text))


def ends_as_image(text: str) -> bool:
    return any(map(has_image_suffix, text.rsplit(maxsplit=1)[-1:]))


def holds_shapes(table: pa.Table) -> bool:
    """Whether cells hold objects in a form that is not read, as CreateML's, Label Studio's and Keras's do."""
    if any(plain_name(name.removeprefix(USER_PREFIX)) in _RUN_LENGTHS for name in table.column_names):
        return True
    for column in table.slice(0, _PEEKED_ROWS).columns:
        cells = texts(column).drop_null().to_pylist()
        if cells and (
            any(has_shape_keys(cell.replace("'", '"')) for cell in cells) or all(map(_is_box_list, cells))
        ):
            return True
    return False


def role_of(cells: list[str]) -> str | None:
    """`path`, `split`, `caption` or `label`, or None for values such as scores and serial numbers."""
    if not (values := [value for cell in cells if (value := cell.strip())]):
        return None
    distinct = set(values)
    if 2 * sum(map(is_location, values)) > len(values):
        return "path"
    if all(map(split_of, distinct)):
        return "split"
    words = sum(len(re.findall(r"[^\W\d_]+(?:_\w+)*", value)) for value in values if " " in value)
    if words >= 3 * len(values) and 2 * len(distinct) > len(values):
        return "caption"
    if all(map(_is_number, distinct)) and not all(map(_is_whole, distinct)):
        return None
    return "label" if len(distinct) < max(_MANY_ROWS, 0.9 * len(values)) else None


def guess_roles(table: pa.Table, roles: dict[str, str]) -> dict[str, str]:
    """For a table with no column of a known name for labels or captions, those that plainly hold them."""
    if roles.keys() & {"label", "caption"}:
        return guess_split(table, roles)
    free = [name for name in table.column_names if name != PROBLEM and name not in roles.values()]
    free = [name for name in free if not pa.types.is_nested(table[name].type)]
    usual = [name for name in free if _is_class_name(plain_name(name))]
    free = [name for name in free if name in usual or not _is_no_class(plain_name(name))]
    spread = table[:: len(table) // _MOST_ROWS + 1]
    found = {name: role_of(texts(spread[name]).drop_null().to_pylist()) for name in free[:_MOST_COLUMNS]}
    columns = {
        role: [name for name in found if found[name] == role] for role in ("label", "caption", "split")
    }
    if usual or len(free) - len(columns["split"]) > 1:
        columns["label"] = usual
        columns["caption"] = [name for name in columns["caption"] if name not in usual]
    return {role: own[0] for role, own in columns.items() if len(own) == 1 and role not in roles}


def guess_split(table: pa.Table, roles: dict[str, str]) -> dict[str, str]:
    """A column such as `subset`, whose values are the names of two or more splits."""
    for name in () if "split" in roles else table.column_names:
        free = name not in roles.values() and pa.types.is_string(table[name].type)
        if free and all(map(split_of, texts(table[name][:_MANY_ROWS]).drop_null().to_pylist())):
            values = pc.unique(texts(table[name])).drop_null()
            splits = set(map(split_of, values[:_MOST_COLUMNS].to_pylist()))
            if len(splits) > 1 and None not in splits:
                return {"split": name}
    return {}


def flagged_splits(table: pa.Table) -> pa.Array | None:
    """Each row's split, if a column such as `is_train` holds 0 and 1."""
    for name in filter(lambda name: _is_split_flag(plain_name(name)), table.column_names):
        flags = pc.index_in(pc.utf8_lower(cells := texts(table[name])), pa.array(["0", "1", "false", "true"]))
        if flags.null_count == cells.null_count:
            sides = ["test", TRAIN] if TRAIN in name.lower() else [TRAIN, "test"]
            return pa.array(sides * 2).take(flags)
    return None


def guess_header(rows: list[list[str]]) -> list[str] | None:
    """Names for the columns of a table that has no header, or None if two could have one role."""
    columns = [list(column) for column in zip(*rows, strict=True)]
    roles = list(map(role_of, columns))
    numeric = "".join("n" if all(_is_number(cell.strip() or "0") for cell in one) else "-" for one in columns)
    names = [role or f"column_{number}" for number, role in enumerate(roles, 1)]
    if runs := list(re.finditer("n{4,}", numeric)):
        start, end = runs[0].span()
        only_marks = all(cell.strip() in "01" for column in columns[start:end] for cell in column)
        # Five numbers are a box and its class, in an order that nothing tells.
        if len(runs) > 1 or end - start > 4 or only_marks:
            return None
        names[start:end] = UNNAMED_BOX
    if len(names) == 2 and "path" in names and names[1] == "column_2" and all(map(_is_whole, columns[1])):
        names[1] = "label"  # a short list of many classes
    return names if "path" in names and max(Counter(names).values()) == 1 else None
