"""A step's results for each image, under the hash of what the step read of it."""

import hashlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.pixels import picture_keys
from shardmill.steps.batch import rows_for_steps
from shardmill.steps.columns import stacked
from shardmill.store.objects import Store
from shardmill.store.segments import INDEX, Segments, read_index
from shardmill.threads import thread_map

# Beside the image, a step may read the vector, the row or both.
READS_FEATURES, READS_ROWS = 1, 2
# Where a step asked for models: the samples' column with a key for those vectors.
MODELS_KEY = "models_key"
_OWN = ["key", "sha256", "reads", "models"]
_ROWS_AT_ONCE = 1 << 14


def result_keys(samples: pa.Table, reads: int) -> pa.ChunkedArray:
    keys = picture_keys(samples)
    if reads & READS_FEATURES:
        checksums = pc.struct_field(samples["vector"], "crc").cast(pa.string())
        keys = pc.binary_join_element_wise(keys, checksums, " ")
    if MODELS_KEY in samples.column_names:
        keys = pc.binary_join_element_wise(keys, samples[MODELS_KEY], "+")
    if reads & READS_ROWS:
        batches = rows_for_steps(samples).to_batches(_ROWS_AT_ONCE)
        rows = pa.chunked_array([list(map(_hashed, each.to_pylist())) for each in batches], pa.string())
        keys = pc.binary_join_element_wise(keys, rows, "/")
    return keys


def _hashed(row: object) -> str:
    return hashlib.blake2b(repr(row).encode(), digest_size=12).hexdigest()


@dataclass(frozen=True)
class Hits:
    """`columns` has a row for each sample, null where `hit` is false. `uses` are the segments."""

    hit: np.ndarray
    columns: dict[str, pa.ChunkedArray]
    uses: list[str]


@dataclass(frozen=True)
class StepCache:
    """An index has the step's columns beside its keys, so each segment has a schema of its own."""

    store: Store
    name: str
    key: str

    def append(self, results: pa.Table) -> None:
        with Segments(self.store, f"cache/steps/{self.key}", results.schema).append() as writer:
            writer.commit(results)

    def indexes(self) -> dict[str, pa.Table]:
        """By segment, newest first."""
        paths = self.store.list(f"cache/steps/{self.key}")
        names = sorted((path.removesuffix(INDEX) for path in paths if path.endswith(INDEX)), reverse=True)
        read = thread_map(lambda name: read_index(self.store, name, 0), names, 16)
        found = zip(names, read, strict=True)
        return {name: index for name, index in found if index and set(_OWN) <= set(index.column_names)}

    def lookup(self, indexes: dict[str, pa.Table], samples: pa.Table) -> Hits:
        rows = _newest_rows(list(indexes.values()), samples)
        if not (hit := rows >= 0).any():
            return Hits(hit, {}, [])
        # Only the segments in use count, so that the columns and their types follow from this run's results.
        sizes = np.array(list(map(len, indexes.values())))
        owners = np.searchsorted(np.cumsum(sizes), rows, side="right")
        used = np.isin(np.arange(len(sizes)), owners[hit])
        names = [name for name, is_used in zip(indexes, used, strict=True) if is_used]
        rows -= np.cumsum(sizes * ~used)[owners]
        values = stacked(f"The step {self.name}", [indexes[name] for name in names])
        values = values.take(pa.array(rows, mask=~hit)).drop_columns(_OWN)
        return Hits(hit, {name: values[name] for name in sorted(values.column_names)}, names)


def _newest_rows(indexes: list[pa.Table], samples: pa.Table) -> np.ndarray:
    """Each sample's row among all the indexes, or −1."""
    rows = np.full(len(samples), -1)
    if indexes:
        known = pa.concat_tables(index.select(["key", "reads"]) for index in indexes)
        for reads in sorted(pc.unique(known["reads"]).to_pylist()):
            if (missing := rows < 0).any():
                keys = result_keys(samples.filter(missing), reads)
                rows[missing] = np.asarray(pc.index_in(keys, value_set=known["key"]).fill_null(-1))
    return rows


def reads_features(indexes: dict[str, pa.Table]) -> bool:
    return any((index["reads"].to_numpy() & READS_FEATURES).any() for index in indexes.values())


def models_read(indexes: dict[str, pa.Table]) -> set[str]:
    """The names under which the step has asked for models."""
    asked = (pc.list_flatten(index["models"]).unique() for index in indexes.values())
    return {name for names in asked for name in names.to_pylist()}
