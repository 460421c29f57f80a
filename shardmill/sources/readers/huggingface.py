"""A Hugging Face dataset: Parquet files that hold the images, on a disk, on S3 or on the hub."""

import os
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardmill.errors import InputError
from shardmill.recipe.sources import HUB_PREFIX, HuggingFaceSource, TableColumns
from shardmill.samples.codes import some
from shardmill.samples.schema import TRAIN, USER_PREFIX, with_columns
from shardmill.sources.classes import as_numbered
from shardmill.sources.files.entries import Entry, stamp_of, to_table
from shardmill.sources.files.opener import Opener
from shardmill.sources.files.trees import ArchiveTree
from shardmill.sources.files.unpack_cache import Packer
from shardmill.sources.limits import Allowance
from shardmill.sources.readers.hub_files import hub_files
from shardmill.sources.readers.republished import restored, version_in
from shardmill.sources.result import Found
from shardmill.sources.splits import is_wanted, split_in_path, split_name
from shardmill.sources.tables.columns import checked_roles, described, is_list, lists_of
from shardmill.sources.tables.parquet import holds_bytes, parquet_errors, read_columns
from shardmill.sources.tables.values import parse_json, stack
from shardmill.store import files
from shardmill.store.versions import Version

_IMAGES_AT_ONCE = 32
_ROW_BYTES = 1024
_is_hub_name = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.parquet)(?<!\.zip)").fullmatch
_numbered_part = re.compile(r"(?:^|/)([\w.]+)-\d{5}-of-\d{5}[^/]*$").search


def list_huggingface(source: HuggingFaceSource, opener: Opener) -> Found:
    fetchers, version = _parquet_files(source, opener)
    splits = {path: _split_of(path) for path in _of_config(list(fetchers), source)}
    if source.split and len(set(splits.values())) == 1:
        splits = dict.fromkeys(splits)
    paths = [path for path, split in splits.items() if split is None or is_wanted(split, source.only)]
    if not paths:
        raise InputError(f"{files.redact(source.uri)} has no split {some(source.only or [])}; correct only.")
    parts, tables = [], []
    rows_before: Counter[str] = Counter()
    for path in sorted(paths, key=lambda path: (splits[path] != TRAIN, splits[path] or "", len(path), path)):
        entry = fetchers[path]()
        inputs = ["huggingface", entry.stamp, source.columns.model_dump()]
        parts.append(opener.remember(inputs, partial(_unpack, entry, source)))
        split = splits[path] or source.split or TRAIN
        tables.append(_numbered(parts[-1].samples, entry, split, rows_before[split]))
        rows_before[split] += len(tables[-1])
    samples = stack(tables)
    classes = list(dict.fromkeys(name for part in parts for name in part.classes))
    if not classes and "label" in samples.column_names:
        classes = as_numbered(pc.unique(samples["label"]).drop_null().to_pylist())
    found = Found(samples, classes=classes, notes=parts[0].notes)
    return restored(found, version) if version else found


def _parquet_files(
    source: HuggingFaceSource, opener: Opener
) -> tuple[dict[str, Callable[[], Entry]], Version | None]:
    """A way to get each file, and their version if they are a shardmill dataset's."""
    if source.uri.startswith(HUB_PREFIX) or (_is_hub_name(source.uri) and not os.path.exists(source.uri)):
        return hub_files(source.uri.removeprefix(HUB_PREFIX), source.revision, opener), None
    opened, version = opener.open(source.uri, source.sha256), None
    if isinstance(opened, Entry):
        entries = [opened]
    else:
        if isinstance(opened, ArchiveTree):
            opened = opened.unwrapped()
        elif version := version_in(opened, source.uri):
            if "huggingface" not in version.outputs:
                raise InputError(
                    f"{opened.source} has no huggingface output; add one to its recipe, and run that."
                )
            opened = opener.tree(version.file_uri("huggingface"))
        if not (entries := opened.matching(r"(^|/)[^_/][^/]*\.parquet$")):
            raise InputError(f"{opened.source} holds no Parquet files; write the dataset with to_parquet.")
    return {entry.key: entry._replace for entry in entries}, version


def _split_of(path: str) -> str | None:
    return split_name(match[1]) if (match := _numbered_part(path)) else split_in_path(path)


def _of_config(paths: list[str], source: HuggingFaceSource) -> list[str]:
    """A dataset's configurations are its top folders, unless those are its splits."""
    tops = {path: path.partition("/")[0] if "/" in path else "" for path in paths}
    configs = {
        path: "default" if top in ("", "data") or split_in_path(top) else top for path, top in tops.items()
    }
    names = sorted(set(configs.values()))
    wanted = source.config or (names[0] if len(names) == 1 else "default")
    if wanted not in names:
        raise InputError(
            f"{files.redact(source.uri)} has the configurations {some(names, 12)}; name one as config."
        )
    return [path for path in paths if configs[path] == wanted]


