"""What the latest version could use and a run no longer can, by content, for each source and each split.

An image is usable if it did not fail. Whether the audit or select then kept it makes no difference, unless
the source has ceased to give it a split, or to meet the same `select.where`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError
from shardmill.guard.failures import commonest_failure
from shardmill.guard.sources import SOURCE_COLUMNS, SourceRows, source_rows
from shardmill.samples import where
from shardmill.samples.codes import encode, equals, places
from shardmill.samples.schema import AVOID
from shardmill.sources.splits import UNASSIGNED, split_name
from shardmill.store.versions import OBJECTS, Version

_COLUMNS = ["id", "source", "sha256", "status", "label", "labels", "captions", *SOURCE_COLUMNS]
# Versions of the first release lack it, and Parquet then reads the others.
_MASK = "mask_sha256"
_MOST_SAID = 4
_MOST_MOVED = 0.5


@dataclass(frozen=True)
class Snapshot:
    """A version, or a run on its way to one. Without `objects`, its annotations are not final."""

    recipe: Mapping[str, Any]
    counts: Mapping[str, int]
    samples: pa.Table
    objects: pa.Table | None


def snapshot_of(version: Version | None) -> Snapshot | None:
    """None if there is no version, or it has lost its tables."""
    if version is None:
        return None
    try:
        samples = version.table(columns=[*_COLUMNS, _MASK])
        objects = version.table(OBJECTS, ["id"]) if OBJECTS in version.files else samples.select(["id"])[:0]
    except DamagedError:
        return None
    return Snapshot(version.manifest["recipe"], version.manifest["sources"], samples, objects)


def losses_by_count(before: Mapping[str, int], now: Snapshot) -> list[str]:
    """For a latest version that has lost its table, and is known only by how many samples it listed."""
    usable = ~equals(now.samples["status"], "failed") & ~equals(now.samples["split"], AVOID)
    pairs = [(f"The source {name}", count, now.counts.get(name, count)) for name, count in before.items()]
    if before.keys() == now.counts.keys() or before.keys().isdisjoint(now.counts):
        pairs.append(("The dataset", sum(before.values()), int(usable.sum())))
    limit = now.recipe["max_shrink"]
    return [
        f"{what} shrank from {old:,} samples to {new:,}, by more than max_shrink ({limit:.0%})."
        for what, old, new in pairs
        if old - new > limit * old
    ][:_MOST_SAID]


def losses(before: Snapshot, now: Snapshot) -> list[str]:
    """A sentence for each loss that stops a run."""
    comparison = _Comparison(before, now)
    if comparison.is_other_data():
        return [
            f"{comparison.new_sources[0]} has none of its images, which came from "
            f"{comparison.old_sources[0].location}; if it is another dataset, give it its own name "
            "with --set name=NAME."
        ]
    said = [*comparison.lost_images()] or [*comparison.lost_annotations()]
    return said[:_MOST_SAID] + [f"There are {len(said) - _MOST_SAID:,} more such losses."] * (
        len(said) > _MOST_SAID
    )


@dataclass(frozen=True)
class _Group:
    """A source or a split: which of the old rows it had, and which of the new rows it has."""

    title: str
    old: np.ndarray
    new: np.ndarray
    is_split: bool = False


class _Comparison:
    def __init__(self, before: Snapshot, now: Snapshot) -> None:
        self.before, self.now, self.limit = before, now, now.recipe["max_shrink"]
        self.old_sources, self.new_sources = (
            source_rows(each.samples, each.counts, each.recipe) for each in (before, now)
        )
        self.successors = _successors(self.old_sources, self.new_sources)
        old, new = before.samples, now.samples
        # The same sample's row in the new table, or -1.
        self.row_now = places(old["id"], new["id"])
        self.failed = (
            equals(new["status"], "failed") | equals(new["split"], UNASSIGNED) | self._newly_unwanted()
        )
        codes, hashes = encode(pa.chunked_array([*old["sha256"].chunks, *new["sha256"].chunks], pa.string()))
        self.images, self.old_image, self.new_image = len(hashes), codes[: len(old)], codes[len(old) :].copy()
        self._carry_identities()
        self.had = (self.old_image >= 0) & ~equals(old["status"], "failed") & self._still_asked_for()
        self.has = (self.new_image >= 0) & ~self.failed

    def _newly_unwanted(self) -> np.ndarray:
        """The rows that an unchanged `select.where` left out unread. Only the data can have changed."""
        old, new = (each.recipe["select"].get("where") for each in (self.before, self.now))
        texts = [condition.text for condition in where.conditions(new)] if new and new == old else []
        samples = self.now.samples
        return (places(samples["reason"], texts) >= 0) & np.asarray(samples["sha256"].is_null())

    def _carry_identities(self) -> None:
        """A sample is the image that it was if it was left out unread, or is downloaded at another size."""
        listed = np.flatnonzero((self.row_now >= 0) & (self.old_image >= 0))
        rows = self.row_now[listed]
        same = self.new_image[rows] < 0
        if self.before.recipe["download"]["resize"] != self.now.recipe["download"]["resize"]:
            is_download = pc.match_substring_regex(self.now.samples["source"], "(?i)^https?://")
            same |= np.asarray(is_download.fill_null(False))[rows]
        self.new_image[rows[same]] = self.old_image[listed[same]]

    def _still_asked_for(self) -> np.ndarray:
        """The old rows, but for sources and splits that were taken out of the recipe."""
        asked = np.zeros(len(self.before.samples), bool)
        for old, new in self.successors:
            asked[old.rows] = True
            if new and new.options.get("only") not in (None, old.options.get("only")) and not old.avoided:
                wanted = list(map(split_name, new.options["only"]))
                carved = list(self.before.recipe["splits"]) if "train" in wanted else []
                asked[old.rows] = places(self.before.samples["split"][old.rows], wanted + carved) >= 0
        return asked

    def _among(self, codes: np.ndarray) -> np.ndarray:
        """For each old row, whether its image is one of these."""
        present = np.zeros(self.images + 1, bool)
        present[codes] = True
        return present[self.old_image]

    def is_other_data(self) -> bool:
        own = [
            [each for each in sources if not each.avoided] for sources in (self.old_sources, self.new_sources)
        ]
        moved = {each.place for each in own[0]}.isdisjoint(each.place for each in own[1])
        had = self.had & ~equals(self.before.samples["split"], AVOID)
        return bool(
            moved and had.any() and self.limit < 1 and not self._among(self.new_image[self.has])[had].any()
        )

    def _groups(self) -> Iterator[_Group]:
        old_splits, new_splits = self.before.samples["split"], self.now.samples["split"]
        for old, new in self.successors:
            yield _Group(
                str(new or old), _mask(self.had, old.rows), _mask(self.has, new.rows if new else slice(None))
            )
        for split in pc.unique(old_splits.filter(self.had)).to_pylist():
            if split != AVOID:
                in_old, in_new = equals(old_splits, split), equals(new_splits, split)
                yield _Group(f"The split {split}", self.had & in_old, self.has & in_new, is_split=True)

    def lost_images(self) -> Iterator[str]:
        was_usable = (self.old_image >= 0) & ~equals(self.before.samples["status"], "failed")
        said: list[np.ndarray] = []
        for group in self._groups():
            # An image that moved to another source or split is not lost. One that only has a twin there is.
            elsewhere = np.bincount(self.new_image[self.has & ~group.new], minlength=self.images + 1)
            were_elsewhere = np.bincount(self.old_image[was_usable & ~group.old], minlength=self.images + 1)
            moved = (elsewhere > were_elsewhere)[self.old_image]
            gone = group.old & ~self._among(self.new_image[group.new]) & ~moved
            count, of = int(gone.sum()), int(group.old.sum())
            if group.is_split and not group.new.any() and (count or not self._splits_were_redrawn()):
                why = self._why(gone) if count else "they are in other splits now"
                yield f"{group.title} has none of its {of:,} images left: {why}."
            elif count > self.limit * of:
                if any(np.array_equal(gone, each) for each in said):
                    continue
                said.append(gone)
                yield (
                    f"{group.title} lost {count:,} of its {of:,} usable images, more than max_shrink "
                    f"({self.limit:.0%}): {self._why(gone)}."
                )
            elif group.is_split and self._was_drained(of, left := int(group.new.sum())):
                yield f"{group.title} shrank from {of:,} images to {left:,}: the rest changed splits."

    def _was_drained(self, had: int, left: int) -> bool:
        """Images may move between splits, but not so that one loses most of its size unasked."""
        return bool(had - left > max(self.limit, _MOST_MOVED) * had) and not self._splits_were_redrawn()

    def _splits_were_redrawn(self) -> bool:
        old, new = self.before.recipe, self.now.recipe
        return any(old[key] != new[key] for key in ("splits", "split_seed")) or any(
            now is None or then.options.get("split") != now.options.get("split")
            for then, now in self.successors
        )

    def _why(self, gone: np.ndarray) -> str:
        rows = self.row_now[gone]
        sources = self.before.samples["source"].filter(gone)
        unlisted, failed = rows < 0, (rows >= 0) & self.failed[rows]
        causes = [
            f"{marked.sum():,} {cause}, such as {sources[int(marked.argmax())]}"
            for marked, cause in (
                (unlisted, "are no longer listed"),
                (~unlisted & ~failed, "have other content"),
            )
            if marked.any()
        ]
        if failed.any():
            example = commonest_failure(self.now.samples.select(["source", "reason"]).take(rows[failed]))
            is_error = equals(self.now.samples["status"], "failed")[rows[failed]].all()
            what = "failed" if is_error else "failed or are left out"
            causes.append(f"{failed.sum():,} {what}, such as {example}")
        return "; ".join(causes)

    def lost_annotations(self) -> Iterator[str]:
        if self.before.objects is None or self.now.objects is None:
            return
        # Decisions give labels and copies hand on their captions, so another audit may change some.
        old_audit, new_audit = self.before.recipe["audit"], self.now.recipe["audit"]
        same_audit = all(new_audit.get(key) == value for key, value in old_audit.items())
        still_here = self._among(self.new_image[self.has])
        if same_audit:
            yield from self._lost_classes(still_here)
        old, new = _annotated(self.before), _annotated(self.now)
        for kind in old:
            for group in self._groups() if old[kind].any() else ():
                had = group.old & old[kind] & still_here
                bare = had & ~self._among(self.new_image[self.has & new[kind]])
                count, of = int(bare.sum()), int(had.sum())
                if count and (count == of or (same_audit and count > self.limit * of)):
                    example = self.before.samples["source"][int(bare.argmax())]
                    yield (
                        f"{group.title} lost the {kind} of {count:,} of the {of:,} images that had any, "
                        f"such as {example}; a column or a file may have been renamed."
                    )
                    break

    def _lost_classes(self, still_here: np.ndarray) -> Iterator[str]:
        """Labels also vanish when one word, such as N/A or a folder's name, takes the place of them all."""
        for old, new in self.successors:
            if new and new.options == old.options and self.limit < 1:
                had = pc.count_distinct(
                    self.before.samples["label"].filter(_mask(still_here, old.rows))
                ).as_py()
                has = pc.unique(self.now.samples["label"][new.rows].drop_null()).to_pylist()
                if had > 1 and len(has) == 1:
                    yield f"{new} lost its {had:,} classes: every label is {has[0]!r} now."


