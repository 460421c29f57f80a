"""What is wrong with each caption, from its wording and from the model."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pyarrow as pa

from shardmill.audit.captions import wording
from shardmill.audit.captions.fit import CaptionEvidence, find_bars, measure_fits, scores_of
from shardmill.samples.codes import Column, encode, places

# A text that suits most of its many pictures is a class's name. It is wrong only where it suits not at all.
_TEMPLATE_BAR = 0.5
# A repeated text that mostly reaches this may be a right one that the model is unsure of.
_SLIGHT_FIT = 1.0


class Fault(IntEnum):
    NONE = 0
    EMPTY = 1
    FILE_NAME = 2
    BOILERPLATE = 3
    MISFIT = 4


@dataclass(frozen=True)
class Verdicts:
    """An item for each caption. The score is NaN where nothing could judge. What is not `sure` must stay.

    `distrusted` marks the captions of a source in which the model can't tell right from wrong.
    """

    fault: np.ndarray
    score: np.ndarray
    sure: np.ndarray
    distrusted: np.ndarray


def judge(
    captions: pa.Array, hashes: Column, labels: Column, source: np.ndarray, evidence: CaptionEvidence | None
) -> Verdicts:
    """Each caption comes with its picture's hash, its sample's label and its source's number."""
    text, texts = encode(captions)
    fault = np.select(
        [wording.are_empty(texts), wording.are_file_names(texts), wording.say_nothing(texts)],
        [Fault.EMPTY, Fault.FILE_NAME, Fault.BOILERPLATE],
        Fault.NONE,
    )[text]
    worded = fault == Fault.NONE
    repeats = wording.find_repeats(texts, text[worded], encode(hashes)[0][worded], encode(labels)[0][worded])
    fits = np.full(len(text), np.nan, np.float32)
    if evidence:
        rows = np.where(worded, places(texts, evidence.texts)[text], -1)
        fits = measure_fits(evidence, places(hashes, evidence.hashes), rows)
    known = ~np.isnan(fits)
    bar, usual, trusted = find_bars(fits, source)

    def mostly(marks: np.ndarray) -> np.ndarray:
        """For each caption, whether most uses of its text that the model can judge have the mark."""
        counted = known & trusted
        return (2 * np.bincount(text, marks & counted) > np.bincount(text, counted))[text]

    # Boilerplate is vague, and so fits any picture a little.
    suspect = worded & repeats.suspect[text]
    suits = mostly(fits >= np.where(suspect, usual, bar))
    score = scores_of(fits, np.where(repeats.many[text] & suits, np.minimum(bar, _TEMPLATE_BAR), bar))
    boilerplate = suspect & ~suits
    fault[worded & (score > 0.5)] = Fault.MISFIT
    fault[boilerplate] = Fault.BOILERPLATE
    score[~worded | boilerplate] = 1
    sure = np.where(boilerplate, repeats.sure[text] | mostly(fits < _SLIGHT_FIT), ~worded | trusted)
    return Verdicts(fault, score, sure, known & ~trusted)
