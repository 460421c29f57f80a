"""Which of a table's columns is the path, the label and so on. The others travel as the user's."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.sources import TableColumns
from shardmill.samples.codes import some
from shardmill.samples.schema import USER_PREFIX
from shardmill.sources.files.entries import each
from shardmill.sources.tables.values import as_text

# The column in which a reader says what is wrong with a row. No table's own name holds this character.
PROBLEM = "\0problem"

TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_NAMES = {
    "path": ("path", "imagepath", "imgpath", "filepath", "s3key"),
    "url": ("url", "imageurl", "imgurl"),
    "label": ("label", "labels", "class", "classname"),
    "caption": ("caption", "captions", "text"),
    "split": ("split",),
    "group": ("group",),
}
# These stand for the image only where nothing better does.
_LAST_RESORTS = (
    *("filename", "file", "image", "img", "uri", "link", "key"),
    *("imagename", "imgname", "imagefile", "imagefilename"),
)


def plain_name(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff#]", "", name.casefold())


def _chosen(wanted: TableColumns) -> dict[str, str]:
    return wanted.model_dump(exclude_none=True, include=set(_NAMES))


def find_roles(names: list[str], wanted: TableColumns) -> dict[str, str]:
    """The column of each role that the table has."""
    by_plain = {plain_name(name): name for name in reversed(names)}
    chosen = _chosen(wanted)
    roles = {role: name if name in names else by_plain.get(plain_name(name)) for role, name in chosen.items()}
    for role, known in _NAMES.items():
        if role not in chosen and not (role in ("path", "url") and (wanted.path or wanted.url)):
            free = (
                by_plain[name] for name in known if name in by_plain and by_plain[name] not in roles.values()
            )
            roles[role] = next(free, None)
    if not (wanted.path or wanted.url or roles["path"] or roles["url"]):
        roles["path"] = next((by_plain[name] for name in _LAST_RESORTS if name in by_plain), None)
    return {role: name for role, name in roles.items() if name is not None}


def checked_roles(table: pa.Table, name: str, wanted: TableColumns) -> dict[str, str]:
    names = [column for column in table.column_names if column != PROBLEM]
    roles = find_roles(names, wanted)
    for role, column in _chosen(wanted).items():
        if role not in roles:
            raise InputError(
                f"{name} has no column {column!r} (it has {some(names, 12)}); correct columns.{role}."
            )
    return roles


def no_location_column(name: str, names: list[str], wanted: TableColumns) -> InputError:
    sought = repr(wanted.path or wanted.url) if wanted.path or wanted.url else "named path or url"
    return InputError(
        f"{name} has no column {sought} (it starts with {some([n.strip() for n in names], 12)}); "
        "name the column, as in columns: {path: NAME}, or if there is no header row, all of them, as in "
        "header: [path, label]."
    )


def texts(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Any column as trimmed text, with blanks as null."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    try:
        column = column.cast(pa.string())
    except pa.ArrowException:
        column = pa.array(map(as_text, each(column)), pa.string())
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.equal(column, ""), None, column)


def as_floats(column: pa.Array) -> np.ndarray:
    """Texts as numbers, also with a decimal comma. Anything else is NaN, as is a lone 1,300."""
    if pc.any(pc.match_substring(column, ",")).as_py():
        column = pc.replace_substring_regex(column, r",(\d{3}\.)|\.(\d{3},)", r"\1\2")
        unclear = pc.match_substring_regex(column, r"^-?[1-9]\d{0,2},\d{3}$")
        if not pc.any(pc.and_not(pc.match_substring(column, ","), unclear)).as_py():
            column = pc.if_else(unclear, None, column)
        column = pc.replace_substring(column, ",", ".")
    is_number = pc.match_substring_regex(column, r"^-?(\d{1,15}\.?\d*|\.\d+)([eE][-+]?\d{1,2})?$")
    return np.array(pc.if_else(is_number, column, None).cast(pa.float64()).fill_null(np.nan))


def is_list(column: pa.Array | pa.ChunkedArray) -> bool:
    kind = column.type
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def lists_of(values: pa.Array, owners: np.ndarray, count: int) -> pa.ListArray:
    """For each of `count` rows, its values that aren't null, or null when it has none. `owners` ascends."""
    lengths = np.bincount(owners[np.asarray(values.is_valid())], minlength=count)
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, values.drop_null(), mask=pa.array(lengths == 0))


def text_lists(column: pa.Array | pa.ChunkedArray) -> pa.ListArray:
    """One text or several a row, as lists."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if not is_list(column):
        return lists_of(texts(column), np.arange(len(column)), len(column))
    owners = np.repeat(np.arange(len(column)), np.asarray(pc.list_value_length(column).fill_null(0)))
    return lists_of(texts(column.flatten()), owners, len(column))


def label_columns(column: pa.Array | pa.ChunkedArray) -> dict[str, pa.Array]:
    if not is_list(column):
        return {"label": texts(column)}
    labels = text_lists(column)
    alone = pc.if_else(pc.equal(pc.list_value_length(labels), 1), labels.offsets[:-1], None)
    return {"label": labels.values.take(alone), "labels": labels}


def described(
    table: pa.Table, roles: dict[str, str], label_separator: str | None = None
) -> dict[str, pa.Array]:
    """The listing's columns for all that a table says about its images, apart from where they are."""
    columns: dict[str, pa.Array] = {
        role: texts(table[roles[role]]) for role in ("split", "group") if role in roles
    }
    if "label" in roles:
        labels = table[roles["label"]]
        if label_separator and not is_list(labels):
            labels = pc.split_pattern(texts(labels), label_separator)
        columns |= label_columns(labels)
    if "caption" in roles:
        columns["captions"] = text_lists(table[roles["caption"]])
    for name in table.column_names:
        if name != PROBLEM and name not in roles.values():
            columns[USER_PREFIX + name] = _travelling(table[name])
    return columns


def _travelling(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    return column.cast(pa.string()) if column.type in TEXT_TYPES else column
