"""The user's own vectors in place of a model: reading them, and giving each sample its row."""

import posixpath
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardmill.embed.precomputed.keys import match_keys
from shardmill.embed.quiet import first_line
from shardmill.errors import InputError
from shardmill.knn.files import open_features
from shardmill.samples.schema import AVOID, USER_PREFIX
from shardmill.store import files

USUAL_KEY_NAMES = (
    "key",
    "path",
    "file_name",
    "filename",
    "file",
    "url",
    "source",
    "image",
    "name",
    "id",
    "sha256",
)
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


def own_vectors(
    samples: pa.Table, *, uri: str | None, column: str | None = None, keys: str | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """A matrix, memory-mapped where its file allows, and each sample's row in it, or -1."""
    if uri is None:
        theirs = {
            name.removeprefix(USER_PREFIX): samples[name]
            for name in samples.column_names
            if name.startswith(USER_PREFIX)
        }
        candidates = [name for name, values in theirs.items() if _holds_vectors(values.type)]
        name = _choose("The sources' tables", "column", column, candidates, list(theirs))
        return _to_matrix(theirs[name], f"Column '{name}'")
    shown = files.redact(uri)
    matrix, row_of_entry, names = read_own_vectors(uri, column=column, keys=keys)
    if names is None:
        entries = _in_listing_order(samples, len(row_of_entry), shown)
    elif len(names) != len(row_of_entry):
        raise InputError(
            f"{shown} has {len(row_of_entry):,} vectors but {len(names):,} keys; give one key a vector."
        )
    else:
        entries, first = match_keys(samples, names, keys, shown)
        _check_repeats(matrix, row_of_entry, first, names, shown)
    return matrix, np.where(entries < 0, -1, row_of_entry[entries])


def read_own_vectors(
    uri: str, *, column: str | None, keys: str | None
) -> tuple[np.ndarray, np.ndarray, pa.Array | None]:
    """The matrix, each of the file's entries' row in it (-1 if unusable), and their keys, if any."""
    shown = files.redact(uri)
    try:
        with files.local_copy(uri) as path:
            with path.open("rb") as file:
                is_parquet = file.read(4) == b"PAR1"
            if is_parquet:
                return _read_parquet(path, shown, column, keys)
            if h5py.is_hdf5(path):
                column, names = _hdf5_layout(path, shown, column, keys)
                matrix = open_features(path, column)
            else:
                matrix, names = open_features(path), _keys_beside(uri, keys)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, SyntaxError, TokenError, pa.ArrowException) as error:
        problem = "it does not exist" if isinstance(error, FileNotFoundError) else first_line(error)
        raise InputError(
            files.redact(
                f"{uri} can't be read ({problem}); embed.features takes a .npy, HDF5 or Parquet file."
            )
        ) from error
    return matrix, np.arange(len(matrix)), names


def _read_parquet(
    path: Path, shown: str, column: str | None, keys: str | None
) -> tuple[np.ndarray, np.ndarray, pa.Array | None]:
    schema = pq.read_schema(path)
    column = _choose(
        shown, "column", column, [f.name for f in schema if _holds_vectors(f.type)], schema.names
    )
    texts = [f.name for f in schema if f.type in (pa.string(), pa.large_string()) and f.name != column]
    keys = _key_name(shown, keys, texts, schema.names)
    table = pq.read_table(path, columns=[column, keys] if keys else [column])
    names = table[keys].combine_chunks().cast(pa.string()) if keys else None
    return *_to_matrix(table[column], f"Column '{column}' of {shown}"), names


def _hdf5_layout(path: Path, shown: str, column: str | None, keys: str | None) -> tuple[str, pa.Array | None]:
    with h5py.File(path, "r") as file:
        every: list[str] = []
        file.visit(every.append)
        datasets: Mapping[str, Any] = {
            name: file[name] for name in every if isinstance(file[name], h5py.Dataset)
        }
        matrices = [name for name, found in datasets.items() if found.ndim == 2 and found.dtype.kind in "iuf"]
        lists = [name for name, found in datasets.items() if found.ndim == 1]
        column = _choose(shown, "column", column and column.lstrip("/"), matrices, list(datasets))
        texts = [name for name in lists if h5py.check_string_dtype(datasets[name].dtype)]
        keys = _key_name(shown, keys and keys.lstrip("/"), texts, lists)
        return column, pa.array(datasets[keys][:].tolist()).cast(pa.string()) if keys else None


