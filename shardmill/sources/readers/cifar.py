"""CIFAR-10 and CIFAR-100: one batch, a folder of them or the official archive. Images become PNGs."""

import re
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.sources import CifarSource
from shardmill.samples.codes import some
from shardmill.samples.schema import TRAIN, with_columns
from shardmill.sources.files.entries import Entry, stamp_of, to_table
from shardmill.sources.files.opener import Opener, parent_of
from shardmill.sources.files.trees import Tree
from shardmill.sources.files.unpack_cache import Packer
from shardmill.sources.readers.cifar_batches import BATCH_NAME, as_png, parse_cifar_batch, parse_cifar_names
from shardmill.sources.result import Found
from shardmill.sources.splits import is_wanted
from shardmill.store import files

_CIFAR_10 = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
_MOST_CLASSES = 1 << 16


def list_cifar(source: CifarSource, opener: Opener) -> Found:
    opened = opener.open(source.uri, source.sha256)
    if isinstance(opened, Entry):
        beside = None if files.is_web(source.uri) else opener.tree(parent_of(source.uri))
        batches = [opened]
    else:
        batches, beside = _batches_in(opened)
    coarse = source.labels == "coarse"
    names = _class_names(beside, batches[0], coarse)
    parts = []
    for batch in batches:
        split = source.split if source.split and len(batches) == 1 else _split_of(batch)
        if is_wanted(split, source.only):
            part = opener.remember(["cifar", batch.stamp], partial(_unpack, batch)).samples
            if coarse and "coarse" not in part.column_names:
                raise InputError(
                    f"{batch.source} has no coarse labels, as only CIFAR-100 does; remove labels."
                )
            columns = {"number": part["coarse" if coarse else "fine"], "split": pa.repeat(split, len(part))}
            parts.append(with_columns(part.select(range(len(Entry._fields))), columns))
    if not parts:
        raise InputError(
            f"{opened.source} has no batch of the split {some(source.only or [])}; correct only."
        )
    return _named(pa.concat_tables(parts), names)


def _split_of(batch: Entry) -> str:
    return "test" if "test" in batch.name.lower() else TRAIN


def _batches_in(tree: Tree) -> tuple[list[Entry], Tree]:
    batches = tree.matching(BATCH_NAME) or tree.matching(r"\.bin$")
    if not batches:
        raise InputError(
            f"{tree.source} holds no CIFAR batch, such as data_batch_1 or train.bin; check the path."
        )
    # A torchvision data folder may also hold subsets cut from the official batches.
    official = [batch for batch in batches if "_data" not in batch.name] or batches
    folders = sorted({batch.key.rpartition("/")[0] for batch in official})
    if len(folders) > 1:
        raise InputError(f"{tree.source} holds CIFAR batches in several folders ({some(folders)}); name one.")
    official.sort(key=lambda batch: (_split_of(batch) != TRAIN, len(batch.name), batch.name))
    return official, tree.under(folders[0]) if folders[0] else tree


def _class_names(beside: Tree | None, batch: Entry, coarse: bool) -> list[str] | None:
    level = "coarse" if coarse else "fine"
    for name in ("batches.meta", "meta", "batches.meta.txt", f"{level}_label_names.txt") if beside else ():
        if beside and (meta := beside.entry(name)).uri:
            return parse_cifar_names(meta.read(), meta.source, coarse=coarse)
    return _CIFAR_10 if re.match("data_batch_|test_batch", batch.name) else None


def _unpack(entry: Entry, packer: Packer) -> Found:
    batch = parse_cifar_batch(entry.read(), entry.source.partition("?")[0])
    stem = entry.name.removesuffix(".bin")
    entries = []
    for row, pixels in enumerate(batch.pixels):
        stamp = stamp_of(f"{entry.stamp}\0{row}")
        entries.append(Entry(f"{stem}/{row}", f"{entry.source}/{row}", *packer.add(as_png(pixels)), stamp))
    columns = {"fine": batch.labels} | (
        {} if batch.coarse_labels is None else {"coarse": batch.coarse_labels}
    )
    return Found(with_columns(to_table(entries), columns))


def _named(samples: pa.Table, names: list[str] | None) -> Found:
    numbers = np.asarray(samples["number"])
    if names is None:
        names = list(map(str, range(numbers[numbers < _MOST_CLASSES].max(initial=-1) + 1)))
    known = (numbers >= 0) & (numbers < len(names))
    reason = pc.binary_join_element_wise(
        "its label", samples["number"].cast(pa.string()), f"is not one of the {len(names)} classes", " "
    )
    columns = {
        "label": pa.array(names, pa.string()).take(pa.array(numbers, mask=~known)),
        "reason": pc.if_else(known | (numbers == -1), None, reason),
    }
    return Found(with_columns(samples.drop_columns("number"), columns), classes=names)
