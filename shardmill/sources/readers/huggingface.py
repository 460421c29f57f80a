"""A Hugging Face dataset: its Parquet files, images or tars, on a disk, on S3 or on the hub."""

import os
import re
from collections import Counter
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
from shardmill.sources.files.entries import Entry, from_table, stamp_of, to_table
from shardmill.sources.files.opener import Opener
from shardmill.sources.files.trees import ArchiveTree
from shardmill.sources.files.unpack_cache import Packer
from shardmill.sources.limits import Allowance
from shardmill.sources.masks import with_masks
from shardmill.sources.readers.hub_files import CONVERTED, Fetchers, Repository, hub_repository, read_card
from shardmill.sources.readers.hub_folders import list_own_files
from shardmill.sources.readers.hub_layout import PARTIAL, Selection, select_files
from shardmill.sources.readers.republished import restored, version_in
from shardmill.sources.result import Found
from shardmill.sources.splits import is_wanted, name_splits, split_name, split_of
from shardmill.sources.tables.columns import checked_roles, described, is_list, lists_of
from shardmill.sources.tables.parquet import holds_bytes, parquet_errors, read_columns
from shardmill.sources.tables.values import parse_json, stack
from shardmill.store import files
from shardmill.store.versions import Version

_IMAGES_AT_ONCE = 32
_ROW_BYTES = 1024
_MASK = "mask"
# Marks the samples of a file that has masks, which are unpacked apart.
_HAS_MASK = "has_mask"
_is_hub_name = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.parquet)(?<!\.zip)").fullmatch


def list_huggingface(source: HuggingFaceSource, opener: Opener) -> Found:
    version = None
    if source.uri.startswith(HUB_PREFIX) or (_is_hub_name(source.uri) and not os.path.exists(source.uri)):
        repository, selection = _on_the_hub(source, opener)
    else:
        repository, version = _copy(source, opener)
        selection = select_files(repository, source.config)
    if selection.kind is None:
        raise InputError(
            f"{repository.name} holds no Parquet files, images or tars; write the dataset with to_parquet."
        )
    paths = _wanted(selection, source)
    if not paths:
        present = some(sorted(set(filter(None, selection.splits.values()))))
        raise InputError(
            f"{repository.name} has no split {some(source.only or [])}, only {present}; correct only."
        )
    if cut := _cut_off(selection, source):
        names = some([name.removeprefix(PARTIAL) for name in cut])
        raise InputError(
            f"{repository.name} has only the first 5 GB of {names} as Parquet, where the hub's conversion "
            "stops; download the whole dataset and name its folder or, to take only that part, give the "
            f"source only: [{', '.join(cut)}]."
        )
    if source.split and len(set(selection.splits.values())) == 1:
        selection.splits = dict.fromkeys(selection.splits)
    if selection.kind != "parquet":
        return list_own_files(repository, selection, paths, source, opener)
    found = _list_parquet(repository, selection.splits, paths, source, opener)
    return restored(found, version) if version else found


def _wanted(selection: Selection, source: HuggingFaceSource) -> list[str]:
    """The files of the splits in `only`, and those whose split is not known yet."""
    if source.only is None or (source.split and len(set(selection.splits.values())) == 1):
        return list(selection.splits)
    folders = {path: next(filter(split_of, path.split("/")[:-1]), None) for path in selection.splits}
    names = name_splits(set(filter(None, folders.values())))
    splits = {path: split or names.get(folders[path] or "") for path, split in selection.splits.items()}
    return [
        path
        for path, split in splits.items()
        if split is None
        or is_wanted(split, source.only)
        or is_wanted(split.removeprefix(PARTIAL), source.only)
    ]


def _cut_off(selection: Selection, source: HuggingFaceSource) -> list[str]:
    """The splits that the hub converted only in part, unless the recipe asks for just that."""
    splits = {selection.splits[path] or "" for path in _wanted(selection, source)}
    return sorted(split for split in splits if split.startswith(PARTIAL) and split not in (source.only or []))


