"""What a listing holds, in one line."""

from collections.abc import Iterable

import pyarrow.compute as pc

from shardmill.samples.codes import some
from shardmill.samples.masks import MASK_FILE
from shardmill.samples.schema import AVOID
from shardmill.sources.listing import Listing
from shardmill.sources.result import counted
from shardmill.sources.splits import UNASSIGNED


def describe(listing: Listing, kinds: Iterable[str]) -> str:
    """Such as `a voc source: 6 images (4 train, 2 val), 2 classes (cat, dog), 9 objects`."""
    samples = listing.samples
    counts = {pair["values"]: pair["counts"] for pair in pc.value_counts(samples["split"]).to_pylist()}
    counts.pop(AVOID, None)
    splits = [f"{count:,} {'left out' if split == UNASSIGNED else split}" for split, count in counts.items()]
    parts = [f"{counted(sum(counts.values()), 'image')} ({some(splits)})"]
    parts.append(
        f"{counted(len(listing.classes), 'class')} ({some(listing.classes, 5)})"
        if listing.classes
        else "no classes"
    )
    annotations = {
        "object": len(listing.objects),
        "mask": len(samples) - samples[MASK_FILE].null_count if MASK_FILE in samples.column_names else 0,
        "caption": pc.sum(pc.list_value_length(samples["captions"])).as_py(),
    }
    parts += [counted(count, noun) for noun, count in annotations.items() if count]
    return f"a {' and '.join(dict.fromkeys(kinds))} source: {', '.join(parts)}"
