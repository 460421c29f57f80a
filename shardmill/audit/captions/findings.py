"""From each caption's verdict to its sample's flag, status, reason and scores."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.audit.captions.fit import CaptionEvidence
from shardmill.audit.captions.verdicts import Fault, Verdicts, judge
from shardmill.errors import InputError
from shardmill.samples.codes import Column, combine, encode, equals, numbers, replace, sentence, some, whole
from shardmill.samples.schema import BAD_CAPTION, with_columns

FLAG = "miscaptioned"
CHANGED_COLUMNS = [
    *("status", "reason", "flags", "captions", "tokens"),
    *("caption_score", "caption_scores", "bad_captions"),
]
INPUT_COLUMNS = ["id", "sha256", "source_name", "split", "label", "duplicate_of", *CHANGED_COLUMNS[:5]]
# By Fault.
_FAULTS = pa.array(
    ["", "is empty", "is a file's name or address", "is boilerplate", "does not fit its picture"]
)


class CaptionFindings(NamedTuple):
    """`misfits`: how many captions the model dropped from pictures that stay, and how many those had."""

    samples: pa.Table
    notes: list[str]
    misfits: tuple[int, int]


def audit_captions(
    samples: pa.Table, evidence: CaptionEvidence | None, droppable: np.ndarray, spared: np.ndarray
) -> CaptionFindings:
    """Judge the kept samples. `drop` acts on the `droppable` rows; the `spared` ones keep every caption."""
    count, kept, lists = len(samples), equals(samples["status"], "kept"), whole(samples["captions"])
    owners = np.asarray(lists.value_parent_indices())
    judged = np.flatnonzero(kept[owners])
    owner, captions = owners[judged], lists.flatten().take(judged).fill_null("")
    source, source_names = encode(samples["source_name"].take(owner).fill_null(""))
    found = judge(captions, samples["sha256"].take(owner), samples["label"].take(owner), source, evidence)
    bad = found.fault != Fault.NONE
    goes = bad & found.sure & droppable[owner]
    has, has_bad, going = (np.bincount(owner[marks], minlength=count) for marks in (slice(None), bad, goes))
    # A picture that is dropped keeps its captions, for a reviewer to see and to bring back.
    dropped = (has > 0) & (going == has)
    goes &= ~(dropped | spared)[owner]
    trimmed = np.bincount(owner[goes], minlength=count)
    bare = _unusually_bare(samples, kept, has > 0)

    worst = np.full(count, np.nan, np.float32)
    np.fmax.at(worst, owner, found.score)
    faults = _FAULTS.take(found.fault[bad])
    records = [captions.filter(bad), pa.array(found.score[bad]), sentence("It ", faults, ".")]
    reason = _reasons(samples, has, has_bad, trimmed, dropped, faults)
    columns = {
        "status": replace(samples["status"], np.flatnonzero(dropped), FLAG),
        "reason": replace(reason, np.flatnonzero(bare & _unexplained(samples)), "Has no caption."),
        "flags": _with_flag(whole(samples["flags"]), (has_bad > 0) | bare),
        "caption_score": pa.array(worst, from_pandas=True),
        "caption_scores": _lists(pa.array(found.score[~goes], from_pandas=True), has - trimmed),
        "bad_captions": _lists(pa.StructArray.from_arrays(records, fields=list(BAD_CAPTION)), has_bad),
        **_without(samples, np.flatnonzero(trimmed), owner, goes),
    }
    distrusted = source_names.take(np.unique(source[found.distrusted])).to_pylist()
    notes = _notes(found, evidence is not None, distrusted, int(goes.sum()), int((kept & (has == 0)).sum()))
    misfits = np.count_nonzero(goes & (found.fault == Fault.MISFIT)), has[droppable & ~dropped].sum()
    return CaptionFindings(with_columns(samples, columns), notes, (int(misfits[0]), int(misfits[1])))


def check_misfits(dropped: int, of: int, max_dropped: float) -> None:
    """The backstop counts pictures, and so would miss the loss of most captions from pictures that stay."""
    if dropped > max_dropped * of:
        raise InputError(
            f"The audit would drop {dropped:,} of {of:,} captions for not fitting their picture, more than "
            f"max_dropped ({max_dropped:.0%}), so nothing was published; to keep them and see them in the "
            "report, run with --set audit.captions=flag, or if dropping them is right, with "
            "--set max_dropped=1."
        )


def _unusually_bare(samples: pa.Table, kept: np.ndarray, captioned: np.ndarray) -> np.ndarray:
    """Sources read a blank caption as none. It is a finding where most of its source's split have one."""
    group = combine(*(encode(samples[name])[0] for name in ("source_name", "split")))
    return kept & ~captioned & (2 * np.bincount(group, captioned) > np.bincount(group, kept))[group]