def _on_the_hub(source: HuggingFaceSource, opener: Opener) -> tuple[Repository, Selection]:
    """The repository's own files or, if they can't be read as they are, the hub's conversion."""
    name = source.uri.removeprefix(HUB_PREFIX)
    if (own := hub_repository(name, source.revision or "main", opener)) is None:
        raise InputError(f"The hub's dataset {name} has no revision {source.revision or 'main'}; correct it.")
    scripted = f"{name.rpartition('/')[2]}.py" in own.files
    parquet = any(path.endswith(".parquet") for path in own.files)
    selection = Selection(None, {}, [])
    try:
        selection = selection if scripted and not parquet else select_files(own, source.config)
    except InputError:
        if parquet or own.card.get("configs"):
            raise
    if source.revision or selection.kind not in (None, "archives"):
        return own, selection
    if converted := hub_repository(name, CONVERTED, opener):
        other = select_files(converted, source.config)
        if selection.kind is None or (other.kind and not _cut_off(other, source)):
            return converted, other
    return own, selection


def _copy(source: HuggingFaceSource, opener: Opener) -> tuple[Repository, Version | None]:
    """Files outside the hub, and their version if they are a shardmill dataset's."""
    opened, version = opener.open(source.uri, source.sha256), None
    name = files.redact(source.uri)
    if isinstance(opened, Entry):
        return Repository(
            name, {f"{opened.key.removesuffix('.parquet').lstrip('._')}.parquet": opened._replace}, {}
        ), None
    if isinstance(opened, ArchiveTree):
        opened = opened.unwrapped()
    elif version := version_in(opened, source.uri):
        if "huggingface" not in version.outputs:
            raise InputError(
                f"{opened.source} has no huggingface output; add one to its recipe, and run that."
            )
        opened = opener.tree(version.file_uri("huggingface"))
    fetchers: Fetchers = {entry.key: entry._replace for entry in from_table(opened.files)}
    return Repository(name, fetchers, read_card(fetchers)), version


def _list_parquet(
    repository: Repository,
    splits: dict[str, str | None],
    paths: list[str],
    source: HuggingFaceSource,
    opener: Opener,
) -> Found:
    parts, tables = [], []
    rows_before: Counter[str] = Counter()
    assigned = any(splits.values())
    for path in sorted(paths, key=lambda path: (splits[path] != TRAIN, splits[path] or "", len(path), path)):
        entry = repository.files[path]()
        inputs = ["huggingface", 2, entry.stamp, source.columns.model_dump()]
        parts.append(opener.remember(inputs, partial(_unpack, entry, source)))
        if _HAS_MASK in parts[-1].samples.column_names:
            masks = opener.remember([*inputs, _MASK], partial(_unpack_masks, entry)).samples
            parts[-1].samples = with_masks(parts[-1].samples.drop_columns(_HAS_MASK), masks)
        split = splits[path] or source.split or TRAIN
        tables.append(_numbered(parts[-1].samples, entry, split, rows_before[split]))
        if assigned and not splits[path] and "split" not in parts[-1].samples.column_names:
            tables[-1] = with_columns(tables[-1], {"split": pa.nulls(len(tables[-1]), pa.string())})
        rows_before[split] += len(tables[-1])
    samples = stack(tables)
    classes = list(dict.fromkeys(name for part in parts for name in part.classes))
    if not classes and "label" in samples.column_names:
        classes = as_numbered(pc.unique(samples["label"]).drop_null().to_pylist())
    return Found(samples, classes=classes, notes=parts[0].notes)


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
    if _MASK in others and holds_bytes(schema.field(_MASK).type):
        others.remove(_MASK)
        entries = with_columns(entries, {_HAS_MASK: np.ones(len(entries), bool)})
    notes = [f"Left out the binary columns {some(others)} of {files.redact(source.uri)}."] if others else []
    return Found(with_columns(entries, described(table, roles)), classes=classes, notes=notes)


def _unpack_masks(entry: Entry, packer: Packer) -> Found:
    with entry.open() as file, parquet_errors(entry.source):
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        return Found(to_table(mask._replace(reason=None) for mask in _images(parquet, _MASK, entry, packer)))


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
