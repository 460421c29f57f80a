"""The class list: one index for a class in every split, source and version."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.samples.codes import some
from shardmill.samples.schema import with_columns
from shardmill.sources.result import Found, counted
from shardmill.sources.tables.values import renamed

_ODD_SPACE = re.compile("[\xa0\u2000-\u200a\u202f\u205f\u3000]")
_INVISIBLE = re.compile("[\xad\u200b\u2060\ufeff]")


def class_name(label: str) -> str:
    """One spelling for names that look the same."""
    # Spreadsheets and web pages leave no-break spaces behind.
    if (spaced := _ODD_SPACE.sub(" ", _INVISIBLE.sub("", label))) != label:
        label = " ".join(spaced.split()) or label
    # macOS spells an accented folder name with other code points than a table does.
    return unicodedata.normalize("NFC", label)


def relabeled(found: Found, rule: Callable[[str], str]) -> Found:
    """A source with each class renamed. A blank label means unlabelled."""
    several = found.samples["labels"].combine_chunks()
    if len(several.values):
        several = pa.ListArray.from_arrays(
            several.offsets, renamed(several.values, rule), mask=several.is_null()
        )
    columns = {"label": renamed(found.samples["label"], lambda label: rule(label) or None), "labels": several}
    objects = found.objects
    if objects is not None and len(objects):
        objects = with_columns(objects, {"label": renamed(objects["label"], rule)})
    samples = with_columns(found.samples, columns)
    return replace(found, samples=samples, objects=objects, classes=list(map(rule, found.classes)))


def name_numbers(found: Found, listed: list[str]) -> Found:
    """Where a source has only numbers for its classes, the recipe's list names them."""
    names = {str(number): class_name(name) for number, name in enumerate(listed)}
    if not found.classes or set(found.classes) & set(listed) or not set(found.classes) <= names.keys():
        return found
    return relabeled(found, lambda label: names.get(label, label))


def order_classes(
    seen: set[str], *, listed: list[str] | None, numbered: list[str], previous: list[str]
) -> tuple[list[str], list[str]]:
    """The classes, and notes about new ones: as published before, as listed, as numbered, then sorted."""
    previous = _respelled(previous)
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


def _respelled(published: list[str]) -> list[str]:
    """A class keeps its index under today's spelling. Of two that are now one, the other stays, empty."""
    names = dict.fromkeys(published)
    spelled: dict[str, None] = {}
    for name in names:
        new = class_name(name)
        spelled[name if new in names or new in spelled else new] = None
    return list(spelled)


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


def look_alike_notes(classes: list[str]) -> list[str]:
    """Typed labels differ by slips, and `a` and `A` may yet be two classes, so they are only pointed out."""
    spellings = defaultdict(list)
    for name in classes:
        spellings[unicodedata.normalize("NFKC", name).casefold().strip(" .\0")].append(repr(name))
    alike = [" and ".join(names) for names in spellings.values() if len(names) > 1]
    return (
        [f"These classes look alike, and stay apart until you spell them one way: {some(alike)}."]
        if alike
        else []
    )


def missing_class_notes(by_split: dict[str, set[str]], classes: list[str]) -> list[str]:
    seen = set().union(*by_split.values())
    return [
        f"The {split} split has no image of {counted(len(missing), 'class')}: {some(missing, 10)}."
        for split, present in sorted(by_split.items())
        if (missing := [name for name in classes if name in seen and name not in present])
    ]
