"""Reading the vocabulary and label files, with errors that name them."""

import json
from typing import Any

import h5py
import numpy as np

from shardmill.compat.files import local_file
from shardmill.errors import InputError
from shardmill.store import files


def read_info(uri: str) -> dict[str, Any]:
    """The JSON of `images` and, for labelled data, `ix_to_word`."""
    try:
        info: dict[str, Any] = json.loads(files.read_text(uri))
        whole = isinstance(info["images"], list) and all("id" in image.keys() for image in info["images"])  # noqa: SIM118
    except (json.JSONDecodeError, RecursionError, KeyError, TypeError, AttributeError):
        whole = False
    if not whole:
        raise InputError(
            f"{files.redact(uri)} is not JSON with a list of images that each have an id; "
            "set input_json to the file that was written beside the label file."
        )
    return info


def read_labels(uri: str, images: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`labels`, `label_start_ix` and `label_end_ix`."""
    path, name = local_file(uri, "check input_label_h5, or set it to 'none'"), files.redact(uri)
    try:
        with h5py.File(path, "r") as file:
            labels, start, end = (file[key][:] for key in ("labels", "label_start_ix", "label_end_ix"))
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{name} is not a whole label file ({error}); write it again.") from error
    if start.shape != (images,) or end.shape != (images,):
        raise InputError(
            f"{name} has captions for {len(start)} images, and input_json lists {images}; "
            "use two files that were written together."
        )
    whole_numbers = all(array.dtype.kind in "iu" for array in (labels, start, end))
    if labels.ndim != 2 or not whole_numbers or np.any((start < 1) | (end < start) | (end > len(labels))):
        raise InputError(f"{name} does not give each image a run of rows of `labels`; write it again.")
    return labels, start, end
