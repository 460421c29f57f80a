"""The list stage: every source of a recipe as one table of samples, with ids, splits and classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.model import Recipe
from shardmill.recipe.sources import Source
from shardmill.samples import schema
from shardmill.samples.schema import AVOID, LISTED, OBJECTS, TRAIN, conform, with_columns
from shardmill.sources.classes import classes_by_split, missing_class_notes, order_classes
from shardmill.sources.entries import ENTRIES, each
from shardmill.sources.found import Found, counted
from shardmill.sources.opener import Opener
from shardmill.sources.registry import read_source
from shardmill.sources.splits import carve, split_name
from shardmill.sources.values import stack
from shardmill.store import files
from shardmill.store.objects import Store

_is_split_name = re.compile(r"\w[\w.+-]{0,63}").fullmatch


@dataclass(frozen=True)
class Listing:
    samples: pa.Table  # schema.LISTED, and the user's columns
    objects: pa.Table  # schema.OBJECTS, in the frame that they were drawn in
    classes: list[str]
    categories: list[dict[str, Any]]  # COCO's own records
    counts: dict[str, int]  # samples by source
    notes: list[str]  # sentences for the summary
    uses: list[str]  # the store's folders that the locators lean on


def list_recipe(recipe: Recipe, store: Store, *, previous_classes: list[str]) -> Listing:
    """List a recipe's sources, then those that its audit avoids. No image is read, except to unpack it."""
    opener = Opener(store, recipe.download)
    found = [read_source(source.kind, source, opener) for source in recipe.sources]
    tables = [
        _samples(source, part, _id_space(source)) for source, part in zip(recipe.sources, found, strict=True)
    ]
    samples = stack(tables)
    _check_ids(samples, recipe.sources, tables)
    if recipe.splits:
        for name in recipe.splits:
            _checked_split(name, "splits")
        samples = with_columns(samples, {"split": carve(samples, recipe.splits, recipe.split_seed)})

    by_split = classes_by_split(samples)
    classes, class_notes = order_classes(
        set().union(*by_split.values()),
        listed=recipe.classes and list(map(_class_name, recipe.classes)),
        numbered=[_class_name(name) for part in found for name in part.classes],
        previous=previous_classes,
    )
    notes = (
        [note for part in found for note in part.notes] + class_notes + missing_class_notes(by_split, classes)
    )
    if "val" not in pc.unique(samples["split"]).to_pylist() and "val" not in map(split_name, recipe.splits):
        notes.append("There is no val split; to carve one from train, add --set splits.val=0.1.")

    avoided = [_avoided(source, place, opener) for place, source in enumerate(recipe.audit.avoid)]
    return Listing(
        samples=stack([samples, *avoided]),
        objects=pa.concat_tables(map(_objects, found, tables)),
        classes=classes,
        categories=_categories(found),
        counts=_counts(recipe.sources, tables),
        notes=list(dict.fromkeys(notes)),
        uses=sorted(opener.uses),
    )


def _id_space(source: Source) -> str:
    """The name that ids hash. Without one, kind and split tell the usual sources apart."""
    return source.name or (f"{source.kind}/{split_name(source.split)}" if source.split else source.kind)


def _class_name(label: str) -> str:
    # macOS spells an accented folder name with other code points than a table does.
    return unicodedata.normalize("NFC", label)


def _rename(column: pa.ChunkedArray, rule: Callable[[str], str | None]) -> pa.ChunkedArray:
    """Apply a rule to each distinct value."""
    values = pc.unique(column).drop_null()
    return pa.array(map(rule, values.to_pylist()), pa.string()).take(pc.index_in(column, values))


def _checked_split(word: str, where: str) -> str | None:
    name = split_name(word)
    if name and (name == AVOID or not _is_split_name(name)):
        raise InputError(
            f"{where} names the split {word[:80]!r}; use a word of letters, digits, dots and dashes, "
            f"other than {AVOID!r}, such as train, val or test."
        )
    return name or None


