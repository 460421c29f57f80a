"""The select stage."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.recipe.curation import Select
from shardmill.samples.codes import encode, equals, members, replace
from shardmill.samples.schema import with_columns
from shardmill.samples.vectors import unit_rows
from shardmill.select import first, random, representative
from shardmill.select.pool import Pool, Strategy

if TYPE_CHECKING:
    from shardmill.knn import Neighbors

VERSION = 1
INPUT_COLUMNS = [
    *("id", "split", "label", "labels", "status", "reason", "width", "height"),
    *("sharpness", "contrast", "image", "flags", "label_score"),
]
STRATEGIES: dict[str, Strategy] = {
    "first": first.choose,
    "random": random.choose,
    "representative": representative.choose,
}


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
    kept = equals(samples["status"], "kept")
    repeat = kept.astype(np.int32)
    label = encode(samples["label"])[0] + 1
    image = samples["image"].fill_null(0).to_numpy()
    for split in options.apply_to if options.per_class or options.total or options.fraction else []:
        rows = np.flatnonzero(kept & equals(samples["split"], split))
        for own in (rows[part] for part in members(label[rows], label.max() + 1)):
            count = options.per_class or max(
                1, round(len(own) * (options.fraction or options.total / len(rows)))
            )
            if count < len(own):
                lots = np.random.default_rng(options.seed).random(len(own))
                pool = Pool(lots, np.zeros(len(own)), lambda some: unit_rows(features[image[own[some]]]))
                repeat[own] = 0
                repeat[own[STRATEGIES[options.strategy](pool, count)]] = 1
    left = np.flatnonzero(kept & (repeat == 0))
    changed = {
        "status": replace(samples["status"], left, "unselected"),
        "reason": replace(samples["reason"], left, "Its class has enough samples."),
        "repeat": pa.array(repeat),
    }
    return Selection(with_columns(samples, changed), [])