def _annotated(snapshot: Snapshot) -> dict[str, np.ndarray]:
    samples = snapshot.samples

    def has_items(name: str) -> np.ndarray:
        return np.asarray(pc.list_value_length(samples[name]).fill_null(0)) > 0

    masks = samples[_MASK] if _MASK in samples.column_names else pa.chunked_array([pa.nulls(len(samples))])
    assert snapshot.objects is not None
    return {
        "objects": places(samples["id"], pc.unique(snapshot.objects["id"])) >= 0,
        "labels": np.asarray(samples["label"].is_valid()) | has_items("labels"),
        "captions": has_items("captions"),
        "masks": np.asarray(masks.is_valid()),
    }


def _mask(marked: np.ndarray, rows: slice) -> np.ndarray:
    mask = np.zeros_like(marked)
    mask[rows] = marked[rows]
    return mask


def _successors(old: list[SourceRows], new: list[SourceRows]) -> list[tuple[SourceRows, SourceRows | None]]:
    """Each old source that is still in the recipe, and what it is now: at the same place, else of its name.

    If none is, the recipe is another one under the same name, and all are compared with the whole of it.
    """
    found: dict[int, SourceRows] = {}
    free = list(new)
    for same in (
        lambda a, b: a.place == b.place and a.name == b.name,
        lambda a, b: a.place == b.place,
        lambda a, b: a.name == b.name and a.avoided == b.avoided,
    ):
        for number, source in enumerate(old):
            if number not in found and (match := next((each for each in free if same(source, each)), None)):
                found[number] = match
                free.remove(match)
    replaced = all(source.avoided for source in found.values())
    return [
        (source, found.get(number))
        for number, source in enumerate(old)
        if number in found or (replaced and not source.avoided)
    ]
