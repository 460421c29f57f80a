"""Texts as vectors: many captions on the fast engines, or a few phrases exactly."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from shardmill.embed.embedder import Embedder
from shardmill.embed.models.files import locate
from shardmill.embed.models.towers import token_count
from shardmill.embed.text.tokenizer import load_tokenizer
from shardmill.samples.features import FeatureSpec

if TYPE_CHECKING:
    from shardmill.embed.models.networks import Network

# About 700 words. Past that it is an article, and one of its windows would fit any picture.
MOST_WINDOWS = 16
_PHRASES_AT_ONCE = 32


def text_spec(pictures: FeatureSpec) -> FeatureSpec:
    """The text tower that goes with these pictures' vectors. Raises InputError if there is none."""
    return FeatureSpec(pictures.model, token_count(pictures.model), "text", precision=pictures.precision)


def embed_captions(
    embedder: Embedder, captions: Sequence[str], progress: Callable[[int], None]
) -> list[np.ndarray]:
    """For each caption, a row for each of its windows. One that the model can't read has no rows."""
    tokenizer = load_tokenizer(embedder.spec.model, embedder.resolved.revision)

    def windows_of(caption: str) -> list[np.ndarray]:
        windows = tokenizer.windows(tokenizer.encode(caption))
        return windows if len(windows) <= MOST_WINDOWS and tokenizer.knows_language(caption) else []

    ahead, behind = itertools.tee(map(windows_of, captions))
    rows, found = embedder.engine.rows(np.asarray, itertools.chain.from_iterable(ahead)), []
    for windows in behind:
        own = np.array([next(rows) for _ in windows], np.float32).reshape(-1, embedder.resolved.dim)
        found.append(own if np.isfinite(own).all() and own.any(1).all() else own[:0])
        progress(1)
    return found


def embed_phrases(model: str, revision: str, phrases: Sequence[str]) -> np.ndarray:
    """Unit vectors in fp32, with no engine to build first. A long phrase is the mean of its windows."""
    import torch

    tokenizer, network = load_tokenizer(model, revision), _text_network(model, revision)
    windows = [tokenizer.windows(tokenizer.encode(phrase))[:MOST_WINDOWS] for phrase in phrases]
    tokens = torch.from_numpy(np.stack([window for own in windows for window in own]))
    with torch.inference_mode():
        rows = torch.cat([network(batch) for batch in tokens.split(_PHRASES_AT_ONCE)])
        sums = [own.sum(0) for own in torch.nn.functional.normalize(rows).split(list(map(len, windows)))]
        return torch.nn.functional.normalize(torch.stack(sums)).numpy()


@functools.lru_cache(1)
def _text_network(model: str, revision: str) -> "Network":
    from shardmill.embed.models.networks import build_network

    return build_network(locate(model, revision), text_spec(FeatureSpec(model)))
