"""How a caption ranks for its picture among captions of other things, and where a wrong one begins.

A fit is a caption's cosine to its picture, in standard deviations above the cosines of the reference
captions. So a caption of something else has a fit near 0 with any model, and however alike a dataset's own
captions are, they never count against each other.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.samples.blocks import blocks, in_threads
from shardmill.samples.vectors import unit_rows

_PAIRS_AT_ONCE = 4096
# About the best of the reference captions. A caption that beats them all is never wrong.
_HIGHEST_BAR = 2.7
# Right captions under the bar, for each wrong caption in the dataset.
_FALSE_ALARMS = 0.05
_LEAST_SPREAD = 0.8
_WRONG_SHARES = (0.002, 0.85)
# Unless the right captions typically reach this, the model doesn't know the pictures. Where most captions
# seem wrong, the best of the rest must be beyond what chance gives.
_CLEAR_FIT, _BEYOND_CHANCE = 2.0, 3.5
# A long caption goes on about light, mood and framing, which fits any picture about this well, and at best.
_VAGUE_FIT, _BEST_VAGUE_FIT = 2.0, 3.0


@dataclass(frozen=True)
class CaptionEvidence:
    """`pictures` reads rows of `hashes`. `text_vectors` reads rows of `texts`, of `windows` vectors each."""

    hashes: pa.ChunkedArray
    pictures: Callable[[np.ndarray], np.ndarray]
    texts: pa.ChunkedArray
    windows: np.ndarray  # 0 for a text that the model can't read
    text_vectors: Callable[[np.ndarray], np.ndarray]
    references: np.ndarray  # rows of `texts`


class Bar(NamedTuple):
    """A caption is wrong under `fit`, and right ones are usually over `usual`.

    Without `trusted`, a low fit may as well be the model's fault.
    """

    fit: float = 0.0
    usual: float = 0.0
    trusted: bool = False


def measure_fits(evidence: CaptionEvidence, picture: np.ndarray, text: np.ndarray) -> np.ndarray:
    """For rows of `hashes` and of `texts`; NaN without both vectors.

    A long caption's best window counts. Unless it clearly fits, one after the first is taken to be vague.
    """
    fits, windows = np.full(len(text), np.nan, np.float32), evidence.windows
    readable = evidence.references[windows[evidence.references] > 0]
    if len(readable) < 2:
        return fits
    references = unit_rows(evidence.text_vectors(readable))
    pairs = np.flatnonzero((picture >= 0) & (text >= 0) & (windows[text] > 0))

    def measure(block: slice) -> None:
        own = pairs[block]
        rows, places = np.unique(picture[own], return_inverse=True)
        pictures, counts = unit_rows(evidence.pictures(rows)), windows[text[own]]
        others, places, firsts = pictures @ references.T, places.repeat(counts), counts.cumsum() - counts
        cosines = np.vecdot(unit_rows(evidence.text_vectors(text[own])), pictures[places])
        each = (cosines - others.mean(1)[places]) / np.maximum(others.std(1), 1e-6)[places]
        vague = each < _BEST_VAGUE_FIT
        vague[firsts] = False
        fits[own] = np.maximum.reduceat(each - _VAGUE_FIT * vague, firsts)

    in_threads(measure, blocks(len(pairs), _PAIRS_AT_ONCE))
    return fits


def find_bars(fits: np.ndarray, source: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The fields of each caption's `Bar`. A source has its own, as the model knows some pictures better."""
    known = ~np.isnan(fits)
    bars = [_find_bar(fits[known & (source == number)]) for number in range(source.max(initial=0) + 1)]
    fit, usual, trusted = (np.array(field)[source] for field in zip(*bars, strict=True))
    return fit, usual, trusted


def _find_bar(fits: np.ndarray) -> Bar:
    """The highest bar under which nearly all are wrong. A clean dataset or a weak model gets a low one."""
    if not len(fits):
        return Bar()
    # Half of the wrong captions fit worse than the average reference, and nearly no right one does.
    wrong = float(np.clip(2 * np.mean(fits < 0), *_WRONG_SHARES))
    low, middle, high = np.quantile(fits, wrong + (1 - wrong) * np.array([0.16, 0.5, 0.84])).tolist()
    # Wrong captions can stretch the lower side, and detailed ones the upper.
    right = NormalDist(middle, max(min(middle - low, high - middle), _LEAST_SPREAD))
    if middle < max(_BEYOND_CHANCE if wrong > 0.5 else _CLEAR_FIT, _CLEAR_FIT * right.stdev):
        return Bar()
    bar = right.inv_cdf(_FALSE_ALARMS * min(wrong / (1 - wrong), 1))
    return Bar(min(bar, _HIGHEST_BAR), min(max(bar, middle - right.stdev), _HIGHEST_BAR), trusted=True)


def scores_of(fits: np.ndarray, bars: np.ndarray) -> np.ndarray:
    """From 0 to 1, and over 0.5 under the bar."""
    return (0.5 + 0.5 * np.tanh((bars - fits) / 2)).astype(np.float32)
