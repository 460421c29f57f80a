"""The properties that samples are filtered and counted by."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardmill.samples.codes import encode, equals
from shardmill.samples.decisions_file import DECISIONS
from shardmill.samples.rows import list_items
from shardmill.samples.schema import STATUSES

FACETS = ("status", "flag", "decision", "split", "source", "class")
# Stands for every status but kept.
DROPPED = "dropped"
NO_LABEL = ""
UNDECIDED = "undecided"


@dataclass(frozen=True)
class Facet:
    """Sample `rows[i]` has the value `values[codes[i]]`. A sample may have any number of values."""

    values: list[str]
    rows: np.ndarray
    codes: np.ndarray

    def having(self, wanted: list[str], count: int) -> np.ndarray:
        """Whether each of `count` samples has any of these values."""
        mask, chosen = np.zeros(count, bool), set(wanted)
        mask[self.rows[np.array([value in chosen for value in self.values], bool)[self.codes]]] = True
        return mask

    def counts(self, among: np.ndarray) -> list[int]:
        return list(np.bincount(self.codes[among[self.rows]], minlength=len(self.values)).tolist())


def facets_of(samples: pa.Table) -> dict[str, Facet]:
    everyone = np.arange(len(samples), dtype=np.int32)
    dropped = np.flatnonzero(~equals(samples["status"], "kept"))
    single = np.asarray(samples["label"].is_valid())
    owners, several = list_items(samples, "labels")
    unlabelled = ~single
    unlabelled[owners] = False
    statuses = [STATUSES[0], DROPPED, *STATUSES[1:]]
    return {
        "status": _facet([(everyone, samples["status"]), (dropped, DROPPED)], statuses),
        "flag": _facet([list_items(samples, "flags")], statuses),
        "split": _facet([(everyone, samples["split"])]),
        "source": _facet([(everyone, samples["source_name"])]),
        "class": _facet(
            [
                (everyone, samples["label"]),
                (owners[~single[owners]], several.filter(~single[owners])),
                (np.flatnonzero(unlabelled), NO_LABEL),
            ]
        ),
    }


def decision_facet(codes: np.ndarray) -> Facet:
    return Facet([UNDECIDED, *DECISIONS], np.arange(len(codes), dtype=np.int32), codes + 1)


def _facet(parts: list[tuple[np.ndarray, pa.ChunkedArray | str]], order: list[str] | None = None) -> Facet:
    """From rows with a value each, or one for all. Values come in `order`, and then the commonest first."""
    numbers: dict[str, int] = {}
    all_rows, all_codes = [], []
    for rows, column in parts:
        if isinstance(column, str):
            codes, values = np.zeros(len(rows), np.int32), [column] * bool(len(rows))
        else:
            codes, distinct = encode(column)
            values = distinct.to_pylist()
        renumbered = np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int32)
        all_rows.append(rows[codes >= 0].astype(np.int32))
        all_codes.append(renumbered[codes[codes >= 0]])
    codes, ranks = np.concatenate(all_codes), {value: rank for rank, value in enumerate(order or [])}
    sizes = np.bincount(codes, minlength=len(numbers)).tolist()
    values = sorted(numbers, key=lambda value: (ranks.get(value, len(ranks)), -sizes[numbers[value]], value))
    places = np.argsort([numbers[value] for value in values]).astype(np.int32)
    return Facet(values, np.concatenate(all_rows), places[codes])