def _unexplained(samples: pa.Table) -> np.ndarray:
    """While a sample stays, its first finding gives its reason."""
    return numbers(pc.list_value_length(samples["flags"])) <= 0


def _reasons(
    samples: pa.Table,
    has: np.ndarray,
    bad: np.ndarray,
    trimmed: np.ndarray,
    dropped: np.ndarray,
    faults: Column,
) -> Column:
    rows = np.flatnonzero(dropped | (trimmed > 0) | ((bad > 0) & _unexplained(samples)))
    first = faults.take((bad.cumsum() - bad)[rows])
    several = sentence(
        bad[rows], " of its ", has[rows], " captions ", pc.if_else(bad[rows] > 1, "are", "is"), " bad"
    )
    text = pc.if_else(
        has[rows] == 1, "Its caption ", sentence(several, pc.if_else(bad[rows] > 1, "; one ", ": it "))
    )
    ending = pc.if_else(trimmed[rows] > 0, sentence("; ", trimmed[rows], " dropped."), ".")
    return replace(samples["reason"], rows, sentence(text, first, ending))


def _lists(values: pa.Array, lengths: np.ndarray) -> pa.Array:
    """Null where there is none."""
    offsets = pa.array(np.r_[0, lengths.cumsum()], pa.int32())
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array(lengths == 0))


def _with_flag(flags: pa.Array, flagged: np.ndarray) -> Column:
    rows = np.flatnonzero(flagged)
    return replace(
        flags, rows, pa.array([[*(own or ()), FLAG] for own in flags.take(rows).to_pylist()], flags.type)
    )


def _without(samples: pa.Table, rows: np.ndarray, owner: np.ndarray, goes: np.ndarray) -> dict[str, Column]:
    """The captions and their tokens, without those that go."""
    columns = {}
    for name in ("captions", "tokens"):
        lists = zip(np.searchsorted(owner, rows).tolist(), samples[name].take(rows).to_pylist(), strict=True)
        left = [own and [each for at, each in enumerate(own, start) if not goes[at]] for start, own in lists]
        columns[name] = replace(samples[name], rows, pa.array(left, samples[name].type))
    return columns


def _notes(
    found: Verdicts, has_model: bool, distrusted: list[str], trimmed: int, uncaptioned: int
) -> list[str]:
    if not len(found.fault):
        return ["audit.captions had nothing to check: no sample has a caption."]
    bad, notes = found.fault != Fault.NONE, []
    if trimmed:
        notes.append(f"{trimmed:,} bad captions were dropped from pictures that stay; bad_captions has them.")
    if distrusted:
        notes.append(
            f"The captions of {some(distrusted)} fit their pictures hardly better than captions of other "
            "things do, so none was dropped for its fit. Check that they belong to these pictures, or name "
            "another audit.caption_model."
        )
    if unsure := np.count_nonzero(bad & ~found.sure & (found.fault == Fault.BOILERPLATE)):
        notes.append(
            f"{unsure:,} repeated captions may be boilerplate, or may be right: flagged, not dropped."
        )
    if has_model and (unread := np.count_nonzero(np.isnan(found.score))):
        notes.append(
            f"{unread:,} captions stay without a score: the model doesn't know their language or words, "
            "or they run to pages. For other languages, name a multilingual audit.caption_model."
        )
    if uncaptioned:
        notes.append(f"{uncaptioned:,} samples have no caption, and stay; select.where can leave them out.")
    return notes
