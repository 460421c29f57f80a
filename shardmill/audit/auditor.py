"""The audit: each check in turn, and its findings in words."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.audit.copies import Copies, find_copies
from shardmill.audit.evidence import Evidence, Findings
from shardmill.audit.matches import Matcher
from shardmill.audit.rows import Rows, read_rows
from shardmill.audit.verdicts import Verdicts
from shardmill.recipe.curation import Action, Audit
from shardmill.samples.codes import Column, equals, sentence
from shardmill.samples.schema import AVOID

VERSION = 1


def audit(samples: pa.Table, evidence: Evidence | None, options: Audit) -> Findings:
    """Add the audit's columns to the table. Rows that are no longer kept are left as they are."""
    rows = read_rows(samples)
    verdicts = Verdicts(samples)
    notes: list[str] = []
    avoided = np.flatnonzero(equals(samples["split"], AVOID))
    verdicts.add(avoided, None, "filtered", "Listed in audit.avoid, so only compared against.")
    if evidence is not None and rows.live.any():
        if {options.duplicates, options.leaks} != {"ignore"}:
            copies = find_copies(rows, Matcher(evidence), options)
            _record_copies(samples, rows, copies, options, verdicts)
    return Findings(verdicts.table(), notes)


def _status(action: Action, status: str) -> str | None:
    return status if action == "drop" else None


def _record_copies(samples: pa.Table, rows: Rows, copies: Copies, options: Audit, verdicts: Verdicts) -> None:
    def found(partner: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray, Column]:
        own = np.flatnonzero((partner >= 0) & among)
        identical = rows.image[own] == rows.image[partner[own]]
        return own, partner[own], pc.if_else(identical, "The same file as ", "A copy of ")

    verdicts.set("duplicate_score", pa.array(copies.score, mask=~rows.live))
    placeholders = np.flatnonzero(copies.placeholder)
    reason = "A placeholder: the same picture stands under many labels."
    verdicts.add(placeholders, "duplicate", _status(options.duplicates, "filtered"), reason)

    own, other, relation = found(copies.leak_with, rows.train)
    where = pc.if_else(rows.avoid[other], "audit.avoid", samples["split"].take(other))
    verdicts.add(
        own, "leak", _status(options.leaks, "leak"), sentence(relation, "an image in ", where, "."), other
    )

    own, other, relation = found(copies.duplicate_of, rows.live)
    larger = rows.pixels[other] > rows.pixels[own]
    reason = sentence(relation, pc.if_else(larger, "a larger image", "another image"), " in its split.")
    verdicts.add(own, "duplicate", _status(options.duplicates, "duplicate"), reason, other)

    own, other, relation = found(copies.leak_with, ~rows.train & ~rows.avoid)
    reason = sentence(relation, "an image in ", samples["split"].take(other), "; the evaluation copy stays.")
    verdicts.add(own, "leak", None, reason, other)

    own, other, relation = found(copies.conflict_with, rows.live)
    label, group = samples["label"].take(other), samples["group"].take(other)
    difference = pc.if_else(
        rows.annotation[own] == rows.annotation[other],
        sentence("in group '", group, "'"),
        pc.if_else(pc.is_null(label), "with other labels", sentence("labelled '", label, "'")),
    )
    reason = sentence("Conflict: ", pc.utf8_lower(relation), "an image ", difference, ".")
    verdicts.add(own, "duplicate", None, reason, other)
