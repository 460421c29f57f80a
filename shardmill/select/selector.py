"""The select stage: filters, then each split's balance, and what a user should know of it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.select import Select
from shardmill.samples.blocks import copy_rows, in_threads
from shardmill.samples.codes import KEPT_BY_REVIEW, Column, encode, equals, numbers, replace, some
from shardmill.samples.schema import SELECTED, TRAIN, conform, with_columns
from shardmill.samples.vectors import Space, unit_rows
from shardmill.select.balance import balance
from shardmill.select.classes import Classes
from shardmill.select.doubt import doubts
from shardmill.select.filters import failures
from shardmill.select.kmeans import clusters, natural_count
from shardmill.select.pool import Pool, draw_lots

if TYPE_CHECKING:
    from shardmill.knn import Neighbors

VERSION = 3
INPUT_COLUMNS = [
    *("id", "split", "label", "labels", "status", "reason", "flags"),
    *("width", "height", "sharpness", "contrast", "image"),
]

# Classes are uneven when the largest is this many times the smallest.
_UNEVEN = 1.2
_MOST_CLUSTERS = 256


class Selection(NamedTuple):
    samples: pa.Table
    notes: list[str]


def select(
    samples: pa.Table,
    features: np.ndarray | None,
    graph: "Neighbors | None",
    classes: list[str],
    options: Select,
) -> Selection:
    """Set the status, reason and repeat count of the samples that the audit left."""
    split = samples["split"].fill_null(TRAIN)
    kept = equals(samples["status"], "kept")
    applies = pc.is_in(split, pa.array(options.apply_to, pa.string())).to_numpy()
    reviewed = pc.starts_with(samples["reason"], KEPT_BY_REVIEW).fill_null(False).to_numpy()
    status, reason = samples["status"], samples["reason"]
    notes = []

    def drop(rows: np.ndarray, verdict: str, why: Column | str) -> None:
        nonlocal status, reason
        status, reason = replace(status, rows, verdict), replace(reason, rows, why)
        kept[rows] = False

    for rows, why in failures(samples, kept & applies & ~reviewed, options.filters):
        drop(rows, "filtered", why)
    if spared := sum(
        len(rows) for rows, _ in failures(samples, kept & ~applies & ~reviewed, options.filters)
    ):
        notes.append(f"Outside select.apply_to, samples that fail the filters stay ({spared:,} of them).")

    repeat = kept.astype(np.int32)
    splits = encode(split)[1].to_pylist()
    for name in dict.fromkeys(options.apply_to):
        rows = np.flatnonzero(kept & equals(split, name))
        if name not in splits and options.has_size:
            notes.append(f"select.apply_to names '{name}', but the splits are: {some(splits)}.")
        if not len(rows):
            if name in splits:
                notes.append(
                    _too_few(f"No sample of {name} is left", "loosen the audit or the filters", options)
                )
            continue
        known = Classes.of(samples.select(["label", "labels"]).take(rows), classes)
        if not options.has_size:
            notes += _unevenness(known, name)
            continue
        pool = _pool(samples, rows, features, graph, reviewed[rows], options)
        if len(known.item):
            notes += _shortfall(known, "classes", name, options)
            if options.clusters:
                notes.append(f"select.clusters does nothing in {name}, which has labels.")
        else:
            known = _clustered(_unwhitened(pool, samples, features), name, options)
            notes += _shortfall(known, "clusters", name, options) if options.per_class else []
        repeat[rows] = balance(pool, known, options)
        if options.total and repeat[rows].sum() < options.total:
            problem = f"select.total is {options.total:,}, but {name} has only {len(rows):,} samples left"
            notes.append(_too_few(problem, "lower select.total", options))
        drop(rows[repeat[rows] == 0], "unselected", _why_unselected(options))
    samples = with_columns(samples, {"status": status, "reason": reason, "repeat": pa.array(repeat)})
    return Selection(conform(samples, SELECTED), notes)


def _pool(
    samples: pa.Table,
    rows: np.ndarray,
    features: np.ndarray | None,
    graph: "Neighbors | None",
    reviewed: np.ndarray,
    options: Select,
) -> Pool:
    candidates = samples.select(["id", "label", "flags", "image"]).take(rows)
    doubt = doubts(candidates, graph if options.needs_features else None, reviewed)
    vectors = _vectors(samples, rows, features if options.needs_features else None)
    return Pool(rows, draw_lots(candidates["id"], options.seed), doubt, vectors)


def _vectors(
    samples: pa.Table, rows: np.ndarray, features: np.ndarray | None
) -> Callable[[np.ndarray], np.ndarray]:
    """A sample without features lies at the centre, where it is near nothing."""
    image = numbers(samples["image"])
    described = image[rows][image[rows] >= 0]
    if features is None or not len(described):
        return lambda some: np.zeros((len(some), 1), np.float32)
    space = Space(features, described)
    return lambda some: space.take(image[some]) * (image[some, None] >= 0)


def _unwhitened(pool: Pool, samples: pa.Table, features: np.ndarray | None) -> Pool:
    """Centring and whitening would blow the commonest kind up into many clusters."""
    if features is None:
        return pool
    image = numbers(samples["image"], 0)
    return Pool(
        pool.rows,
        pool.lots,
        pool.doubt,
        lambda some: unit_rows(copy_rows(features, image[some]).astype(np.float32)),
    )


def _clustered(pool: Pool, split: str, options: Select) -> Classes:
    """Clusters in place of classes."""
    if options.per_class and not options.clusters:
        raise InputError(
            f"select.per_class needs labels, and {split} has none; use select.total or select.fraction, "
            "or set select.clusters."
        )
    size = options.total or round((options.fraction or 1) * len(pool))
    count = min(options.clusters or min(round(2 * size**0.5), size // 2, _MOST_CLUSTERS), len(pool))
    cluster = np.zeros(len(pool), np.int64)
    if options.needs_features and count > 1:
        (cluster,) = in_threads(
            lambda most: clusters(pool, most if options.clusters else natural_count(pool, most)), [count]
        )
    found, cluster = np.unique(cluster, return_inverse=True)
    return Classes(list(map(str, found)), len(pool), np.arange(len(pool)), cluster)


def _too_few(problem: str, fix: str, options: Select) -> str:
    """A note, unless the user asked for an error."""
    if options.short == "error" and options.has_size:
        raise InputError(f"{problem}; {fix}, or set select.short to keep or oversample.")
    return f"{problem}."


def _shortfall(classes: Classes, kind: str, split: str, options: Select) -> list[str]:
    counts = classes.counts()
    # Samples without a label have a share of the total too.
    shares = np.count_nonzero(counts) + (np.count_nonzero(np.bincount(classes.item)) < classes.items)
    each = options.per_class or (options.total or 0) // shares
    short = [label for label in np.argsort(counts, kind="stable") if counts[label] < each]
    if not short:
        return []
    names = some([f"{classes.names[label]} ({counts[label]:,})" for label in short])
    problem = f"In {split}, these {kind} have fewer than {each:,} samples: {names}"
    note = _too_few(problem, f"lower select.{'per_class' if options.per_class else 'total'}", options)
    return [f"{note} They {'repeat' if options.short == 'oversample' else 'keep'} all that they have."]


def _unevenness(classes: Classes, split: str) -> list[str]:
    counts = classes.counts()
    present = np.flatnonzero(counts)
    if len(present) < 2 or counts.max() < _UNEVEN * counts[present].min():
        return []
    fewest, most = present[counts[present].argmin()], counts.argmax()
    return [
        f"Classes in {split} are uneven, from {counts[fewest]:,} ({classes.names[fewest]}) "
        f"to {counts[most]:,} ({classes.names[most]}). "
        f"To balance them: --set select.per_class={counts[fewest]}"
    ]


def _why_unselected(options: Select) -> str:
    size = next(name for name in ("per_class", "total", "fraction") if getattr(options, name))
    return f"Not needed for select.{size} of {getattr(options, size):,}."
