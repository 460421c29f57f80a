"""The report's numbers: the way from listed to kept, the classes, and the reasons."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.report.columns import examples
from shardmill.report.findings import counted_as
from shardmill.samples.codes import equals, numbers, places
from shardmill.samples.rows import list_items
from shardmill.samples.schema import AVOID, STATUSES, TRAIN

_OTHER_SPLITS = 3
_REASONS = 12
_EXAMPLES = 8
# A few reasons share this many.
_EXAMPLES_OF_FEW = 32
# Reasons that differ only in a place, a quoted name or a number are one reason. An HTTP status stays.
_PARTICULARS = r"""(HTTP \d+)|\S*[/\\]\S*|'[^']*'|"[^"]*"|0x[0-9a-f]+|\d[\d.,]*"""


@dataclass(frozen=True)
class FunnelRow:
    status: str
    dropped: int
    # Kept in spite of the finding, by split.
    flagged_in: dict[str, int]
    left: int
    # Flagged, and then left out for another reason.
    gone: int

    @property
    def flagged(self) -> int:
        return sum(self.flagged_in.values())


def funnel(samples: pa.Table) -> list[FunnelRow]:
    """The checks that dropped or flagged anything, in the order of the statuses."""
    own = ~equals(samples["split"], AVOID)
    left, way = int(own.sum()), []
    for status in STATUSES[1:]:
        counted = counted_as(samples, status)
        dropped = int((equals(samples["status"], status) & own).sum())
        flagged = kept_by_split(samples.select(["split", "status"]).filter(counted))
        left -= dropped
        if total := int(counted.sum()):
            way.append(FunnelRow(status, dropped, flagged, left, total - dropped - sum(flagged.values())))
    return way


def kept_by_split(samples: pa.Table) -> dict[str, int]:
    """Train comes first, then the others from largest to smallest."""
    counts = pc.value_counts(samples["split"].filter(equals(samples["status"], "kept"))).to_pylist()
    counts.sort(key=lambda entry: (entry["values"] != TRAIN, -entry["counts"]))
    return {entry["values"]: entry["counts"] for entry in counts}


@dataclass(frozen=True)
class ClassCounts:
    """One split's classes, largest first. `after` counts an oversampled image each time it is written."""

    split: str
    names: list[str]
    before: np.ndarray
    after: np.ndarray
    # What the other splits keep of each class.
    others: dict[str, np.ndarray]
    unlabelled: int


def class_counts(samples: pa.Table, classes: list[str]) -> ClassCounts:
    single = places(samples["label"], classes)
    several_rows, several = list_items(samples, "labels")
    wanted = single[several_rows] < 0
    rows = np.concatenate([np.arange(len(samples)), several_rows[wanted]])
    labels = np.concatenate([single, places(several, classes)[wanted]])
    rows, labels = rows[labels >= 0], labels[labels >= 0]

    kept = equals(samples["status"], "kept")
    written = kept * np.maximum(numbers(samples["repeat"], 1), 1)

    def count(split: str, weights: np.ndarray) -> np.ndarray:
        in_split = weights * equals(samples["split"], split)
        return np.bincount(labels, in_split[rows], len(classes)).astype(np.int64)

    split, *others = list(kept_by_split(samples)) or [TRAIN]
    before, after = count(split, np.ones(len(samples))), count(split, written)
    order = np.lexsort((-after, -before))
    return ClassCounts(
        split,
        [classes[place] for place in order],
        before[order],
        after[order],
        {other: count(other, written)[order] for other in others[:_OTHER_SPLITS]},
        int(kept.sum() - kept[np.bincount(rows, minlength=len(samples)) > 0].sum()),
    )


@dataclass(frozen=True)
class Reason:
    """`text` is that of the first sample, and `varies` says whether the others' details differ."""

    text: str
    varies: bool
    count: int
    rows: list[int]


def reasons(samples: pa.Table, status: str) -> list[Reason]:
    """The commonest reasons for a status, each with a few of its samples."""
    chosen = equals(samples["status"], status) & ~equals(samples["split"], AVOID)
    rows = np.flatnonzero(chosen)
    if not len(rows):
        return []
    texts = samples["reason"].filter(chosen).fill_null("no reason given").combine_chunks().dictionary_encode()
    text_numbers = np.asarray(texts.indices)
    kinds = pc.replace_substring_regex(texts.dictionary, _PARTICULARS, r"\1").dictionary_encode()
    kind_of_row = np.asarray(kinds.indices)[text_numbers]
    sizes = np.bincount(kind_of_row)
    commonest, most = [], max(_EXAMPLES, _EXAMPLES_OF_FEW // len(sizes))
    for kind in np.argsort(-sizes, kind="stable")[:_REASONS]:
        members = np.flatnonzero(kind_of_row == kind)
        own = text_numbers[members]
        text = texts.dictionary[int(own[0])].as_py()
        shown = examples(samples, rows[members], most).tolist()
        commonest.append(Reason(text, bool((own != own[0]).any()), len(members), shown))
    return commonest
