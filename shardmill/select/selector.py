"""The select stage: `where`, the filters, then each split's balance."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.knn import Neighbors
from shardmill.recipe.select import Select
from shardmill.samples.codes import Column, encode, equals, numbers, places, replace, some
from shardmill.samples.evaluation import is_for_evaluation
from shardmill.samples.schema import AVOID, COLUMNS, TRAIN, conform, with_columns
from shardmill.select.classes import Classes
from shardmill.select.conditions import unmet_conditions
from shardmill.select.filters import failures
from shardmill.select.notes import too_few, unevenness
from shardmill.select.split import Candidates, Features, choose_in_split

VERSION = 6
# It also reads the columns that its options name.
INPUT_COLUMNS = [
    *("id", "split", "label", "labels", "status", "reason", "flags", "decision"),
    *("width", "height", "sharpness", "contrast", "outlier_score", "image"),
]


class Selection(NamedTuple):
    samples: pa.Table
    notes: list[str]


def select(
    samples: pa.Table,
    features: np.ndarray | None,
    classes: list[str],
    options: Select,
    undecided: pa.Table | None = None,
    graph: Neighbors | None = None,
) -> Selection:
    """Set the status, reason, repeat count and cluster of the samples that are still kept.

    `undecided` is the same table before a reviewer's decisions, and `graph` has each image's neighbours.
    """
    schema = pa.schema(map(COLUMNS.field, INPUT_COLUMNS))
    samples = conform(samples, schema)
    undecided = samples if undecided is None else conform(undecided, schema)
    split = samples["split"].fill_null(TRAIN)
    kept, was_kept = (equals(table["status"], "kept") for table in (samples, undecided))
    labelled = np.asarray(samples["label"].is_valid()) | (
        numbers(pc.list_value_length(samples["labels"])) > 0
    )
    splits = encode(split)[1].to_pylist()
    held_out, apply_to = places(split, list(filter(is_for_evaluation, splits))) >= 0, options.apply_to
    if options.strategy == "novel" and apply_to == [TRAIN]:
        # The pool is where the unlabelled samples are, whatever its split is called.
        apply_to = encode(split.filter(kept & ~labelled & ~held_out))[1].to_pylist() or apply_to
    applies = places(split, [*options.apply_to, *apply_to]) >= 0
    reviewed = np.asarray(samples["decision"].is_valid())
    status, reason = samples["status"], samples["reason"]
    # The rows that each setting left out.
    causes = {"audit.decisions": equals(samples["decision"], "drop")}
    notes = []

    def drop(rows: np.ndarray, verdict: str, why: Column | str) -> None:
        nonlocal status, reason
        why, rows = why if isinstance(why, str) else why.filter(kept[rows]), rows[kept[rows]]
        status, reason = replace(status, rows, verdict), replace(reason, rows, why)
        kept[rows] = False

    avoided = equals(split, AVOID)
    drop(np.flatnonzero(avoided), "filtered", "Listed in audit.avoid, so only compared against.")
    for rows, condition in unmet_conditions(samples, (kept | was_kept) & ~avoided, options):
        if overruled := np.count_nonzero(kept[rows] & reviewed[rows]):
            notes.append(f"select.where leaves out {overruled:,} that audit.decisions keeps: {condition}")
        drop(rows, "filtered", condition)
        was_kept[rows] = False
        # A condition on the sources' own columns has acted before.
        causes[f"select.where ({condition})"] = equals(reason, condition)
    causes["select.filters"] = np.zeros(len(samples), bool)
    for rows, why in failures(samples, (kept | was_kept) & applies, options.filters):
        was_kept[rows] = False
        why, rows = why if isinstance(why, str) else why.filter(~reviewed[rows]), rows[~reviewed[rows]]
        drop(rows, "filtered", why)
        causes["select.filters"][rows] = True
    if spared := sum(
        len(rows) for rows, _ in failures(samples, kept & ~applies & ~reviewed, options.filters)
    ):
        notes.append(f"Outside select.apply_to, samples that fail the filters stay ({spared:,} of them).")
    _refuse_empty_splits(split, kept, causes)

    repeat, cluster = kept.astype(np.int32), np.full(len(samples), -1, np.int32)
    known = kept & labelled & ~held_out
    for name in dict.fromkeys(apply_to):
        own = equals(split, name)
        if options.strategy == "novel" and (kept & own & ~labelled).any():
            if staying := np.count_nonzero(kept & own & labelled):
                notes.append(
                    f"novel picks among the unlabelled samples of {name}; the others stay ({staying:,})."
                )
            own = own & ~labelled
        rows = np.flatnonzero(kept & own)
        if name not in splits:
            notes += [
                f"select.apply_to names '{name}', but the splits are: {some(splits)}."
            ] * options.has_size
        elif not len(rows):
            notes.append(too_few(f"No sample of {name} is left", "loosen the audit", options))
        elif not options.has_size:
            notes += unevenness(Classes.of(samples.select(["label", "labels"]).take(rows), classes), name)
        else:
            clustered = np.flatnonzero(own & (kept | was_kept | (numbers(samples["image"]) >= 0)))
            candidates = Candidates(samples, rows), Candidates(undecided, np.flatnonzero(was_kept & own))
            around = Features(features, graph, np.flatnonzero(known & ~own))
            choice = choose_in_split(name, *candidates, clustered, around, classes, options)
            repeat[rows] = choice.repeat
            if choice.cluster is not None:
                cluster[clustered] = choice.cluster
            notes += choice.notes
            drop(rows[choice.repeat == 0], "unselected", _why_unselected(options))
    columns = {
        "status": status,
        "reason": reason,
        "repeat": repeat,
        "cluster": pa.array(cluster, mask=cluster < 0),
    }
    return Selection(with_columns(samples, columns), notes)


def _refuse_empty_splits(split: Column, kept: np.ndarray, causes: dict[str, np.ndarray]) -> None:
    codes, names = encode(split)
    for code in np.flatnonzero(np.bincount(codes[kept], minlength=len(names)) == 0):
        counts = {setting: np.count_nonzero(rows & (codes == code)) for setting, rows in causes.items()}
        if blamed := [f"{setting} leaves out {count:,}" for setting, count in counts.items() if count]:
            raise InputError(
                f"No sample of the split {names[code]} would be left: {', and '.join(blamed)}; "
                "loosen that, or take the split out of the sources."
            )


def _why_unselected(options: Select) -> str:
    size = next(name for name in ("per_class", "total", "fraction") if getattr(options, name))
    among = f"Not among the highest by {options.by}," if options.by else "Not needed"
    among = "Not among the most novel," if options.strategy == "novel" else among
    balanced = f", balanced by {options.balance_by}" if options.balance_by else ""
    return f"{among} for select.{size} of {getattr(options, size):,}{balanced}."
