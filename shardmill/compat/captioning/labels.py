"""Reading the vocabulary and label files, with errors that name them."""

from typing import Any

import h5py
import numpy as np

from shardmill.compat.files import local_file
from shardmill.errors import InputError
from shardmill.sources.tables.values import parse_json
from shardmill.store import files


def read_info(uri: str) -> dict[str, Any]:
    """The JSON of `images` and, for labelled data, `ix_to_word`."""
    info = parse_json(local_file(uri, "check input_json").read_bytes(), files.redact(uri))
    images = info.get("images") if isinstance(info, dict) else None
    if not isinstance(images, list) or not all(isinstance(image, dict) and "id" in image for image in images):
        raise InputError(
            f"{files.redact(uri)} has no list of images that each have an id; "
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
        raise InputError(f"{name} is not a valid label file ({error}); write it again.") from error
    if start.shape != (images,) or end.shape != (images,):
        raise InputError(
            f"{name} has captions for {len(start)} images, and input_json lists {images}; "
            "use two files that were written together."
        )
    whole_numbers = all(array.dtype.kind in "iu" for array in (labels, start, end))
    if labels.ndim != 2 or not whole_numbers or np.any((start < 1) | (end < start) | (end > len(labels))):
        raise InputError(f"{name} does not give each image a run of rows of `labels`; write it again.")
    return labels, start, end
