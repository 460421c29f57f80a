"""What is wrong with each caption, from its wording and from the model."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pyarrow as pa

from shardmill.audit.captions import wording
from shardmill.audit.captions.fit import CaptionEvidence, find_bar, measure_fits, scores_of
from shardmill.samples.codes import Column, encode, places

# A text that suits most of its many pictures is a class's name. It is wrong only where it suits not at all.
_TEMPLATE_BAR = 0.5


class Fault(IntEnum):
    NONE = 0
    EMPTY = 1
    FILE_NAME = 2
    BOILERPLATE = 3
    MISFIT = 4


@dataclass(frozen=True)
class Verdicts:
    """An item for each caption. The score is NaN where nothing could judge. What is not `sure` must stay."""

    fault: np.ndarray
    score: np.ndarray
    sure: np.ndarray
    trusts_model: bool


def judge(captions: pa.Array, hashes: Column, labels: Column, evidence: CaptionEvidence | None) -> Verdicts:
    """Each caption comes with its picture's hash and its sample's label."""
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
    bar = find_bar(fits[known])

    # Boilerplate is vague, and so fits any picture a little.
    fit_enough = fits >= np.where(repeats.suspect, bar.usual, bar.fit)[text]
    measured, fitting = (np.bincount(text, marks, len(texts)) for marks in (known, fit_enough))
    has_opinion = (measured > 0) & bar.trusted
    suits = has_opinion & (2 * fitting > measured)
    score = scores_of(fits, np.where(repeats.many & suits, min(bar.fit, _TEMPLATE_BAR), bar.fit)[text])
    boilerplate = worded & (repeats.suspect & ~suits)[text]
    fault[worded & (score > 0.5)] = Fault.MISFIT
    fault[boilerplate] = Fault.BOILERPLATE
    score[~worded | boilerplate] = 1
    sure = np.where(boilerplate, (has_opinion | repeats.sure)[text], ~worded | bar.trusted)
    return Verdicts(fault, score, sure, bar.trusted or not known.any())
