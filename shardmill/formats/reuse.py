"""What an output keeps of the latest version's: the samples' shards, and the parts that stay the same."""

import contextlib
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError
from shardmill.formats.base import Part, Writer
from shardmill.formats.index import INDEX, read_index
from shardmill.recipe.outputs import ImageOutput
from shardmill.samples import codes
from shardmill.samples.schema import USER_PREFIX
from shardmill.store.carrying import read_parts
from shardmill.store.history import History
from shardmill.store.keys import key_of, table_key
from shardmill.store.tables import from_parquet

# The columns that a writer may read, beside the user's and the vectors: no location, score or position.
_INPUTS = (
    *("id", "key", "split", "label", "labels", "captions", "tokens", "group", "source_id", "source_split"),
    *("sha256", "bytes", "width", "height", "format", "orientation", "plain", "depth"),
    *("black_level", "white_level", "mask_sha256", "mask_orientation"),
)
# When one of these changes, the shards would no longer have their size.
_SIZING = ("shard_size", "resize", "encode", "quality")
_LAYOUT = ["key", "id", "split", "shard"]


def earlier_layout(history: History, output: ImageOutput) -> pa.Table | None:
    """The `key`, `id`, `split` and `shard` of each sample in the latest version, if they can stay."""
    latest = history.open(history.latest())
    format: str = output.model_dump()["format"]
    if not latest or (options := latest.outputs.get(format)) is None:
        return None
    if any(options.get(name) != getattr(output, name, None) for name in _SIZING):
        return None
    if f"{format}/{INDEX}" in latest.files:
        with contextlib.suppress(DamagedError):
            return read_index(latest, format).select(_LAYOUT)
    # A plug-in's format has no index, and a lost one is to be rebuilt as it was.
    tables = [part.table for part in read_parts(history, latest.version, format).values() if part.table]
    return pa.concat_tables(from_parquet(table, _LAYOUT) for table in tables) if tables else None


def changed_samples(layout: pa.Table, before: pa.Table, now: pa.Table) -> int:
    """About how many samples appending writes: the new ones, and the shards in which any has changed.

    `before` is the sample table of the `layout`'s version, and `now` may be one that is only ingested.
    """
    theirs = [name for name in now.column_names if name.startswith(USER_PREFIX)]
    names = ["sha256", "split", "label", "captions", *theirs]
    if not set(names) <= {*before.column_names} & {*now.column_names}:
        return len(layout) + len(now)
    count = (codes.equals(now["status"], "kept") & (codes.places(now["id"], before["id"]) < 0)).sum()
    old, new = (
        table.select(names).take(pc.index_in(layout["id"], table["id"].combine_chunks())).combine_chunks()
        for table in (before, now)
    )
    numbers, shards = codes.encode(layout["shard"])
    for rows in codes.members(numbers, len(shards)):
        count += len(rows) * (table_key(old.take(rows)) != table_key(new.take(rows)))
    return int(count)


def layout_key(parts: Sequence[Part], samples: pa.Table) -> str:
    """A key for which sample lies where."""
    ids = samples.select(["id"])
    return key_of([(part.name, part.details["copies"], table_key(ids.take(part.rows))) for part in parts])


def part_inputs(samples: pa.Table) -> pa.Table:
    """The columns on which a part's bytes depend. A vector stands for itself by its checksum."""
    columns = {name: samples[name] for name in (*_INPUTS, "repeat")}
    for name in samples.column_names:
        if name.startswith(USER_PREFIX):
            columns[name] = samples[name]
        elif name.startswith("vector."):
            columns[name] = pc.struct_field(samples[name], "crc")
    return pa.table(columns)


def part_key(writer: Writer[Any], part: Part, inputs: pa.Table, objects: pa.Table, *others: object) -> str:
    """Equal for two parts only if they have the same files. `inputs` are the part's rows of `part_inputs`."""
    # How often a sample comes in other parts is nothing to a part that numbers its copies.
    inputs = inputs.drop_columns("repeat") if "copies" in part.details else inputs
    return key_of(
        writer.version,
        writer.options.model_dump(exclude={"append"}),
        writer.dataset_facts(inputs, objects),
        (part.name, part.details),
        # A column without values still has its type in Parquet.
        (table_key(inputs), list(map(str, inputs.schema.types))),
        table_key(objects),
        others,
    )
