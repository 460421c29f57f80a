"""pandas and Arrow tables as sources. A recipe travels as JSON, so each becomes a temporary Parquet file."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.errors import InputError
from shardmill.sources.tables.values import column_of, records_table

_PREFIX = "shardmill-table-"
_STAGED = re.compile(rf"(?s)/.*/{_PREFIX}\w+/((?:sources|audit\.avoid)\.\d+)\.parquet")
_FOLDER = b"shardmill.folder"


def is_table(given: object) -> bool:
    return hasattr(given, "__arrow_c_stream__") or _is_pandas(given)


def _is_pandas(given: object) -> bool:
    return "pandas" in sys.modules and isinstance(given, sys.modules["pandas"].DataFrame)


@contextmanager
def tables_as_files(recipe: Any) -> Iterator[Any]:
    """The recipe, with a table source in place of each table in memory. The files last as long as the block.

    A table alone stands for a recipe named `table`. Anything that holds no table comes back as it is.
    """
    if is_table(recipe):
        recipe = {"name": "table", "sources": [recipe]}
    with ExitStack() as stack:

        def staged(source: Any, field: str) -> Any:
            source = {"uri": source} if is_table(source) else source
            if not (isinstance(source, Mapping) and is_table(source.get("uri"))):
                return source
            if source.get("kind", "table") != "table":
                raise InputError(f"{field} is a table in memory, so its kind must be table.")
            # Not in the store, since the table may hold signed URLs.
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX))
            _write(to_arrow(source["uri"], field), path := os.path.join(folder, f"{field}.parquet"), field)
            return {**source, "kind": "table", "uri": path}

        def with_staged(options: Any, key: str, field: str) -> Any:
            if not (isinstance(options, Mapping) and isinstance(options.get(key), list | tuple)):
                return options
            return {**options, key: [staged(each, f"{field}.{at}") for at, each in enumerate(options[key])]}

        recipe = with_staged(recipe, "sources", "sources")
        if isinstance(recipe, Mapping) and "audit" in recipe:
            recipe = {**recipe, "audit": with_staged(recipe["audit"], "avoid", "audit.avoid")}
        yield recipe


def shown(uri: str) -> str:
    """What to call a source. For a table in memory it is the same in every run, as its file's path is not."""
    return f"the table in {match[1]}" if (match := _STAGED.fullmatch(uri)) else uri


def working_folder(uri: str) -> str | None:
    """For the file of a table in memory, the current folder of the program that had the table."""
    if not _STAGED.fullmatch(uri):
        return None
    return os.fsdecode(pq.read_schema(uri).metadata[_FOLDER])


def to_arrow(given: Any, name: str) -> pa.Table:
    """A pandas or Arrow table, or dicts."""
    if _is_pandas(given):
        named = [level for level in given.index.names if level is not None and level not in given.columns]
        columns = [*given.items(), *((level, given.index.get_level_values(level)) for level in named)]
        return pa.table([_column(values) for _, values in columns], names=[str(key) for key, _ in columns])
    if is_table(given):
        return pa.table(given)
    return records_table(({key: _plain(value) for key, value in row.items()} for row in given), name)


def _column(series: Any) -> pa.Array:
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # paths, or values of several types
        values = zip(series.tolist(), series.isna(), strict=True)
        return column_of([None if blank else _plain(value) for value, blank in values])


def _plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _write(table: pa.Table, path: str, field: str) -> None:
    try:
        pq.write_table(table.replace_schema_metadata({_FOLDER: os.fsencode(os.getcwd())}), path)
    except pa.ArrowException as error:
        raise InputError(f"{field} has a column that Parquet can't hold ({error}); remove it.") from error