def _numbered(samples: pa.Table, entry: Entry, split: str, first: int) -> pa.Table:
    """Each sample with its row number in its split, which is its index in `datasets`."""
    own = np.arange(len(samples))
    rows = pa.array(own + first)
    name = f"{USER_PREFIX}row"
    columns = {
        "key": pc.binary_join_element_wise(split_name(split), rows.cast(pa.string()), "/"),
        "source": pc.binary_join_element_wise(entry.source, pc.cast(own, pa.string()), "/"),
        "position": rows,
        "split": samples["split"].fill_null(split)
        if "split" in samples.column_names
        else pa.repeat(split, len(own)),
        f"{name}_number" if name in samples.column_names else name: rows,
    }
    return with_columns(samples, columns)


def _unpack(entry: Entry, source: HuggingFaceSource, packer: Packer) -> Found:
    with entry.open() as file, parquet_errors(entry.source):
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        schema = parquet.schema_arrow
        binary = [field.name for field in schema if "binary" in str(field.type)]
        image = _image_column(schema, source.columns.image, entry.source)
        plain = [name for name in schema.names if name not in binary]
        table = read_columns(parquet, plain, entry.source, entry.length or 0)
        entries = to_table(_images(parquet, image, entry, packer))
    if plain and len(table) != len(entries):
        raise InputError(
            f"{entry.source} is not a valid Parquet file (its columns differ in length); fetch it again."
        )
    names = _class_names(schema)
    label = source.columns.label or next(
        (name for name in ("label", *names) if name in table.column_names), None
    )
    wanted = TableColumns(**source.columns.model_dump(exclude={"image"}) | {"label": label})
    roles = checked_roles(table, entry.source, wanted)
    roles = {role: name for role, name in roles.items() if role not in ("path", "url")}
    if classes := names.get(roles.get("label", ""), []):
        with suppress(pa.ArrowException):  # a tool may put names in the column, and keep its ClassLabel
            labels, unknown = _named(table[roles["label"]].combine_chunks(), classes)
            table = with_columns(table, {roles["label"]: labels})
            wrong = pc.if_else(unknown, f"its label is not one of the {len(classes)} classes", None)
            entries = with_columns(entries, {"reason": pc.coalesce(entries["reason"], wrong)})
    others = [name for name in binary if name != image]
    notes = [f"Left out the binary columns {some(others)} of {files.redact(source.uri)}."] if others else []
    return Found(with_columns(entries, described(table, roles)), classes=classes, notes=notes)


def _image_column(schema: pa.Schema, wanted: str | None, name: str) -> str:
    columns = [field.name for field in schema if holds_bytes(field.type)]
    if not columns:
        raise InputError(f"{name} has no column of image bytes; for paths or URLs, use kind: table.")
    if wanted and wanted not in columns:
        raise InputError(
            f"{name} has no images in {wanted!r}, only in {some(columns)}; correct columns.image."
        )
    return wanted or next((column for column in ("image", "img") if column in columns), columns[0])


def _images(parquet: pq.ParquetFile, column: str, entry: Entry, packer: Packer) -> list[Entry]:
    allowance = Allowance.of(entry.source, entry.length or 0)
    entries: list[Entry] = []
    for batch in parquet.iter_batches(_IMAGES_AT_ONCE, columns=[column], use_threads=False):
        values = batch[column]
        for data in (
            pc.struct_field(values, "bytes") if pa.types.is_struct(values.type) else values
        ).to_pylist():
            allowance.spend(len(data or b"") + _ROW_BYTES)
            stamp = stamp_of(f"{entry.stamp}\0{column}\0{len(entries)}")
            missing = Entry("", "", reason="the row holds no image bytes")
            entries.append(Entry("", "", *packer.add(data), stamp) if data else missing)
    return entries


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The names of each ClassLabel column, or of each list of them."""
    try:
        features: dict[str, Any] = parse_json(schema.metadata[b"huggingface"], "")["info"]["features"]
        inner = {
            name: kind[0] if isinstance(kind, list) else kind.get("feature", kind)
            for name, kind in features.items()
        }
        return {
            name: list(map(str, kind["names"]))
            for name, kind in inner.items()
            if kind.get("_type") == "ClassLabel"
        }
    except (TypeError, LookupError, ValueError, AttributeError, RecursionError):
        return {}


def _named(column: pa.Array, names: list[str]) -> tuple[pa.Array, np.ndarray]:
    """The labels' names, and which rows have a number without one. −1 is unlabelled."""
    several = is_list(column)
    lengths = np.asarray(pc.list_value_length(column).fill_null(0)) if several else 1
    owners = np.repeat(np.arange(len(column)), lengths)
    numbers = np.asarray((column.flatten() if several else column).cast(pa.int64()).fill_null(-1))
    known = (numbers >= 0) & (numbers < len(names))
    labels = pa.array(names, pa.string()).take(pa.array(numbers, mask=~known))
    unknown = np.bincount(owners[~known & (numbers != -1)], minlength=len(column)) > 0
    return lists_of(labels, owners, len(column)) if several else labels, unknown
