"""Masks that lie in several folders of one name, as in train/masks and val/masks."""

import os
import re
from posixpath import basename

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.sources.files.opener import Opener, below
from shardmill.sources.folders import folders_of
from shardmill.sources.masks import is_suffix, take_masks
from shardmill.sources.splits import SPLIT_WORD


def role_of(folder: str) -> str:
    """A folder's name without its split, so that train_masks and val_masks are both masks."""
    return re.sub(rf"(?i)^{SPLIT_WORD}[ _-]?(?=[a-z]{{2}})|[ _-]{SPLIT_WORD}$|(?<=s)(?-i:Tr|Ts)$", "", folder)


def in_folders_named(encoded: pa.DictionaryArray, role: str) -> np.ndarray:
    """`encoded` holds each image's folder."""
    folders = [folder.split("/") for folder in encoded.dictionary.to_pylist()]
    chosen = np.array([role in parts or role in map(role_of, parts) for parts in folders], bool)
    return chosen[np.asarray(encoded.indices)]


def without_masks(images: pa.Table, option: str, uri: str, opener: Opener) -> tuple[pa.Table, pa.Table]:
    """A bare name, or one at the source's top, means the folders of that name at any depth."""
    name = basename(option.partition("?")[0])
    if not is_suffix(option) and (option in (name, below(uri, name)) or _is_absent(option)):
        if (chosen := in_folders_named(folders_of(images["key"]).dictionary_encode(), name)).any():
            return images.filter(~chosen), images.filter(chosen)
        option = below(uri, name) if option == name else option
    rest, masks = take_masks(option, images, opener)
    if not is_suffix(option) and len(rest) + len(masks) == len(images):
        # Their whole paths tell the splits apart.
        masks = images.filter(pc.is_in(images["source"], masks["source"].combine_chunks()))
    return rest, masks


def _is_absent(path: str) -> bool:
    return os.path.isabs(path) and not os.path.exists(path)
