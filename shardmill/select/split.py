"""One split's choice: its strata, the strategy's picks, and what decisions change in them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.knn import Neighbors
from shardmill.recipe.select import Select
from shardmill.samples.blocks import copy_rows
from shardmill.samples.codes import equals, numbers, places, whole
from shardmill.samples.vectors import unit_rows
from shardmill.select import representative
from shardmill.select.balance import balance
from shardmill.select.classes import Classes
from shardmill.select.clusters import find_clusters, rarity
from shardmill.select.conditions import score_ranks
from shardmill.select.groups import groups_of
from shardmill.select.notes import lost_classes, shortfall, too_few
from shardmill.select.novel import novelty
from shardmill.select.pool import Pool, Strategy, VectorsOf, by_priority, random_priorities

# On a fixed camera's pictures all are look-alikes, which says nothing against any.
_FAULTS = ["duplicate", "leak", "mislabeled", "miscaptioned", "outlier"]
_MOST_CLUSTERS = 64


class Candidates(NamedTuple):
    samples: pa.Table
    rows: np.ndarray


class Features(NamedTuple):
    """Each image's vector and neighbours, and the rows that `novel` keeps away from."""

    vectors: np.ndarray | None
    graph: Neighbors | None
    labelled: np.ndarray


class Choice(NamedTuple):
    """`repeat` is for the candidates. `cluster`, if there are clusters, is for the rows in `clustered`."""

    repeat: np.ndarray
    cluster: np.ndarray | None
    notes: list[str]


def choose_in_split(
    name: str,
    now: Candidates,
    undecided: Candidates,
    clustered: np.ndarray,
    features: Features,
    classes: list[str],
    options: Select,
) -> Choice:
    """The strategy picks as if there were no decisions, so that each decision then moves one pick."""
    # Under `novel`, a decision is a label that the next picks should know of.
    undecided = undecided if len(undecided.rows) and options.strategy != "novel" else now
    if options.balance_by and options.fraction:
        total = max(1, round(options.fraction * len(now.rows)))
        options = options.model_copy(update={"fraction": None, "total": total})
    vectors = _vectors(now.samples, features.vectors)
    labels, earlier_labels = (_labels(one, classes) for one in (now, undecided))
    strata, earlier_strata, kind, cluster, notes = labels, earlier_labels, "classes", None, []
    weight = np.ones(len(undecided.rows))
    if options.per_class and not (len(labels.item) or options.clusters or options.balance_by):
        among = " where novel picks" * (options.strategy == "novel")
        raise InputError(
            f"select.per_class needs labels, and {name} has none{among}; use select.total or "
            "select.fraction, or set select.balance_by."
        )
    if options.strategy == "top" and not options.per_class:
        strata = Classes.none(len(now.rows))
    if options.balance_by and not options.balances_by("cluster"):
        strata, kind = groups_of(*now, options), f"values of {options.balance_by}"
        notes += ["select.clusters does nothing beside select.balance_by."] * bool(options.clusters)
        earlier_strata = strata if undecided is now else groups_of(*undecided, options)
        if not len(strata.item):
            raise InputError(
                f"select.balance_by is {options.balance_by!r}, which no sample of {name} has a value for; "
                "name another column."
            )
    elif len(earlier_labels.item) and not options.balance_by:
        notes += [f"select.clusters does nothing in {name}, which has labels."] * bool(options.clusters)
    elif options.needs_features:
        # Whatever the seed, so that each seed sees the same kinds.
        fitted, others = (_pool(one, vectors, 0) for one in (undecided, Candidates(now.samples, clustered)))
        fitted = replace(fitted, weight=rarity(fitted))
        size = options.total or round((options.fraction or 1) * len(fitted))
        count = options.clusters or max(1, min(round(2 * size**0.5), size // 2, _MOST_CLUSTERS))
        cluster = find_clusters(fitted, others, min(count, len(fitted)), exactly=bool(options.clusters))
        if options.clusters or options.balance_by:
            kind = "clusters"
            strata, earlier_strata = (
                Classes.numbered(cluster[np.searchsorted(clustered, one.rows)], cluster.max() + 1)
                for one in (now, undecided)
            )
        elif options.total:
            weight = fitted.weight
    # A rare word is meant to fall short.
    if len(strata.item) and (kind != "clusters" or options.per_class) and not options.balances_by("captions"):
        unused = _unused(now.samples, classes) if strata is labels else set()
        notes += shortfall(strata, kind, name, options, unused)

    pool = _pool(now, vectors, options.seed)
    # Each key breaks the ties of the next.
    keys = [now.rows if options.strategy == "first" else pool.priority]
    decision = now.samples["decision"].take(now.rows)
    if options.strategy == "top":
        keys.append(score_ranks(now.samples, now.rows, options))
    elif options.strategy in ("representative", "novel"):
        choose: Strategy = representative.choose
        if options.strategy == "novel":
            choose = novelty(now.samples, now.rows, features.labelled, vectors, features.graph)
        earlier = replace(_pool(undecided, vectors, options.seed), weight=weight)
        picked = np.zeros(len(now.samples), np.int32)
        picked[earlier.rows] = balance(earlier, earlier_strata, options, choose)
        keys += [pool.suspect, -picked[now.rows]]
    kept = equals(decision, "keep")
    keys += [~equals(decision, "relabel")] * (options.strategy != "top") + [~kept]
    pool = replace(pool, priority=np.argsort(np.lexsort(keys)))
    repeat = balance(pool, strata, options, by_priority)

    if beyond := np.count_nonzero(kept & (repeat == 0)):
        notes.append(f"audit.decisions keeps {beyond:,} more of {name} than select asks for.")
    repeat = np.maximum(repeat, kept)
    if options.total and repeat.sum() < options.total:
        problem = f"select.total is {options.total:,}, but {name} has only {len(pool):,} samples left"
        notes.append(too_few(problem, "lower select.total", options))
    return Choice(repeat, cluster, notes + lost_classes(labels, repeat, name))


def _unused(samples: pa.Table, classes: list[str]) -> set[str]:
    shown = samples["label"], pc.list_flatten(samples["labels"])
    return set(classes).difference(*(pc.unique(column).to_pylist() for column in shown))


def _labels(candidates: Candidates, classes: list[str]) -> Classes:
    return Classes.of(candidates.samples.select(["label", "labels"]).take(candidates.rows), classes)


def _pool(candidates: Candidates, vectors: VectorsOf, seed: int) -> Pool:
    table = candidates.samples.select(["id", "flags"]).take(candidates.rows)
    flags, suspect = whole(table["flags"]), np.zeros(len(table), bool)
    suspect[np.asarray(pc.list_parent_indices(flags))[places(pc.list_flatten(flags), _FAULTS) >= 0]] = True
    return Pool(candidates.rows, random_priorities(table["id"], seed), suspect, np.ones(len(table)), vectors)


def _vectors(samples: pa.Table, features: np.ndarray | None) -> VectorsOf:
    """Each row's features at length 1, and zeros where it has none."""
    image = numbers(samples["image"])

    def read(rows: np.ndarray) -> np.ndarray:
        if features is None:
            return np.zeros((len(rows), 1), np.float32)
        vectors = copy_rows(features, np.maximum(image[rows], 0)).astype(np.float32, copy=False)
        # A user's own vectors may be too large or too small to square.
        vectors *= (image[rows] >= 0)[:, None] / np.maximum(np.abs(vectors).max(1, keepdims=True), 1e-35)
        return unit_rows(vectors)

    return read
