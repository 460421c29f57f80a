"""Which of the audit's findings the report shows. Samples are named by their rows in the table."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardmill.report.columns import classes_in_turn, examples, found
from shardmill.report.wording import SCORES
from shardmill.samples.blocks import copy_rows
from shardmill.samples.changes import compare
from shardmill.samples.codes import encode, equals, numbers
from shardmill.samples.rows import pick, rows_of_images, rows_with_ids
from shardmill.samples.schema import AVOID, COLUMNS, TRAIN, conform, from_published

_GROUPS = 60
_LOOKALIKE_GROUPS = 30
_COPIES = 4
_SUSPECTS = 72
_NEIGHBORS = 4
_CHANGES = 12
_DECIDED = 24


@dataclass(frozen=True)
class Group:
    """A sample, if there is one to lead, and the ones to show beside it. `more` are left out."""

    lead: int | None
    beside: list[int]
    more: int = 0

    @property
    def rows(self) -> list[int]:
        return self.beside if self.lead is None else [self.lead, *self.beside]


@dataclass(frozen=True)
class Findings:
    groups: list[Group]
    # How many samples there are, and how many of them are in the groups.
    total: int
    shown: int


def counted_as(samples: pa.Table, status: str) -> np.ndarray:
    """The samples that were dropped or flagged for a finding. Its count and its section are both of these."""
    dropped, flagged = equals(samples["status"], status), found(samples, status)
    if status == "leak":
        # An evaluation image is flagged only as the other half of a leak.
        in_train = flagged & equals(samples["split"], TRAIN)
        flagged = in_train | _between_evaluation_splits(samples, dropped | in_train)
    # To keep or relabel a dropped copy under another finding would bring it back unawares.
    return (dropped | (flagged & ~_dropped_as_copy(samples))) & ~equals(samples["split"], AVOID)


def _findings(groups: list[Group], rows: np.ndarray) -> Findings:
    shown = np.isin(rows, [row for group in groups for row in group.rows])
    return Findings(groups, len(rows), int(shown.sum()))


def duplicates(samples: pa.Table) -> Findings:
    """Copies beside the sample that they match: the largest groups, then the least certain."""
    rows = np.flatnonzero(counted_as(samples, "duplicate"))
    originals = _matches(samples, rows)
    # A copy that also leaks may name its match in another split, which is shown among the leaks.
    splits = encode(samples["split"])[0]
    originals[splits[originals] != splits[rows]] = -1
    # An evaluation sample's score is for train, and says nothing of a copy in its own split.
    scores = np.where(equals(samples["split"], TRAIN), numbers(samples["duplicate_score"], 1), 1)
    return _findings(_grouped(samples, rows, originals, scores, _GROUPS), rows)


def lookalikes(samples: pa.Table) -> Findings:
    """Look-alikes beside their match: the largest groups, then pairs across splits, then the most alike."""
    rows = np.flatnonzero(counted_as(samples, "lookalike"))
    matches, splits = _matches(samples, rows), encode(samples["split"])[0]
    # A copy's `duplicate_of` names its original.
    copies = (found(samples, "duplicate") | found(samples, "leak")) & ~equals(samples["status"], "lookalike")
    matches[copies[rows]] = -1
    order = -numbers(samples["duplicate_score"], 0)
    order[copies] = 1
    order[rows] -= (matches >= 0) & (splits[matches] != splits[rows])
    return _findings(_grouped(samples, rows, matches, order, _LOOKALIKE_GROUPS), rows)


def _grouped(
    samples: pa.Table, rows: np.ndarray, originals: np.ndarray, scores: np.ndarray, most: int
) -> list[Group]:
    """Rows by their match: each class's largest groups, then those with the lowest score."""
    # Copies that name each other, or that lead a group, need no group of their own as well.
    match_of = np.full(len(samples) + 1, -1)
    match_of[rows] = originals
    mutual = (originals >= 0) & (match_of[originals] == rows)
    wanted = ~(mutual & (rows < originals))
    rows, originals = rows[wanted], originals[wanted]
    # With no match named, as for a placeholder, identical files form a group.
    keys = np.where(originals >= 0, originals, -2 - numbers(samples["image"])[rows])
    scores = scores[rows]
    order = np.lexsort((scores, keys))
    leads, starts, sizes = np.unique(keys[order], return_index=True, return_counts=True)
    weakest = scores[order][starts]
    largest = np.lexsort((weakest, -sizes))
    largest = largest[sizes[largest] > 1]
    doubtful = np.argsort(weakest, kind="stable")
    first_rows = rows[order[starts]]
    largest = largest[classes_in_turn(samples, first_rows[largest])][: most // 2]
    ranked = np.concatenate([largest, doubtful[~np.isin(doubtful, largest)]])
    shown = ranked[classes_in_turn(samples, first_rows[ranked])][:most]
    return [
        Group(
            int(leads[group]) if leads[group] >= 0 else None,
            rows[order[starts[group] : starts[group] + min(sizes[group], _COPIES)]].tolist(),
            max(int(sizes[group]) - _COPIES, 0),
        )
        for group in shown
    ]


def leaks(samples: pa.Table) -> Findings:
    """Each training copy beside its evaluation image, the least certain first."""
    rows = np.flatnonzero(counted_as(samples, "leak"))
    by_score = rows[np.argsort(numbers(samples["duplicate_score"], 1)[rows], kind="stable")]
    shown = by_score[classes_in_turn(samples, by_score)[:_GROUPS]]
    pairs = zip(_matches(samples, shown).tolist(), shown.tolist(), strict=True)
    return _findings([Group(match if match >= 0 else None, [row]) for match, row in pairs], rows)


def _between_evaluation_splits(samples: pa.Table, leaking: np.ndarray) -> np.ndarray:
    """One sample of each pair that is flagged as a leak, though neither half is in train."""
    rows = np.flatnonzero(found(samples, "leak") & ~leaking)
    matches, splits = _matches(samples, rows), encode(samples["split"])[0]
    match_of = np.full(len(samples) + 1, -1)
    match_of[rows] = matches
    apart = (matches >= 0) & (splits[matches] != splits[rows]) & ~equals(samples["split"], TRAIN)[matches]
    mask = np.zeros(len(samples), bool)
    mask[rows] = apart & ~leaking[matches] & ~((match_of[matches] == rows) & (rows < matches))
    return mask


def suspect_labels(samples: pa.Table, neighbor_indices: np.ndarray | None) -> Findings:
    """The most suspect labels, each beside its nearest images."""
    suspects = most_suspect(samples, "mislabeled")
    if neighbor_indices is None or not suspects.total:
        return suspects
    rows = [row for group in suspects.groups for row in group.rows]
    images, row_of = numbers(samples["image"]), rows_of_images(samples)
    # A sample's own copies would only repeat it.
    telling = ~_dropped_as_copy(samples) & ~equals(samples["split"], AVOID)
    groups = []
    for row, listed in zip(rows, copy_rows(neighbor_indices, images[rows]), strict=True):
        near = row_of[listed[(listed >= 0) & (listed < len(row_of))]]
        groups.append(Group(row, near[(near >= 0) & telling[near]][:_NEIGHBORS].tolist()))
    return Findings(groups, suspects.total, suspects.shown)


def most_suspect(samples: pa.Table, finding: str) -> Findings:
    """Each class's highest scores. What a reviewer has settled comes last, so each round shows new ones."""
    rows = np.flatnonzero(counted_as(samples, finding))
    ranked = rows[np.argsort(-numbers(samples[SCORES[finding]], 0)[rows], kind="stable")]
    ranked = ranked[classes_in_turn(samples, ranked)]
    ranked = ranked[np.argsort(np.asarray(samples["decision"].is_valid())[ranked], kind="stable")]
    return _findings([Group(row, []) for row in ranked[:_SUSPECTS].tolist()], rows)


def decided(samples: pa.Table) -> Findings:
    """Samples that the recipe's decisions file decides on."""
    rows = np.flatnonzero(samples["decision"].is_valid())
    return _findings([Group(row, []) for row in examples(samples, rows, _DECIDED).tolist()], rows)


@dataclass(frozen=True)
class Change:
    """One kind of change. An example is a row of `compare`'s table, with its `row` here if it is listed."""

    kind: str
    count: int
    examples: list[dict]


def changes(
    old: pa.Table, samples: pa.Table, objects: tuple[pa.Table | None, pa.Table | None]
) -> list[Change]:
    kinds = []
    for kind, table in compare(from_published(old), samples, objects)._asdict().items():
        named = conform(table.select(["label"]), pa.schema(map(COLUMNS.field, ("label", "labels"))))
        first = pick(table, examples(named, np.arange(len(table)), _CHANGES))
        rows = rows_with_ids(samples, first["id"]).tolist()
        shown = [
            example | {"row": row if row >= 0 else None}
            for example, row in zip(first.to_pylist(), rows, strict=True)
        ]
        kinds.append(Change(kind, len(table), shown))
    return kinds


def _dropped_as_copy(samples: pa.Table) -> np.ndarray:
    return equals(samples["status"], "duplicate") | equals(samples["status"], "leak")


def _matches(samples: pa.Table, rows: np.ndarray) -> np.ndarray:
    return rows_with_ids(samples, pick(samples.select(["duplicate_of"]), rows)["duplicate_of"])
