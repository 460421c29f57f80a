"""What a user should know of a split's balance. With `short: error`, a shortfall stops the run."""

from collections.abc import Collection

import numpy as np

from shardmill.errors import InputError
from shardmill.recipe.select import Select
from shardmill.samples.codes import some
from shardmill.select.classes import Classes

# Classes are uneven when the largest is this many times the smallest.
_UNEVEN = 1.2


def too_few(problem: str, fix: str, options: Select) -> str:
    """A note, unless the user asked for an error."""
    if options.short == "error" and options.has_size:
        raise InputError(f"{problem}; {fix}, or set select.short to keep or oversample.")
    return f"{problem}."


def shortfall(classes: Classes, kind: str, split: str, options: Select, unused: Collection[str]) -> list[str]:
    """A class that is `unused` in the whole dataset, as a COCO file's parent category is, has no quota."""
    counts = classes.counts()
    # Samples without a label have a share of the total too.
    shares = np.count_nonzero(counts) + (np.count_nonzero(np.bincount(classes.item)) < classes.items)
    each = options.per_class or (options.total or 0) // shares
    short = [label for label in np.argsort(counts, kind="stable") if counts[label] < each]
    short = [label for label in short if classes.names[label] not in unused]
    if not short:
        return []
    names = some([f"{classes.names[label]} ({counts[label]:,})" for label in short])
    problem = f"In {split}, these {kind} have fewer than {each:,} samples: {names}"
    note = too_few(problem, f"lower select.{'per_class' if options.per_class else 'total'}", options)
    return [f"{note} They {'repeat' if options.short == 'oversample' else 'keep'} all that they have."]


def unevenness(classes: Classes, split: str) -> list[str]:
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


def lost_classes(classes: Classes, repeat: np.ndarray, split: str) -> list[str]:
    lost = np.flatnonzero((classes.counts() > 0) & (classes.counts(repeat) == 0))
    names = some([classes.names[label] for label in lost])
    return [
        f"In {split}, no sample of these classes was selected: {names}. select.per_class keeps each."
    ] * bool(len(lost))
