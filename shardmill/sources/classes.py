"""The class list: one index for a class in every split, source and version."""

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.sources.found import counted, some


def order_classes(
    seen: set[str], *, listed: list[str] | None, numbered: list[str], previous: list[str]
) -> tuple[list[str], list[str]]:
    """The classes, and notes about new ones: as published before, as listed, as numbered, then sorted."""
    for index, (old, new) in enumerate(zip(previous, listed or [], strict=False)):
        if old != new:
            raise InputError(
                f"classes puts {new!r} at index {index}, where the latest version has {old!r}, and a later "
                f"version never renumbers; keep its order ({some(previous, 10)}) and add new classes at "
                "the end, or give the dataset a new name."
            )
    if listed:
        numbered = [name for name in numbered if name in seen]
    classes = list(dict.fromkeys([*previous, *(listed or []), *numbered, *sorted(seen)]))
    added = classes[len(previous or listed or classes) :]
    notes = [f"Added {counted(len(added), 'new class')} at the end of the class list: {some(added, 10)}."]
    return classes, notes if added else []


def as_numbered(labels: list[str]) -> list[str]:
    """Labels that are all plain integers are the source's own numbering."""
    plain = all(len(label) < 19 and label.isdecimal() and str(int(label)) == label for label in labels)
    return sorted(labels, key=int) if plain else []


def classes_by_split(samples: pa.Table) -> dict[str, set[str]]:
    several = samples["labels"].combine_chunks()
    pairs = pa.concat_tables(
        [
            samples.select(["split", "label"]),
            pa.table(
                {"split": samples["split"].take(pc.list_parent_indices(several)), "label": several.flatten()}
            ),
        ]
    )
    found = pairs.drop_null().group_by("split").aggregate([("label", "distinct")])
    return {row["split"]: set(row["label_distinct"]) for row in found.to_pylist()}


def missing_class_notes(by_split: dict[str, set[str]], classes: list[str]) -> list[str]:
    seen = set().union(*by_split.values())
    return [
        f"The {split} split has no image of {counted(len(missing), 'class')}: {some(missing, 10)}."
        for split, present in sorted(by_split.items())
        if (missing := [name for name in classes if name in seen and name not in present])
    ]
