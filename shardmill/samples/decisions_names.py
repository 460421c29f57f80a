"""The samples and the classes that the lines of a decisions file name."""

import re
from collections import defaultdict
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.samples.codes import equals, places, some, whole
from shardmill.samples.decisions_file import Decision, Decisions
from shardmill.samples.schema import AVOID
from shardmill.store import files


def find_samples(samples: pa.Table, decisions: Decisions) -> dict[str, list[int]]:
    """The rows that each name stands for: by id, else by the best kind of match with a path."""
    lines = {line.sample: line for line in decisions.lines}
    ids = [name.lstrip("'").lower() for name in lines]
    distinct = list(dict.fromkeys(ids))
    place = places(samples["id"], distinct)
    row_of = {distinct[place[row]]: row for row in np.flatnonzero(place >= 0).tolist()}
    matches = {name: [row_of[id]] if id in row_of else [] for name, id in zip(lines, ids, strict=True)}

    paths = {name: _plain_path(files.redact(name)) for name, rows in matches.items() if not rows}
    namesakes = _by_file_name(samples, {_file_name(path) for path in paths.values()}) if paths else {}
    folder = decisions.uri.rpartition("/")[0]
    for name, path in paths.items():
        among = namesakes.get(_file_name(path), [])
        found = (
            [one for one in among if one.source == path]
            or [one for one in among if one.key == path]
            or [one for one in among if one.source.endswith(f"/{path}")]
            or [one for one in among if one.source == _plain_path(files.absolute(path, folder))]
        )
        # One file may be listed twice, but a name that fits two files must not decide on both.
        if len(sources := list(dict.fromkeys(one.source for one in found))) > 1:
            raise InputError(
                f"{files.redact(decisions.uri)}, line {lines[name].line}: '{path}' fits {len(sources):,} "
                f"samples ({some(sources, 3)}); give more of its path, or its id."
            )
        matches[name] = [one.row for one in found]
    return matches


class _Located(NamedTuple):
    row: int
    source: str
    key: str


def _by_file_name(samples: pa.Table, wanted: set[str]) -> dict[str, list[_Located]]:
    """The samples, outside audit.avoid, whose source or key ends in each of these names."""
    spellings = [normalize(form, name) for name in wanted for form in ("NFC", "NFD")]
    fits = np.zeros(len(samples), bool)
    for column in ("source", "key"):
        parts = pc.split_pattern(pc.replace_substring(whole(samples[column]).fill_null(""), "\\", "/"), "/")
        fits |= places(parts.values.take(parts.offsets.to_numpy()[1:] - 1), spellings) >= 0
    rows = np.flatnonzero(fits & ~equals(samples["split"], AVOID))
    found = defaultdict(list)
    for row, record in zip(
        rows.tolist(), samples.select(["source", "key"]).take(rows).to_pylist(), strict=True
    ):
        one = _Located(row, _plain_path(record["source"] or ""), _plain_path(record["key"] or ""))
        for name in {_file_name(one.source), _file_name(one.key)}:
            found[name].append(one)
    return found


def _plain_path(path: str) -> str:
    """Windows separates folders in its own way, and a Mac's disk spells accents in its own."""
    return normalize("NFC", path).replace("\\", "/").removeprefix("file://").removeprefix("./")


def _file_name(path: str) -> str:
    return path.rpartition("/")[2]


def class_names(lines: list[Decision], classes: list[str], uri: str) -> dict[str, str]:
    """The class that each new label names. One that matches no class, however it is spelt, is a new class."""
    known, names = set(classes), {}
    by_spelling = defaultdict(list)
    for name in classes:
        by_spelling[_spelling(name)].append(name)
    for line in lines:
        if (label := line.label) is None or label in names:
            continue
        alike = by_spelling[_spelling(label)]
        same = [name for name in alike if normalize("NFKC", name) == normalize("NFKC", label)]
        fitting = [label] if label in known else same or alike
        parts = [part.strip() for part in re.split("[,;|]", label)]
        if len(fitting) > 1 or (not fitting and known.issuperset(parts)):
            raise InputError(
                f"{files.redact(uri)}, line {line.line}: relabel takes one class, and '{label}' could be "
                f"any of: {some(fitting or parts)}; write one of them."
            )
        if not fitting and re.search(r"[\x00-\x1f]", label):
            raise InputError(
                f"{files.redact(uri)}, line {line.line}: the new class {label!r} holds a control character; "
                "type it again."
            )
        names[label] = fitting[0] if fitting else label
        if not fitting:
            alike.append(label)
    return names


def _spelling(label: str) -> str:
    """Without what a keyboard or a spreadsheet changes: case, accents' form, and a number's leading zeros."""
    return re.sub(r"^0*(\d+)(\.0+)?$", r"\1", normalize("NFKC", label).casefold().strip())
