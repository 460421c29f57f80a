"""The list stage: every source of a recipe as one table of samples, with ids, splits and classes."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.model import Recipe
from shardmill.recipe.sources import Source
from shardmill.samples import schema
from shardmill.samples.codes import some, whole
from shardmill.samples.masks import MASK_FILE
from shardmill.samples.objects import objects_of
from shardmill.samples.schema import AVOID, LISTED, OBJECTS, TRAIN, conform, with_columns
from shardmill.sources.classes import (
    class_name,
    classes_by_split,
    look_alike_notes,
    missing_class_notes,
    name_numbers,
    order_classes,
    relabeled,
)
from shardmill.sources.files.entries import ENTRIES, each, shared_folder
from shardmill.sources.files.opener import Opener
from shardmill.sources.folders import splits_in_paths
from shardmill.sources.leftovers import leftover_notes
from shardmill.sources.limits import MAX_SPLITS
from shardmill.sources.registry import read_source
from shardmill.sources.result import Found, counted
from shardmill.sources.secrets import without_secrets
from shardmill.sources.splits import UNASSIGNED, carve, is_split_name, split_name
from shardmill.sources.tables.in_memory import shown
from shardmill.sources.tables.values import renamed, stack
from shardmill.sources.url_keys import image_keys
from shardmill.store import files
from shardmill.store.objects import Store

# Ingest needs `uri` as it is. The readers redact `source`.
_NOT_REDACTED = {"uri", "source", "stamp", MASK_FILE}
_NO_SPLIT = "Its source assigns it to no split."
_SPLIT_RULE = f"use a word of letters, digits, dots and dashes other than {AVOID}, such as train, val or test"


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
    with closing(Opener(store, recipe.download)) as opener:
        return _list(recipe, opener, previous_classes)


def _list(recipe: Recipe, opener: Opener, previous_classes: list[str]) -> Listing:
    found = [_read(source, _id_space(source), opener) for source in recipe.sources]
    found = [name_numbers(part, recipe.classes or []) for part in found]
    tables = [part.samples for part in found]
    samples = stack(tables)
    _check_ids(samples, recipe.sources, tables)
    if recipe.splits:
        for name in recipe.splits:
            _check_split(name, "splits")
        samples = with_columns(samples, {"split": carve(samples, recipe.splits, recipe.split_seed)})

    by_split = classes_by_split(samples)
    seen = set().union(*by_split.values())
    classes, class_notes = order_classes(
        seen,
        listed=recipe.classes and list(map(class_name, recipe.classes)),
        numbered=[name for part in found for name in part.classes],
        previous=previous_classes,
    )
    notes = (
        [note for part in found for note in part.notes] + class_notes + missing_class_notes(by_split, classes)
    )
    notes += leftover_notes(recipe.sources, samples, opener)
    notes += look_alike_notes([name for name in classes if name in seen])
    if "val" not in pc.unique(samples["split"]).to_pylist() and "val" not in map(split_name, recipe.splits):
        notes.append("There is no val split; to carve one from train, add --set splits.val=0.1.")

    avoided = [_avoided(source, place, opener) for place, source in enumerate(recipe.audit.avoid)]
    return Listing(
        samples=stack([samples, *avoided]),
        objects=pa.concat_tables(part.objects for part in found),
        classes=classes,
        categories=_categories(found),
        counts=_counts(recipe.sources, tables),
        notes=list(dict.fromkeys(_at_most(opener.notes) + notes)),
        uses=sorted(opener.uses),
    )


def _at_most(notes: list[str], most: int = 5) -> list[str]:
    """A thousand tars may each have the same fault."""
    return notes[:most] + [f"There are {len(notes) - most:,} more such notes on archives."] * (
        len(notes) > most
    )


def _id_space(source: Source) -> str:
    """The name that ids hash. Without one, kind and split tell the usual sources apart."""
    return source.name or (f"{source.kind}/{split_name(source.split)}" if source.split else source.kind)


def _where(source: Source) -> str:
    return files.redact(shown(source.uri))


def _check_split(word: str, option: str) -> None:
    if not is_split_name(word):
        raise InputError(f"{option} names the split {word[:80]!r}; {_SPLIT_RULE}.")


def _read(source: Source, id_space: str, opener: Opener) -> Found:
    """A source's samples and objects, with their ids and in the listing's schemas."""
    if source.split:
        _check_split(source.split, f"The source {_where(source)}")
    try:
        found = read_source(source.kind, source, opener)
    except RecursionError:  # JSON that was just shallow enough to be parsed
        raise InputError(f"{_where(source)} has values that are nested too deeply; flatten them.") from None
    table = conform(found.samples, LISTED)
    if not len(table):
        raise InputError(f"{_where(source)} lists no images; check the path and its kind ({source.kind}).")
    ids = schema.sample_ids(id_space, each(_distinct_keys(table["key"])))
    table = with_columns(table, {"group": image_keys(table["group"].combine_chunks())})
    table = without_secrets(table, set(table.column_names) - _NOT_REDACTED)
    if pc.count_distinct(table["split"]).as_py() > MAX_SPLITS:
        raise InputError(
            f"{_where(source)} exceeds the limit of {MAX_SPLITS:,} splits; rename its split column."
        )
    own = _own_splits(table, source)
    splits = renamed(own, lambda word: split_name(word) if is_split_name(word) else None)
    unusable = pc.if_else(
        pc.and_(own.is_valid(), splits.is_null()), f"its split has no usable name; {_SPLIT_RULE}", None
    )
    reasons = pc.coalesce(table["reason"], unusable)
    if source.split or splits.null_count == len(splits):
        splits = splits.fill_null(split_name(source.split or TRAIN))
    else:
        splits = pc.coalesce(splits, pc.if_else(reasons.is_valid(), TRAIN, UNASSIGNED))
    columns = {
        "id": ids,
        "source_name": pa.repeat(id_space, len(table)),
        "position": pc.coalesce(table["position"], np.arange(len(table))),
        "split": splits,
        "source_split": own,
        "status": pc.if_else(reasons.is_valid(), "failed", "kept"),
        "reason": reasons,
    }
    for name, level in zip(("black_level", "white_level"), source.levels or (), strict=False):
        columns[name] = pa.repeat(level, len(table))
    objects = OBJECTS.empty_table()
    if found.objects is not None:
        objects = conform(with_columns(found.objects, {"id": ids.take(found.objects["row"])}), OBJECTS)
    found = replace(found, samples=with_columns(table, columns), objects=objects.select(OBJECTS.names))
    return _of_wanted_splits(_without_unassigned(relabeled(found, class_name), source), source)


def _own_splits(table: pa.Table, source: Source) -> pa.Array | pa.ChunkedArray:
    """The source's word for each sample's split. A list of files that has none may have it in their paths."""
    own = renamed(table["split"], lambda word: word.strip() or None)
    if own.null_count < len(own) or source.split or source.kind not in ("table", "coco"):
        return own
    paths = table["source"].filter(located := table["uri"].is_valid())
    if not len(paths) or files.is_web(paths[0].as_py()):
        return own
    if (found := splits_in_paths(pc.utf8_slice_codeunits(paths, len(shared_folder(paths))))) is None:
        return own
    return pc.replace_with_mask(pa.nulls(len(table), pa.string()), whole(located), found)


def _without_unassigned(found: Found, source: Source) -> Found:
    """Such samples stay as rows with their reason, and add no class and no object."""
    samples = found.samples
    if not pc.any(out := pc.equal(samples["split"], UNASSIGNED)).as_py():
        return found
    columns = {name: pc.if_else(out, None, samples[name]) for name in ("label", "labels")}
    columns |= {"status": pc.if_else(out, "filtered", samples["status"])}
    columns |= {"reason": pc.if_else(out, _NO_SPLIT, samples["reason"])}
    names = samples["source"].filter(out)
    note = (
        f"Left out {counted(len(names), 'image')} that {_where(source)} assigns to no split, such as "
        f"{names[0]}; to keep them, give the source a split, as in split: train."
    )
    objects = objects_of(found.objects, samples.filter(pc.invert(out)))
    return replace(found, samples=with_columns(samples, columns), objects=objects, notes=[*found.notes, note])


def _of_wanted_splits(found: Found, source: Source) -> Found:
    where, present = _where(source), pc.unique(found.samples["split"]).to_pylist()
    if source.split and split_name(source.split) not in present:
        found.notes.append(
            f"Every sample of {where} names its own split, so its split: {source.split} changes nothing."
        )
    if source.only is None:
        return found
    if missing := [split for split in source.only if split_name(split) not in present]:
        raise InputError(f"{where} has no split {some(missing)}, only {some(present)}; correct only.")
    samples = found.samples.filter(pc.is_in(found.samples["split"], pa.array(map(split_name, source.only))))
    return replace(found, samples=samples, objects=objects_of(found.objects, samples))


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
    table = _read(source, f"{AVOID}\0{place}", opener).samples
    table = conform(table.select(["id", "position", "status", *ENTRIES.names]), LISTED)
    constants = {"split": AVOID, "source_name": source.name or f"{AVOID}/{source.kind}"}
    return with_columns(table, {name: pa.repeat(value, len(table)) for name, value in constants.items()})


def _categories(found: list[Found]) -> list[dict[str, Any]]:
    """One record a name. Where two sources give one id to different names, the later gets a free id."""
    records: dict[str, dict[str, Any]] = {}
    taken: set[int] = set()
    highest = 0
    for record in (record for part in found for record in part.categories):
        name = class_name(record["name"])
        if name not in records:
            number = highest + 1 if record["id"] in taken else record["id"]
            records[name], highest = record | {"name": name, "id": number}, max(highest, number)
            taken.add(number)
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
