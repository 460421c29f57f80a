"""A reviewer's decisions, which overrule the audit."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.codes import equals, replace, some, whole
from shardmill.samples.decisions_file import Decision, Decisions, read_decisions
from shardmill.samples.decisions_names import class_names, find_samples
from shardmill.samples.schema import AVOID, COLUMNS, conform, with_columns
from shardmill.store import files

__all__ = ["CHANGED_COLUMNS", "READ_COLUMNS", "Reviewed", "apply_decisions", "read_decisions"]

CHANGED_COLUMNS = [
    "status",
    "reason",
    "label",
    "labels",
    "flags",
    "label_score",
    "suggested_label",
    "suggested_confidence",
    "decision",
]
READ_COLUMNS = ["id", "source", "key", "split", "duplicate_of", *CHANGED_COLUMNS]


class Reviewed(NamedTuple):
    """`classes` are the dataset's, then those that the decisions add."""

    samples: pa.Table
    notes: list[str]
    classes: list[str]


def apply_decisions(samples: pa.Table, decisions: Decisions, classes: list[str]) -> Reviewed:
    """Set the decision, status, reason and label that a reviewer chose. A sample's last line holds."""
    samples = conform(samples, pa.schema(map(COLUMNS.field, READ_COLUMNS)))
    matches = find_samples(samples, decisions)
    decided = {row: line for line in decisions.lines for row in matches[line.sample]}
    # The audit filters only placeholders. What a condition or a task of the user's filtered stays out.
    flags, placeholder = whole(samples["flags"]), np.zeros(len(samples), bool)
    placeholder[np.asarray(pc.list_parent_indices(flags))[equals(pc.list_flatten(flags), "duplicate")]] = True
    barred = equals(samples["status"], "filtered") & ~(
        placeholder & np.asarray(samples["duplicate_of"].is_null())
    )
    barred |= equals(samples["status"], "failed") | equals(samples["split"], AVOID)
    stuck = [line.sample for row, line in decided.items() if barred[row] and line.decision != "drop"]
    decided = {row: line for row, line in sorted(decided.items()) if not barred[row]}
    labels = class_names(sorted(set(decided.values())), classes, decisions.uri)

    notes = []
    if missing := [name for name, rows in matches.items() if not rows]:
        notes.append(f"audit.decisions names samples that no source lists: {some(missing, 3)}.")
    if stuck:
        notes.append(
            "audit.decisions can't keep samples that failed, are in audit.avoid or were filtered "
            f"by a condition or a task: {some(stuck, 3)}."
        )
    leaked = equals(samples["status"], "leak")
    if leaks := [line.sample for row, line in decided.items() if leaked[row] and line.decision != "drop"]:
        notes.append(f"audit.decisions keeps training images that the audit found to leak: {some(leaks, 3)}.")
    listed = {
        *pc.unique(samples["label"]).to_pylist(),
        *pc.unique(pc.list_flatten(samples["labels"])).to_pylist(),
    }
    if added := [repr(name) for name in dict.fromkeys(labels.values()) if name not in listed]:
        notes.append(f"audit.decisions relabels to classes that no listed sample has: {some(added)}.")
    all_classes = list(dict.fromkeys([*classes, *labels.values()]))
    return Reviewed(_decide(samples, decided, labels), list(map(files.redact, notes)), all_classes)


def _decide(samples: pa.Table, decided: dict[int, Decision], labels: dict[str, str]) -> pa.Table:
    rows = np.fromiter(decided, np.int64, len(decided))
    records = samples.select(CHANGED_COLUMNS).take(rows).to_pylist()
    for record, line in zip(records, decided.values(), strict=True):
        status, reason = "kept", "Kept by a reviewer."
        if line.decision == "drop":
            status, reason = "filtered", "Dropped by a reviewer."
        elif line.label:
            label = labels[line.label]
            reason = f"Kept by a reviewer as '{label}'."
            record.update(label=label, label_score=None, suggested_label=None, suggested_confidence=None)
            record["labels"] = None if record["labels"] is None else [label]
            record["flags"] = record["flags"] and [flag for flag in record["flags"] if flag != "mislabeled"]
        record.update(decision=line.decision, status=status, reason=line.reason or reason)
    new = pa.Table.from_pylist(records, samples.select(CHANGED_COLUMNS).schema)
    return with_columns(samples, {name: replace(samples[name], rows, new[name]) for name in CHANGED_COLUMNS})
