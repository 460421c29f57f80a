"""The words and phrases of captions. A sample counts toward its rarest, so only common ones meet a cap."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.blocks import blocks
from shardmill.samples.codes import Column, encode, whole
from shardmill.select.classes import Classes

# Scripts without spaces are cut into characters, and their words come back as phrases.
_UNSPACED = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])"
# A product code or a file's number would make every caption rare.
_WITH_DIGITS = r"[\pL\pM]*\pN[\pL\pM\pN]*"
_BETWEEN_WORDS = r"[^\pL\pM]+"
# Two words are a phrase when they stand together so often, and so many times more than by chance.
_LEAST_USES, _LEAST_LIFT = 3, 10


def rarest_concepts(captions: Column) -> Classes:
    """For each sample's list of captions. A sample without words has none."""
    captions = whole(captions)
    texts = pc.list_flatten(captions)
    lists = pa.chunked_array(
        [_words(texts[part]) for part in blocks(len(texts), 100_000)], pa.list_(pa.string())
    )
    word, words = encode(pc.list_flatten(lists))
    caption = np.repeat(np.arange(len(texts)), np.asarray(pc.list_value_length(lists)))
    spoken = np.asarray(pc.not_equal(words, ""))[word]
    word, caption = word[spoken].astype(np.int64), caption[spoken]
    starts, phrase, phrases = _phrases(word, caption, words)

    names = pa.concat_arrays([words, phrases])
    by_name = np.asarray(pc.sort_indices(names))
    owner = np.asarray(pc.list_parent_indices(captions))[np.concatenate([caption, caption[starts]])]
    concept = np.argsort(by_name)[np.concatenate([word, len(words) + phrase])]
    every = Classes.paired(names.take(by_name).to_pylist(), len(captions), owner, concept)
    rarest = every.rarest()
    worded = np.flatnonzero(rarest < len(names))
    return Classes(every.names, len(captions), worded, rarest[worded])


def _words(texts: pa.Array) -> pa.Array:
    texts = pc.utf8_lower(pc.utf8_normalize(texts.fill_null(""), "NFKC"))
    texts = pc.replace_substring_regex(texts, _UNSPACED, r" \1 ")
    return pc.split_pattern_regex(pc.replace_substring_regex(texts, _WITH_DIGITS, " "), _BETWEEN_WORDS)


def _phrases(
    word: np.ndarray, caption: np.ndarray, words: pa.Array
) -> tuple[np.ndarray, np.ndarray, pa.Array]:
    """The words at which a phrase starts, its number at each, and the phrases."""
    starts = np.flatnonzero(caption[:-1] == caption[1:])
    pairs, pair, uses = np.unique(
        word[starts] << 32 | word[starts + 1], return_inverse=True, return_counts=True
    )
    first, second, counts = pairs >> 32, pairs & 0xFFFFFFFF, np.bincount(word).astype(np.float64)
    is_phrase = (uses >= _LEAST_USES) & (uses >= _LEAST_LIFT * counts[first] * counts[second] / len(word))
    names = pc.binary_join_element_wise(words.take(first[is_phrase]), words.take(second[is_phrase]), " ")
    return starts[is_phrase[pair]], (is_phrase.cumsum() - 1)[pair[is_phrase[pair]]], names
