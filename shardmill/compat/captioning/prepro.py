"""The vocabulary and label files from Karpathy's JSON alone, for those who bring their own features."""

import os
import posixpath
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.compat.files import AnyPath, local_file
from shardmill.errors import InputError
from shardmill.formats.captioning_labels import write_labels
from shardmill.images import ImageError, probe
from shardmill.samples.schema import LISTED, conform, with_columns
from shardmill.sources.readers.karpathy import parse_karpathy
from shardmill.store import files
from shardmill.store.locators import Locator, read_locators


def prepro_labels(
    input_json: AnyPath,
    output_json: AnyPath = "data.json",
    output_h5: AnyPath = "data",
    images_root: AnyPath = "",
    max_length: int = 16,
    word_count_threshold: int = 5,
) -> None:
    """Write `output_json` and `<output_h5>_label.h5`, as the original script does with these flags.

    Images are read only if `images_root` is given, for the sizes that `use_box` needs.
    """
    uri = files.absolute(input_json)
    name = files.redact(uri)
    if max_length < 1:
        raise InputError(f"max_length is {max_length}; it must be 1 or more.")
    if files.absolute(output_json) == uri:
        raise InputError(f"{name} is also the input; choose another output_json.")
    images = parse_karpathy(local_file(uri).read_bytes(), name)
    if not images:
        raise InputError(f"{name} lists no images; check the file.")
    try:
        samples = conform(pa.Table.from_pylist([_sample(image, name) for image in images]), LISTED)
    except (KeyError, TypeError, pa.ArrowException, OverflowError) as error:
        raise InputError(
            f"{name} is not in Karpathy's format ({error}); give each image a split, a filename, "
            "an integer id and sentences with tokens."
        ) from error
    if os.fspath(images_root):
        uris = [files.join(files.absolute(images_root), key) for key in samples["key"].to_pylist()]
        samples = with_columns(
            samples, dict(zip(("width", "height"), np.array([*_sizes(uris)]).T, strict=True))
        )
    with (
        files.writing(files.absolute(output_json)) as json_path,
        files.writing(files.absolute(f"{os.fspath(output_h5)}_label.h5")) as label_path,
    ):
        write_labels(
            samples, np.arange(len(samples)), json_path, label_path, max_length, word_count_threshold
        )


def _sample(image: dict[str, Any], name: str) -> dict[str, Any]:
    key = posixpath.join(image.get("filepath", ""), image["filename"])
    tokens = [sentence["tokens"] for sentence in image.get("sentences", [])]
    if not all(isinstance(words, list) and None not in words for words in tokens):
        raise TypeError(f"the tokens of {key} are not lists of words")
    return {
        "key": key,
        "source": f"{key} in {name}",
        "split": image["split"],
        "source_id": image.get("cocoid", image.get("imgid")),
        "tokens": tokens,
    }


def _sizes(uris: list[str]) -> Iterator[tuple[int, int]]:
    for uri, data in zip(uris, read_locators(map(Locator, uris)), strict=True):
        try:
            if isinstance(data, OSError):
                raise data
            found = probe(data)
        except (OSError, ImageError) as error:
            raise InputError(files.redact(f"{uri} gives no size ({error}); check images_root.")) from error
        yield found.width, found.height