def _keys_beside(uri: str, keys: str | None) -> pa.Array | None:
    """The keys of a .npy file: lines of text or a second .npy, by default in `<stem>.txt`."""
    wanted = keys or f"{posixpath.splitext(posixpath.basename(uri))[0]}.txt"
    place = files.absolute(wanted, posixpath.dirname(uri))
    if not keys and not files.exists(place):
        return None
    if keys and place.endswith(".npy") and files.exists(place):
        with files.local_copy(place) as path:
            return pa.array(np.load(path, allow_pickle=False).ravel().tolist()).cast(pa.string())
    return pa.array(files.read_text(place).strip().splitlines(), pa.string())


def _choose(owner: str, option: str, name: str | None, candidates: list[str], every: list[str]) -> str:
    if name in every:
        return name
    if name is None and len(candidates) == 1:
        return candidates[0]
    problem = f"there is no '{name}'" if name else f"{len(candidates) or 'no'} columns could be meant"
    offer = ", ".join((candidates or every)[:20]) or "none so far"
    raise InputError(f"{owner}: {problem}; set embed.features.{option} to one of: {offer}.")


def _key_name(shown: str, keys: str | None, texts: list[str], every: list[str]) -> str | None:
    usual = [name for word in USUAL_KEY_NAMES for name in every if name.lower() in (word, f"{word}s")]
    candidates = usual[:1] or texts
    return _choose(shown, "key", keys, candidates, every) if keys or candidates else None


def _holds_vectors(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return is_list and (pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type))


def _to_matrix(values: pa.ChunkedArray, owner: str) -> tuple[np.ndarray, np.ndarray]:
    """Lists of numbers, or their text as a CSV holds it. An empty or odd-sized cell gets no row."""
    if values.type in (pa.string(), pa.large_string()):
        text = pc.utf8_trim(values, "[]()\t\r\n ")
        numeric = pc.match_substring_regex(text, rf"^{_NUMBER}(?:[\s,;]+{_NUMBER})+$")
        values = pc.split_pattern_regex(pc.if_else(numeric, text, None), r"[\s,;]+")
    elif not _holds_vectors(values.type):
        raise InputError(f"{owner} holds {values.type}, not lists of numbers; name the column of vectors.")
    lengths = pc.list_value_length(values).fill_null(0).to_numpy()
    if not lengths.any():
        raise InputError(f"{owner} holds no list of numbers; name the column of vectors.")
    usable = lengths == np.bincount(lengths[lengths > 0]).argmax()
    numbers = pc.list_flatten(values if usable.all() else values.filter(usable)).cast(
        pa.float32(), safe=False
    )
    return numbers.to_numpy().reshape(usable.sum(), -1), np.where(usable, np.cumsum(usable) - 1, -1)


def _in_listing_order(samples: pa.Table, count: int, shown: str) -> np.ndarray:
    listed = pc.not_equal(samples["split"], AVOID).fill_null(True).to_numpy()
    if listed.sum() != count:
        raise InputError(
            f"{shown} has {count:,} vectors and no keys, but {listed.sum():,} samples were listed; "
            "set embed.features.key to say which image each vector belongs to."
        )
    return np.where(listed, np.cumsum(listed) - 1, -1)


def _check_repeats(
    matrix: np.ndarray, rows: np.ndarray, first: np.ndarray, names: pa.Array, shown: str
) -> None:
    repeats = np.flatnonzero(
        (first >= 0) & (first != np.arange(len(first))) & (rows >= 0) & (rows[first] >= 0)
    )
    for block in np.array_split(repeats, len(repeats) // 4096 + 1):
        same = np.isclose(matrix[rows[block]], matrix[rows[first[block]]], atol=1e-4, equal_nan=True).all(1)
        if not same.all():
            raise InputError(
                f"{shown} has different vectors for '{names[block[same.argmin()]]}'; keep one of them."
            )
