"""ImageCaptioning.pytorch's vocabulary, its JSON and its label file, from rows of the sample table."""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.formats.sharding import copy_numbers
from shardmill.samples.schema import TRAIN
from shardmill.store.hdf5 import open_hdf5

UNKNOWN = "UNK"

_TOKENS = pa.large_list(pa.large_list(pa.large_string()))


def caption_tokens(samples: pa.Table) -> pa.LargeListArray:
    """Each image's captions as lists of words. A source's own tokens are used unchanged."""
    tokens = samples["tokens"].cast(_TOKENS).combine_chunks()
    if tokens.null_count:
        tokens = pc.coalesce(tokens, _tokenise(samples["captions"].combine_chunks()))
    if tokens.flatten().null_count:  # captions that came from a copy without tokens
        words = pc.coalesce(tokens.flatten(), _tokenise(samples["captions"].combine_chunks()).flatten())
        tokens = pa.LargeListArray.from_arrays(np.r_[0, np.cumsum(_lengths(tokens))], words)
    faults = {
        "has no caption": np.flatnonzero(_lengths(tokens) == 0),
        "has an empty caption": np.repeat(np.arange(len(tokens)), _lengths(tokens))[
            _lengths(tokens.flatten()) == 0
        ],
    }
    for fault, rows in faults.items():
        if len(rows):
            others = f" (and {len(rows) - 1:,} more do)" if len(rows) > 1 else ""
            raise InputError(
                f"{samples['source'][rows[0]]} {fault}{others}, which the captioning format can't hold; "
                "give it a caption with words, or leave it out."
            )
    return tokens


def image_ids(samples: pa.Table) -> np.ndarray:
    """The source's own ids, which COCO's metrics need. Other images are numbered on from the highest."""
    given = samples["source_id"].is_valid().to_numpy()
    ids = samples["source_id"].fill_null(0).to_numpy().copy()
    ids[~given] = ids[given].max(initial=-1) + 1 + np.arange(np.count_nonzero(~given))
    distinct, counts = np.unique(ids, return_counts=True)
    if len(distinct) < len(ids):
        first, second = np.flatnonzero(ids == distinct[counts > 1][0])[:2]
        raise InputError(
            f"{samples['source'][first]} and {samples['source'][second]} both have the id {ids[first]}, "
            "which names an image's features; give each image its own."
        )
    return ids


def write_labels(
    samples: pa.Table, order: np.ndarray, json_path: Path, label_path: Path, max_length: int, threshold: int
) -> None:
    """Write the rows of `samples` that `order` names. Words are counted once, however often a row repeats."""
    tokens = caption_tokens(samples)
    vocabulary, numbers = _number_words(tokens.flatten().flatten(), threshold)
    lengths = _lengths(tokens.flatten())
    columns = copy_numbers(lengths)
    fits = columns < max_length
    labels = np.zeros((len(lengths), max_length), np.uint32)
    labels[np.repeat(np.arange(len(lengths)), lengths)[fits], columns[fits]] = numbers[fits]

    counts = _lengths(tokens)
    chosen = np.repeat((np.cumsum(counts) - counts)[order], counts[order]) + copy_numbers(counts[order])
    _write_label_file(label_path, labels[chosen], np.minimum(lengths, max_length)[chosen], counts[order])
    words = {str(number): word for number, word in enumerate(vocabulary, 1)}
    json_path.write_bytes(
        json.dumps({"ix_to_word": words, "images": _image_records(samples, order)}).encode()
    )


def remove_labels(json_path: Path, label_path: Path, gone: np.ndarray, folder: Path) -> set[int]:
    """Write both files into `folder` without the marked images, and return those images' ids.

    The vocabulary stays, since a trained model rests on its numbers.
    """
    with open_hdf5(label_path, "r") as file:
        counts = file["label_end_ix"][:].astype(np.int64) - file["label_start_ix"][:] + 1
        stay = np.repeat(~gone, counts)
        labels, lengths = file["labels"][:][stay], file["label_length"][:][stay]
    _write_label_file(folder / label_path.name, labels, lengths, counts[~gone])
    info = json.loads(json_path.read_bytes())
    left = list(itertools.compress(info["images"], ~gone))
    (folder / json_path.name).write_bytes(json.dumps(info | {"images": left}).encode())
    return {image["id"] for image in itertools.compress(info["images"], gone)}


def _write_label_file(path: Path, labels: np.ndarray, lengths: np.ndarray, counts: np.ndarray) -> None:
    """`labels` and `lengths` have a row for each caption, and `counts` has each image's number of them."""
    ends = np.cumsum(counts)
    datasets = {
        "labels": labels,
        "label_start_ix": ends - counts + 1,
        "label_end_ix": ends,
        "label_length": lengths,
    }
    with open_hdf5(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values.astype(np.uint32, copy=False), track_times=False)


def _lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def _tokenise(captions: pa.ListArray) -> pa.LargeListArray:
    """Lower-case words without punctuation, as in Karpathy's files."""
    text = pc.replace_substring_regex(pc.utf8_lower(captions.flatten()), "['’]", "")
    text = pc.utf8_trim_whitespace(pc.replace_substring_regex(text, r"[^\pL\pM\pN]+", " "))
    words = pc.utf8_split_whitespace(pc.if_else(pc.equal(text, ""), None, text))
    return pa.LargeListArray.from_arrays(np.r_[0, np.cumsum(_lengths(captions))], words).cast(_TOKENS)


def _number_words(words: pa.Array, threshold: int) -> tuple[list[str], np.ndarray]:
    """The vocabulary, in order of first appearance, and each word's number in it, from 1."""
    encoded = words.dictionary_encode()
    indices = encoded.indices.to_numpy()
    frequent = np.bincount(indices, minlength=len(encoded.dictionary)) > threshold
    vocabulary = encoded.dictionary.filter(frequent).to_pylist()
    numbers = np.cumsum(frequent)
    if not frequent.all():
        if UNKNOWN not in vocabulary:
            vocabulary.append(UNKNOWN)
        numbers[~frequent] = vocabulary.index(UNKNOWN) + 1
    return vocabulary, numbers[indices]


def _image_records(samples: pa.Table, order: np.ndarray) -> list[dict[str, Any]]:
    # The loader tells restval from train, so it stays, unless the image has since moved to another split.
    restval = pc.and_kleene(pc.equal(samples["split"], TRAIN), pc.equal(samples["source_split"], "restval"))
    columns = {
        "split": pc.if_else(restval.fill_null(False), samples["source_split"], samples["split"]),
        "file_path": samples["key"],
        "id": image_ids(samples),
    }
    columns |= {name: samples[name] for name in ("width", "height") if name in samples.column_names}
    return pa.table(columns).take(order).to_pylist()
