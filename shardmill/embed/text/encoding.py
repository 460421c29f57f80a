"""Texts as vectors: a dataset's captions, and a user's phrases."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from shardmill.embed.embedder import Embedder, load
from shardmill.embed.models.towers import token_count
from shardmill.embed.precision import Resolved, resolve
from shardmill.embed.text.tokenizer import Tokenizer, load_tokenizer
from shardmill.samples.features import FeatureSpec
from shardmill.samples.vectors import unit_rows

# About 700 words. Past that it is an article, and one of its windows would fit any picture.
MOST_WINDOWS = 16


def text_spec(pictures: FeatureSpec) -> FeatureSpec:
    """The text tower that goes with these pictures' vectors. Raises InputError if there is none."""
    return FeatureSpec(pictures.model, token_count(pictures.model), "text", precision=pictures.precision)


def embed_captions(embedder: Embedder, captions: Iterable[str]) -> Iterator[np.ndarray]:
    """For each caption, a row for each of its windows. One that the model can't read has no rows."""
    tokenizer = load_tokenizer(embedder.spec.model, embedder.resolved.revision)

    def windows_of(caption: str) -> list[np.ndarray]:
        windows = tokenizer.windows(tokenizer.encode(caption))
        return windows if len(windows) <= MOST_WINDOWS and tokenizer.knows_language(caption) else []

    ahead, behind = itertools.tee(map(windows_of, captions))
    rows = embedder.engine.rows(np.asarray, itertools.chain.from_iterable(ahead))
    for windows in behind:
        own = np.array([next(rows) for _ in windows], np.float32).reshape(-1, embedder.resolved.dim)
        yield own if np.isfinite(own).all() and own.any(1).all() else own[:0]


def embed_phrases(
    pictures: FeatureSpec, resolved: Resolved, device: str, phrases: Sequence[str]
) -> np.ndarray:
    """Unit vectors to compare with those of `pictures`. A long phrase is the mean of its windows.

    One in a script that the model doesn't know is NaN.
    """
    # The pictures may have been embedded on another kind of machine.
    spec = text_spec(replace(pictures, precision="fp32" if pictures.precision == "fp32" else "auto"))
    tokenizer = load_tokenizer(spec.model, resolved.revision)
    return _phrase_vectors(
        spec, replace(resolved, precision="auto"), device, tokenizer, tuple(phrases)
    ).copy()


@functools.lru_cache(8)
def _phrase_vectors(
    spec: FeatureSpec, stored: Resolved, device: str, tokenizer: Tokenizer, phrases: tuple[str, ...]
) -> np.ndarray:
    """A step asks for the same phrases with each batch."""
    engine = load(spec, resolve(spec, device, stored), device).engine
    windows = [tokenizer.windows(tokenizer.encode(phrase))[:MOST_WINDOWS] for phrase in phrases]
    rows = engine.rows(np.asarray, itertools.chain.from_iterable(windows))
    sums = [unit_rows(np.array([next(rows) for _ in own], np.float32)).sum(0) for own in windows]
    vectors = unit_rows(np.array(sums, np.float32).reshape(len(phrases), stored.dim))
    vectors[[not tokenizer.knows_script(phrase) for phrase in phrases]] = np.nan
    return vectors
