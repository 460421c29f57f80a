"""A reviewer's decisions, which overrule the audit."""

import csv
import io
import re
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.audit.evidence import Findings
from shardmill.errors import InputError
from shardmill.samples.codes import KEPT_BY_REVIEW, equals, places, replace, sentence, some
from shardmill.samples.schema import AVOID, with_columns
from shardmill.store import files

_SCHEMA = pa.schema([("id", pa.string()), ("decision", pa.string()), ("label", pa.string())])
_DECISIONS = ("keep", "drop", "relabel")
# The apostrophe that stops a spreadsheet from running a cell as a formula, as the report writes it.
_GUARD = re.compile(r"^'(?='*(?:\s*[=+\-@]|[\t\r]))")


def read_decisions(uri: str) -> pa.Table:
    """The id, decision and label of each line that decides something. The last line for an id holds."""
    name = files.redact(uri)
    decided: dict[str, tuple[str, str | None]] = {}
    for line, cells in _records(files.read_text(uri), name):
        sample, decision, label = (cells.get(column, "").strip() for column in _SCHEMA.names)
        decision = decision.lower()
        if not decision:
            continue
        if decision not in _DECISIONS:
            raise InputError(f"{name}, line {line}: the decision is '{decision}'; use keep, drop or relabel.")
        if not sample:
            raise InputError(
                f"{name}, line {line}: the id is empty; copy it from samples.parquet or the report."
            )
        if decision == "relabel" and not label:
            raise InputError(f"{name}, line {line}: relabel needs the new class in the label column.")
        decided[sample.lstrip("'").lower()] = (
            decision,
            _GUARD.sub("", label) if decision == "relabel" else None,
        )
    return pa.Table.from_pylist(
        [dict(zip(_SCHEMA.names, (sample, *decided[sample]), strict=True)) for sample in sorted(decided)],
        _SCHEMA,
    )


def _records(text: str, name: str) -> list[tuple[int, dict[str, str]]]:
    """The lines below the first one that, under some delimiter, names the columns."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                header = [cell.strip().lower() for cell in cells]
                if {"id", "decision"} <= set(header):
                    return [(reader.line_num, dict(zip(header, row, strict=False))) for row in reader]
        except csv.Error as error:
            raise InputError(f"{name}, line {reader.line_num}: {error}; save it again as CSV.") from error
    raise InputError(f"{name} has no header; its first line should be: id,decision,label")


def apply_decisions(samples: pa.Table, decisions: pa.Table, classes: list[str]) -> Findings:
    """Set the status, reason and label that a reviewer chose. The audit's flags and scores stay."""
    line = places(samples["id"], decisions["id"])
    listed = np.isin(np.arange(len(decisions)), line[line >= 0])
    unusable = equals(samples["status"], "failed") | equals(samples["split"], AVOID)
    rows = np.flatnonzero((line >= 0) & ~unusable)
    chosen = decisions.take(line[rows])
    drop, relabel = equals(chosen["decision"], "drop"), equals(chosen["decision"], "relabel")
    labels = _as_classes(chosen["label"].filter(relabel).to_pylist(), classes)
    sole = pa.ListArray.from_arrays(np.arange(len(labels) + 1, dtype=np.int32), labels)
    several = samples["labels"].take(rows[relabel]).is_valid().to_numpy()

    reason = pc.if_else(
        relabel, sentence(KEPT_BY_REVIEW, " as '", chosen["label"], "'."), f"{KEPT_BY_REVIEW}."
    )
    changed = {
        "status": replace(samples["status"], rows, pc.if_else(drop, "filtered", "kept")),
        "reason": replace(samples["reason"], rows, pc.if_else(drop, "Dropped by a reviewer.", reason)),
        "label": replace(samples["label"], rows[relabel], labels),
        "labels": replace(samples["labels"], rows[relabel][several], sole.filter(several)),
    }
    notes = []
    if missing := decisions["id"].filter(~listed).to_pylist():
        notes.append(f"audit.decisions names ids that no source lists: {some(missing, 3)}.")
    if stuck := samples["id"].filter((line >= 0) & unusable).to_pylist():
        notes.append(
            f"audit.decisions can't change samples that failed or are in audit.avoid: {some(stuck, 3)}."
        )
    if leaks := chosen["id"].filter(equals(samples["status"], "leak")[rows] & ~drop).to_pylist():
        notes.append(f"audit.decisions keeps training images that the audit found to leak: {some(leaks, 3)}.")
    return Findings(with_columns(samples, changed), notes)


def _as_classes(labels: list[str], classes: list[str]) -> pa.Array:
    """The classes that the labels name. A Mac's folders and a keyboard spell one accent in two ways."""
    known = {normalize("NFKC", name): name for name in classes} | {name: name for name in classes}
    found = {label: known.get(label) or known.get(normalize("NFKC", label)) for label in labels}
    if unknown := [repr(label) for label, name in found.items() if name is None]:
        raise InputError(
            f"audit.decisions relabels to {some(unknown)}, which the dataset has no class for; "
            f"use one of: {some(classes) or '(it has none)'}."
        )
    return pa.array([found[label] for label in labels], pa.string())
