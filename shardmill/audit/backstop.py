"""The limit on what the audit may drop. Past it, a check is likelier to be wrong than the data."""

from typing import TypedDict

import numpy as np
import pyarrow as pa

from shardmill.errors import InputError
from shardmill.samples.codes import encode, equals, numbers, places
from shardmill.samples.schema import AVOID, TRAIN

# For each status that the audit gives: its words, and its setting.
_CHECKS = {
    "duplicate": ("duplicates", "duplicates"),
    "filtered": ("placeholders", "duplicates"),
    "leak": ("leaks", "leaks"),
    "lookalike": ("look-alikes", "lookalikes"),
    "mislabeled": ("wrong labels", "labels"),
    "outlier": ("outliers", "outliers"),
    "miscaptioned": ("wrongly captioned", "captions"),
}


class Loss(TypedDict):
    """What a split lost, in distinct files."""

    split: str
    images: int
    left: int
    identical: int  # dropped for the same file in another split
    dropped: dict[str, int]  # by status, the identical ones included


def count_losses(before: pa.Table, after: pa.Table) -> list[Loss]:
    """From the table that the audit was given and the one that it returned."""
    image, kept = numbers(before["image"]), equals(after["status"], "kept")
    judged = equals(before["status"], "kept") & ~equals(before["split"], AVOID) & (image >= 0)
    split, names = encode(before["split"].fill_null(TRAIN))
    losses = []
    for code in np.unique(split[judged & ~kept]):
        own = np.flatnonzero(judged & (split == code))
        left = np.unique(image[own[kept[own]]])
        gone = own[~np.isin(image[own], left)]
        # A file's repeats name its first row, which has the status that counts.
        match = places(after["duplicate_of"].take(gone), after["id"])
        identical = (match >= 0) & (image[match] == image[gone])
        order = np.argsort(identical, kind="stable")
        firsts = order[np.unique(image[gone[order]], return_index=True)[1]]
        counts = after["status"].take(gone[firsts]).combine_chunks().value_counts().to_pylist()
        losses.append(
            Loss(
                split=names[code].as_py(),
                images=len(left) + len(firsts),
                left=len(left),
                identical=int(identical[firsts].sum()),
                dropped={count["values"]: count["counts"] for count in counts},
            )
        )
    return losses


def check_losses(losses: list[Loss], max_dropped: float) -> None:
    for loss in losses:
        judged = loss["images"] - loss["identical"]
        if loss["left"] and judged - loss["left"] <= max_dropped * judged:
            continue
        statuses = sorted(loss["dropped"], key=lambda status: -loss["dropped"][status])
        found = ", ".join(f"{loss['dropped'][status]:,} as {_CHECKS[status][0]}" for status in statuses)
        flag = f"--set audit.{_CHECKS[statuses[0]][1]}=flag"
        if not loss["left"]:
            raise InputError(
                f"The audit would leave the split {loss['split']} empty (dropping {found}), so nothing was "
                f"published; to keep those images and see them in the report, run with {flag}."
            )
        raise InputError(
            f"The audit would drop {loss['images'] - loss['left']:,} of the {loss['images']:,} distinct "
            f"images of the split {loss['split']} ({found}), more than max_dropped ({max_dropped:.0%}), so "
            f"nothing was published; to keep them and see them in the report, run with {flag}, or if "
            "dropping them is right, with --set max_dropped=1."
        )