def _samples(source: Source, found: Found, id_space: str) -> pa.Table:
    where = files.redact(source.uri)
    table = conform(found.samples, LISTED)
    if not len(table):
        raise InputError(f"{where} lists no images; check the path and the source's kind ({source.kind}).")
    own_split = _rename(table["split"], lambda word: word.strip() or None).fill_null(source.split or TRAIN)
    if source.split:
        found.notes += _overruled_split(own_split, source.split, where)
    several = table["labels"].combine_chunks()
    if len(several.values):
        names = _rename(several.values, _class_name)
        several = pa.ListArray.from_arrays(several.offsets, names, mask=several.is_null())
    columns = {
        "id": schema.sample_ids(id_space, each(_distinct_keys(table["key"]))),
        "source_name": pa.repeat(id_space, len(table)),
        "position": pc.coalesce(table["position"], np.arange(len(table))),
        "split": _rename(own_split, lambda word: _checked_split(word, where)).fill_null(TRAIN),
        "source_split": pc.if_else(table["split"].is_valid(), own_split, None),
        "label": _rename(table["label"], lambda label: _class_name(label) or None),
        "labels": several,
        "status": pc.if_else(table["reason"].is_valid(), "failed", "kept"),
    }
    return with_columns(table, columns)


def _overruled_split(splits: pa.ChunkedArray, wanted: str, where: str) -> list[str]:
    if split_name(wanted) in map(split_name, pc.unique(splits).to_pylist()):
        return []
    return [f"Every sample of {where} names its own split, so the source's split: {wanted} changes nothing."]


def _distinct_keys(keys: pa.ChunkedArray) -> pa.Array:
    """A key that a source repeats gets the number of its repeat, so that each row has an id."""
    keys = keys.combine_chunks()
    encoded = keys.dictionary_encode()
    if len(encoded.dictionary) == len(keys):
        return keys
    codes = np.asarray(encoded.indices)
    order = np.argsort(codes, kind="stable")
    repeat = np.empty(len(keys), np.int64)
    repeat[order] = np.arange(len(keys)) - np.searchsorted(codes[order], codes[order])
    return pc.if_else(repeat > 0, pc.binary_join_element_wise(keys, pc.cast(repeat, pa.string()), "\0"), keys)


def _check_ids(samples: pa.Table, sources: list[Source], tables: list[pa.Table]) -> None:
    if len(set(map(_id_space, sources))) == len(sources):
        return
    ids = samples["id"].combine_chunks()
    first = np.asarray(pc.index_in(ids, ids))
    if len(clashes := np.flatnonzero(first != np.arange(len(ids)))):
        rows = first[clashes[0]], clashes[0]
        places = np.searchsorted(np.cumsum(list(map(len, tables))), rows, side="right")
        one, other = (
            f"{samples['source'][row]} (sources.{place})" for row, place in zip(rows, places, strict=True)
        )
        raise InputError(
            f"{one} and {other} would have the same id, as their sources share a name and a relative path "
            f"({counted(len(clashes), 'such pair')}); give one of the sources a `name` of its own."
        )


def _avoided(source: Source, place: int, opener: Opener) -> pa.Table:
    found = read_source(source.kind, source, opener)
    bare = Found(found.samples.select(ENTRIES.names))
    table = _samples(source, bare, f"{AVOID}\0{place}")
    constants = {"split": AVOID, "source_name": source.name or f"{AVOID}/{source.kind}"}
    return with_columns(table, {name: pa.repeat(value, len(table)) for name, value in constants.items()})


def _objects(found: Found, samples: pa.Table) -> pa.Table:
    if found.objects is None:
        return OBJECTS.empty_table()
    columns = {
        "id": samples["id"].take(found.objects["row"]),
        "label": _rename(found.objects["label"], _class_name),
    }
    return conform(with_columns(found.objects, columns), OBJECTS).select(OBJECTS.names)


def _categories(found: list[Found]) -> list[dict[str, Any]]:
    """One record a name. Where two sources give one id to different names, the later gets a free id."""
    records: dict[str, dict[str, Any]] = {}
    taken: set[int] = set()
    for record in (record for part in found for record in part.categories):
        name = _class_name(record["name"])
        if name not in records:
            records[name] = record | {
                "name": name,
                "id": max(taken) + 1 if record["id"] in taken else record["id"],
            }
            taken.add(records[name]["id"])
        records[name] |= {field: value for field, value in record.items() if field not in records[name]}
    return list(records.values())


def _counts(sources: list[Source], tables: list[pa.Table]) -> dict[str, int]:
    shared = Counter(map(_id_space, sources))
    counts: Counter[str] = Counter()
    for source, table in zip(sources, tables, strict=True):
        label = _id_space(source)
        if shared[label] > 1:
            label += f" ({source.uri.split('?')[0].rsplit('/', 1)[-1]})"
        counts[files.redact(label)] += len(table)
    return dict(counts)
