"""The audit: each check in turn, and its findings in words."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.audit.copies import PLACEHOLDER_LABELS, Copies, find_copies
from shardmill.audit.evidence import Evidence, Findings
from shardmill.audit.labels import SMALLEST_CLASS, LabelScores, score_labels
from shardmill.audit.matches import Matcher
from shardmill.audit.outliers import FEWEST_IMAGES, OUTLIER, score_outliers
from shardmill.audit.rows import Rows, read_rows
from shardmill.audit.verdicts import Verdicts
from shardmill.recipe.audit import Action, Audit
from shardmill.samples.codes import Column, equals, sentence, some
from shardmill.samples.schema import AVOID
from shardmill.samples.vectors import Space

VERSION = 4


def audit(samples: pa.Table, evidence: Evidence | None, options: Audit) -> Findings:
    """Add the audit's columns to the table. Rows that are no longer kept are left as they are."""
    rows = read_rows(samples)
    verdicts = Verdicts(samples)
    notes: list[str] = []
    avoided = np.flatnonzero(equals(samples["split"], AVOID))
    verdicts.add(avoided, None, "filtered", "Listed in audit.avoid, so only compared against.")
    if evidence is None or not rows.live.any():
        return Findings(verdicts.table(), [])

    images = np.flatnonzero(np.bincount(rows.image[rows.live]))
    space = Space(evidence.features, images, cosine=evidence.metric == "cosine")
    family, distinct = np.arange(len(evidence.features)), rows.live
    if {options.duplicates, options.leaks} != {"ignore"}:
        copies = find_copies(rows, Matcher(evidence, space), options)
        notes += _record_copies(samples, rows, copies, options, verdicts)
        family, distinct = (
            copies.family,
            (copies.duplicate_of < 0) & (copies.conflict_with < 0) & ~copies.placeholder,
        )
    if options.labels != "ignore":
        scores = score_labels(rows, space, evidence.graph.indices, family, distinct)
        notes += _record_labels(rows, scores, options.labels, verdicts)
    if options.outliers != "ignore":
        notes += _record_outliers(score_outliers(rows, evidence, family), options.outliers, verdicts)
    return Findings(verdicts.table(), notes)


def _status(action: Action, status: str) -> str | None:
    return status if action == "drop" else None


def _differ(codes: np.ndarray, own: np.ndarray, other: np.ndarray) -> np.ndarray:
    return (codes[own] != codes[other]) & (codes[own] >= 0) & (codes[other] >= 0)


def _record_copies(
    samples: pa.Table, rows: Rows, copies: Copies, options: Audit, verdicts: Verdicts
) -> list[str]:
    def found(partner: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray, Column]:
        own = np.flatnonzero((partner >= 0) & among)
        identical = rows.image[own] == rows.image[partner[own]]
        return own, partner[own], pc.if_else(identical, "The same file as ", "A copy of ")

    def where(other: np.ndarray) -> Column:
        return pc.if_else(rows.avoid[other], "audit.avoid", samples["split"].take(other))

    verdicts.set("duplicate_score", pa.array(copies.score, mask=~rows.live))
    placeholders = np.flatnonzero(copies.placeholder)
    reason = "A placeholder: the same picture stands under many labels."
    verdicts.add(placeholders, "duplicate", _status(options.duplicates, "filtered"), reason)

    own, other, relation = found(copies.leak_with, rows.train)
    reason = sentence(relation, "an image in ", where(other), ".")
    verdicts.add(own, "leak", _status(options.leaks, "leak"), reason, other)

    own, other, relation = found(copies.duplicate_of, rows.live)
    larger = rows.pixels[other] > rows.pixels[own]
    reason = sentence(relation, pc.if_else(larger, "a larger image", "another image"), " in its split.")
    verdicts.add(own, "duplicate", _status(options.duplicates, "duplicate"), reason, other)

    own, other, relation = found(copies.leak_with, ~rows.train & ~rows.avoid)
    reason = sentence(relation, "an image in ", where(other), "; the evaluation copy stays.")
    verdicts.add(own, "leak", None, reason, other)

    own, other, relation = found(copies.conflict_with, rows.live)
    label, group = samples["label"].take(other), samples["group"].take(other)
    difference = pc.if_else(
        _differ(rows.group, own, other) & ~_differ(rows.annotation, own, other),
        sentence("in group '", group, "'"),
        pc.if_else(pc.is_null(label), "with other labels", sentence("labelled '", label, "'")),
    )
    reason = sentence("Conflict: ", pc.utf8_lower(relation), "an image ", difference, ".")
    verdicts.add(own, "duplicate", None, reason, other)

    notes = []
    if len(own):
        notes.append(
            f"Copies disagree about their label or group ({len(own):,} samples): flagged, not dropped."
        )
    if len(placeholders):
        notes.append(
            f"{len(placeholders):,} samples are placeholders: pictures with {PLACEHOLDER_LABELS}+ labels."
        )
    return notes


def _record_labels(rows: Rows, scores: LabelScores, action: Action, verdicts: Verdicts) -> list[str]:
    suggested = rows.classes.take(pa.array(scores.suggested, mask=scores.suggested < 0))
    verdicts.set("label_score", pa.array(scores.score, from_pandas=True))
    verdicts.set("suggested_label", suggested)
    own = np.flatnonzero(scores.suspect)
    reason = sentence(
        "Labelled '", rows.classes.take(rows.label[own]), "', but looks like '", suggested.take(own), "'."
    )
    verdicts.add(own, "mislabeled", _status(action, "mislabeled"), reason)

    notes = []
    if len(scores.too_small):
        names = some(sorted(rows.classes.take(scores.too_small).to_pylist()))
        notes.append(
            f"Classes of under {SMALLEST_CLASS} training images are too small to judge labels: {names}."
        )
    if several := np.count_nonzero(rows.live & ~rows.avoid & (rows.label < 0) & (rows.annotation >= 0)):
        notes.append(f"Pictures with several labels get no label score ({several:,} samples).")
    return notes


def _record_outliers(score: np.ndarray, action: Action, verdicts: Verdicts) -> list[str]:
    verdicts.set("outlier_score", pa.array(score, from_pandas=True))
    reason = "Far from every other image in the dataset."
    verdicts.add(np.flatnonzero(score > OUTLIER), "outlier", _status(action, "outlier"), reason)
    return (
        [f"Outliers are judged only among {FEWEST_IMAGES} or more distinct images."]
        if np.isnan(score).all()
        else []
    )
