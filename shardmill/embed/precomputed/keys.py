"""Finding which of a sample's names the keys of the user's vectors use."""

import posixpath
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.samples.schema import USER_PREFIX
from shardmill.store.files import redact

MOST_FOLDERS = 8


def match_keys(
    samples: pa.Table, keys: pa.Array, key_column: str | None, shown: str
) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's place in `keys` or -1, and for each key the place where it first stands.

    One way of naming serves the whole file: the one that matches most samples.
    """
    keys = _tidy(keys)
    best = np.full(len(samples), -1)
    readable = pc.count(samples["sha256"]).as_py()
    for ours, theirs in _namings(samples, keys, key_column):
        found = _places(ours, theirs)
        if (found >= 0).sum() > (best >= 0).sum():
            found[_ambiguous(found, samples["sha256"], len(keys))] = -1
            best = max(best, found, key=lambda places: (places >= 0).sum())
        if (best >= 0).sum() >= readable:
            break
    if len(samples) and best.max() < 0:
        raise InputError(
            redact(
                f"No key in {shown} names a single sample: the first is '{keys[0] if len(keys) else ''}', "
                f"and a sample's key looks like '{samples['key'][0]}'."
            )
        )
    return best, _places(keys, keys)


def _namings(
    samples: pa.Table, keys: pa.Array, key_column: str | None
) -> Iterator[tuple[pa.Array, pa.Array]]:
    """Pairs of the samples' names and the keys, the more exact first."""
    for name in ("key", "source", f"{USER_PREFIX}{key_column}", "id", "sha256"):
        if name in samples.column_names and not pa.types.is_nested(samples[name].type):
            yield _tidy(samples[name]), keys
    # The keys may start higher or lower than the source's root, or on another machine.
    paths = _tidy(samples["source"])
    bounds = pc.min_max(keys).as_py()
    shared = posixpath.commonprefix([bounds["min"] or "", bounds["max"] or ""]).rfind("/") + 1
    for theirs in (keys, pc.utf8_slice_codeunits(keys, shared)) if shared else (keys,):
        depths = pc.unique(pc.count_substring(theirs, "/")).drop_null().to_pylist()
        for depth in sorted(depth for depth in depths if depth <= MOST_FOLDERS):
            tails = pc.struct_field(
                pc.extract_regex(paths, rf"(?P<tail>(?:[^/]*/){{{depth}}}[^/]*)$"), "tail"
            )
            yield tails, theirs
            yield pc.replace_substring_regex(tails, r"\.[^./]*$", ""), theirs
        yield _tidy(samples["key"]), theirs
    yield _tidy(samples["source_id"]), keys


def _tidy(names: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The same path, whichever system wrote it."""
    text = pc.utf8_trim_whitespace(pc.replace_substring(names.cast(pa.string()), "\\", "/"))
    return pc.utf8_normalize(pc.replace_substring_regex(text, r"^\./", ""), "NFC")


def _places(names: pa.Array, keys: pa.Array) -> np.ndarray:
    return np.array(pc.index_in(names, keys, skip_nulls=True).fill_null(-1), np.int64)


def _ambiguous(found: np.ndarray, hashes: pa.ChunkedArray, key_count: int) -> np.ndarray:
    """The samples whose key also names a different picture."""
    pictures = (
        pa.table({"key": found, "hash": hashes}).group_by("key").aggregate([("hash", "count_distinct")])
    )
    counts = np.zeros(key_count + 1, np.int64)
    counts[pictures["key"].to_numpy()] = pictures["hash_count_distinct"].to_numpy()
    return counts[found] > 1
