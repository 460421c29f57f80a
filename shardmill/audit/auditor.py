"""The audit: each check in turn, and its findings in words."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.audit.annotations import Objects, merge_captions
from shardmill.audit.columns import AuditColumns
from shardmill.audit.copies import (
    PLACEHOLDER_LABELS,
    Copies,
    Lookalikes,
    find_copies,
    find_lookalikes,
    gives_way,
)
from shardmill.audit.evidence import Evidence, Findings
from shardmill.audit.labels import SMALLEST_CLASS, LabelScores, score_labels
from shardmill.audit.matches import Matcher
from shardmill.audit.outliers import FEWEST_IMAGES, OUTLIER, score_outliers
from shardmill.audit.rows import Rows, Tier, read_rows
from shardmill.recipe.audit import Action, Audit
from shardmill.samples.codes import Column, equals, replace, sentence, some
from shardmill.samples.schema import AVOID, TRAIN, with_columns
from shardmill.samples.vectors import Space

VERSION = 8


def audit(
    samples: pa.Table,
    evidence: Evidence | None,
    options: Audit,
    *,
    carved: Sequence[str] = (),
    objects: pa.Table | None = None,
) -> Findings:
    """Add the audit's columns to the table. Rows that are no longer kept are left as they are.

    `carved` names the splits that were carved from train, and `objects` are in displayed pixels.
    """
    avoided = np.flatnonzero(equals(samples["split"], AVOID) & equals(samples["status"], "kept"))
    rows = read_rows(samples, [TRAIN, *carved] if options.apply_to is None else options.apply_to, carved)
    said = {"status": "filtered", "reason": "Listed in audit.avoid, so only compared against."}
    changes = {name: replace(samples[name], avoided, value) for name, value in said.items()}
    columns = AuditColumns(with_columns(samples, changes), rows.droppable)
    notes = _unknown_splits(samples, options)
    if evidence is None or not rows.live.any():
        return Findings(columns.table(), notes)

    images = np.flatnonzero(np.bincount(rows.image[rows.live]))
    space = Space(evidence.features, images, cosine=evidence.metric == "cosine")
    copy_family = close_family = np.arange(len(evidence.features))
    distinct = rows.live
    if options.compares_images:
        matcher, drawn = Matcher(rows, evidence, space), Objects(samples, objects)
        copies = find_copies(rows, matcher, drawn, options)
        notes += _record_copies(samples, rows, copies, options, columns)
        if options.lookalike_action != "ignore":
            left = np.flatnonzero(rows.avoid | (rows.live & columns.kept))
            lookalikes = find_lookalikes(rows, matcher, drawn, left)
            notes += _record_lookalikes(samples, rows, lookalikes, options.lookalike_action, columns)
        copy_family, close_family = matcher.copy_families(), matcher.close_families()
        distinct = (copies.duplicate_of < 0) & (copies.conflict_with < 0) & ~copies.placeholder
    if options.labels != "ignore":
        scores = score_labels(rows, space, evidence.graph.indices, close_family, distinct)
        notes += _record_labels(rows, scores, options.labels, columns)
    if options.outliers != "ignore":
        notes += _record_outliers(score_outliers(rows, evidence, copy_family), options.outliers, columns)
    return Findings(columns.table(), notes)


def _unknown_splits(samples: pa.Table, options: Audit) -> list[str]:
    splits = sorted(set(samples["split"].fill_null(TRAIN).unique().to_pylist()) - {AVOID})
    unknown = [name for name in options.apply_to or [] if name not in splits]
    return [f"audit.apply_to names '{name}', but the splits are: {some(splits)}." for name in unknown]


def _status(action: Action, status: str) -> str | None:
    return status if action == "drop" else None


def _differ(codes: np.ndarray, own: np.ndarray, other: np.ndarray) -> np.ndarray:
    return (codes[own] != codes[other]) & (codes[own] >= 0) & (codes[other] >= 0)


def _where(samples: pa.Table, rows: Rows, other: np.ndarray) -> Column:
    return pc.if_else(rows.avoid[other], "audit.avoid", samples["split"].take(other))


def _record_copies(
    samples: pa.Table, rows: Rows, copies: Copies, options: Audit, columns: AuditColumns
) -> list[str]:
    def found(partner: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray, Column]:
        own = np.flatnonzero((partner >= 0) & among)
        identical = rows.image[own] == rows.image[partner[own]]
        return own, partner[own], pc.if_else(identical, "The same file as ", "A copy of ")

    columns.set("duplicate_score", pa.array(copies.score, mask=~rows.live))
    placeholders = np.flatnonzero(copies.placeholder)
    reason = "A placeholder: the same picture stands under many labels."
    columns.add(placeholders, "duplicate", _status(options.duplicates, "filtered"), reason)

    yielding = gives_way(rows, copies.leak_with) & rows.droppable
    own, other, relation = found(copies.leak_with, yielding)
    reason = sentence(relation, "an image in ", _where(samples, rows, other), ".")
    columns.add(own, "leak", _status(options.leaks, "leak"), reason, other)

    own, other, relation = found(copies.duplicate_of, rows.live)
    larger = rows.pixels[other] > rows.pixels[own]
    reason = sentence(relation, pc.if_else(larger, "a larger image", "another image"), " in its split.")
    columns.add(own, "duplicate", _status(options.duplicates, "duplicate"), reason, other)
    if options.duplicates == "drop":
        for name, merged in merge_captions(
            samples, own[rows.droppable[own]], other[rows.droppable[own]]
        ).items():
            columns.set(name, merged)

    own, other, relation = found(copies.leak_with, ~yielding & ~rows.avoid)
    ending = pc.if_else(rows.tier[own] > Tier.TRAIN, "; the evaluation copy stays.", ".")
    reason = sentence(relation, "an image in ", _where(samples, rows, other), ending)
    columns.add(own, "leak", None, reason, other)

    own, other, relation = found(copies.conflict_with, rows.live)
    label, group = samples["label"].take(other), samples["group"].take(other)
    difference = pc.if_else(
        _differ(rows.group, own, other) & ~_differ(rows.annotation, own, other),
        sentence("in group '", group, "'"),
        pc.if_else(pc.is_null(label), "with other labels", sentence("labelled '", label, "'")),
    )
    agree = ~_differ(rows.group, own, other) & ~_differ(rows.annotation, own, other)
    difference = pc.if_else(agree, "with other objects", difference)
    reason = sentence("Conflict: ", pc.utf8_lower(relation), "an image ", difference, ".")
    columns.add(own, "duplicate", None, reason, other)

    notes = []
    if len(own):
        notes.append(
            f"Copies disagree in label, group or objects ({len(own):,} samples): flagged, not dropped."
        )
    if len(placeholders):
        notes.append(
            f"{len(placeholders):,} samples are placeholders: pictures with {PLACEHOLDER_LABELS}+ labels."
        )
    return notes


def _record_lookalikes(
    samples: pa.Table, rows: Rows, found: Lookalikes, action: Action, columns: AuditColumns
) -> list[str]:
    flagged = (found.match >= 0) & ~rows.avoid
    for among, status in ((found.redundant, _status(action, "lookalike")), (~found.redundant, None)):
        own = np.flatnonzero(flagged & among)
        other = found.match[own]
        where = pc.if_else(rows.split[own] == rows.split[other], "its split", _where(samples, rows, other))
        reason = sentence("Resembles an image in ", where, ", but is not proven to be the same picture.")
        columns.add(own, "lookalike", status, reason, other)

    if not flagged.any():
        return []
    note = f"{np.count_nonzero(flagged):,} samples are look-alikes, not proven copies"
    if leaking := np.count_nonzero(rows.train & gives_way(rows, found.match)):
        note += f", and {leaking:,} in train resemble an evaluation image"
    redundant = np.count_nonzero(flagged & found.redundant & rows.droppable)
    if action == "drop":
        return [f"{note}; audit.lookalikes=drop removed {redundant:,}."]
    return [f"{note}. They stay; --set audit.lookalikes=drop would remove {redundant:,}."]


def _record_labels(rows: Rows, scores: LabelScores, action: Action, columns: AuditColumns) -> list[str]:
    suggested = rows.classes.take(pa.array(scores.suggested, mask=scores.suggested < 0))
    columns.set("label_score", pa.array(scores.score, from_pandas=True))
    columns.set("suggested_label", suggested)
    columns.set("suggested_confidence", pa.array(scores.confidence, from_pandas=True))
    own = np.flatnonzero(scores.suspect)
    reason = sentence(
        "Labelled '", rows.classes.take(rows.label[own]), "', but looks like '", suggested.take(own), "'."
    )
    columns.add(own, "mislabeled", _status(action, "mislabeled"), reason)

    notes = []
    if len(scores.too_small):
        names = some(sorted(rows.classes.take(scores.too_small).to_pylist()))
        notes.append(
            f"Classes of under {SMALLEST_CLASS} training images are too small to judge labels: {names}."
        )
    if several := np.count_nonzero(rows.live & ~rows.avoid & (rows.label < 0) & (rows.annotation >= 0)):
        notes.append(f"Pictures with several labels get no label score ({several:,} samples).")
    return notes


def _record_outliers(score: np.ndarray, action: Action, columns: AuditColumns) -> list[str]:
    columns.set("outlier_score", pa.array(score, from_pandas=True))
    reason = "Unlike the rest of the dataset."
    columns.add(np.flatnonzero(score > OUTLIER), "outlier", _status(action, "outlier"), reason)
    return (
        [f"Outliers are judged only among {FEWEST_IMAGES} or more distinct images."]
        if np.isnan(score).all()
        else []
    )
