"""WebDataset tars: one, a folder, a brace pattern, img2dataset's output, or a shardmill dataset."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.sources import TableColumns, WebDatasetSource
from shardmill.samples.codes import some
from shardmill.samples.schema import USER_PREFIX, with_columns
from shardmill.sources.classes import as_numbered
from shardmill.sources.files.entries import Entry, from_table, read_entries
from shardmill.sources.files.images import IMAGE_SUFFIXES
from shardmill.sources.files.opener import Opener
from shardmill.sources.files.trees import ArchiveTree, Tree, take_keys
from shardmill.sources.files.unpack_cache import Packer
from shardmill.sources.limits import MAX_SHARD_NAMES
from shardmill.sources.masks import MASK_ENDING, with_masks
from shardmill.sources.readers.republished import restored, version_in
from shardmill.sources.result import Found, counted
from shardmill.sources.splits import splits_of_files
from shardmill.sources.tables.columns import described, find_roles, text_lists
from shardmill.sources.tables.values import parse_json, records_table, stack, whole_number
from shardmill.store import files
from shardmill.store.versions import Version

_SHARD_NAME = r"\.(tar|tgz|tar\.gz)$"
_SIDECARS = ("cls", "txt", "json")
_is_mask = re.compile(rf"{MASK_ENDING}\.\w+").fullmatch
_MOST_CLASSES = 1 << 20
key_and_suffix = re.compile(r"(?s)((?:.*/)?[^./]+)\.([^/]*)").fullmatch


def list_webdataset(source: WebDatasetSource, opener: Opener) -> Found:
    shards, version = _shards(source, opener)
    # A name such as train-000.tar says less than the recipe does.
    splits = {} if source.split else splits_of_files(path for path, _ in shards)
    samples = stack([_list_shard(shard, splits.get(path), opener) for path, shard in shards])
    found = _labelled(samples.drop_columns("unread"))
    if not version and len(unread := pc.list_flatten(samples["unread"])):
        kinds = some(sorted(f".{suffix}" for suffix in pc.unique(unread).to_pylist()))
        found.notes.append(
            f"Left out {counted(len(unread), 'member')} of {files.redact(source.uri)} ({kinds}): a sample "
            "is one picture with its mask, .cls, .txt and .json."
        )
    return restored(found, version) if version else found


def _shards(source: WebDatasetSource, opener: Opener) -> tuple[list[tuple[str, ArchiveTree]], Version | None]:
    """Each shard with its path, and their version if they are a shardmill dataset's."""
    if re.search(r"\{.*\}", source.uri):
        if source.sha256:
            raise InputError(
                f"{files.redact(source.uri)} names several tars, and sha256 is for one; remove it."
            )
        entries = list(map(opener.file, _expand(source.uri)))
        return [(entry.name, opener.archive(entry)) for entry in entries], None
    tree = opener.tree(source.uri, source.sha256)
    if version := version_in(tree, source.uri):
        paths = [path for path in version.files if re.fullmatch(r"webdataset/[^/]*\.tar", path)]
        if not paths:
            raise InputError(f"{tree.source} has no webdataset output; add one to its recipe, and run that.")
        return [
            (path, opener.archive(opener.file(version.file_uri(path)))) for path in sorted(paths)
        ], version
    if entries := tree.matching(_SHARD_NAME):
        return [(entry.key, opener.archive(entry, tree)) for entry in entries], None
    if isinstance(tree, ArchiveTree):
        return [(tree.source.partition("?")[0].rsplit("/", 1)[-1], tree)], None
    raise InputError(f"{tree.source} holds no tars; name a WebDataset's folder, a tar, or a pattern of tars.")


def _expand(pattern: str) -> Iterator[str]:
    from braceexpand import braceexpand

    try:
        # braceexpand builds each range and each choice whole before it yields.
        if _count_names(pattern) <= MAX_SHARD_NAMES:
            return braceexpand(pattern, escape=False)
    except (ValueError, IndexError, RecursionError) as error:
        raise InputError(
            f"{files.redact(pattern)} has a brace without its partner; fix the pattern."
        ) from error
    raise InputError(f"{files.redact(pattern)} exceeds the limit of {MAX_SHARD_NAMES:,} tars; narrow it.")


def _count_names(pattern: str) -> int:
    """How many names a pattern spells, if its ranges have no step."""
    # For each open brace: the names of its finished choices, and of the one being read.
    levels = [[0, 1]]
    for token, first, last, letters in re.findall(
        r"(\{(?:(-?\d+)\.\.(-?\d+)|([A-Za-z]\.\.[A-Za-z]))(?:\.\.-?\d+)?\n?\}|[{},])", pattern
    ):
        if first or letters:
            levels[-1][1] *= abs(int(last) - int(first) if first else ord(letters[0]) - ord(letters[-1])) + 1
        elif token == "{":
            levels.append([0, 1])
        elif token == "}":
            inner = sum(levels.pop())
            levels[-1][1] *= inner
        elif len(levels) > 1:
            levels[-1] = [sum(levels[-1]), 1]
    return levels[0][1]


def _list_shard(shard: Tree, split: str | None, opener: Opener) -> pa.Table:
    inputs = ["webdataset", 3, shard.source, shard.files["stamp"].drop_null().slice(0, 1).to_pylist()]
    samples = opener.remember(inputs, partial(_read, shard)).samples
    found = shard.find(samples["member"])
    columns = {name: found[name] for name in ("source", "uri", "offset", "length", "stamp")}
    columns["reason"] = pc.coalesce(samples["reason"], found["reason"])
    named = pa.scalar(split, pa.string())
    own = samples["split"] if "split" in samples.column_names else pa.nulls(len(samples), pa.string())
    masks = samples["mask"].combine_chunks()
    samples = with_columns(
        samples.drop_columns(["member", "mask"]), columns | {"split": pc.coalesce(own, named)}
    )
    return with_masks(samples, take_keys(shard.files, masks)) if masks.null_count < len(masks) else samples


def _read(shard: Tree, _: Packer) -> Found:
    groups: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in from_table(shard.files):
        if match := key_and_suffix(entry.key):
            groups[match[1]][match[2].lower()] = entry
    wanted = [
        group[kind] for group in groups.values() for kind in _SIDECARS if kind in group and group[kind].uri
    ]
    contents = read_entries(wanted)
    rows, fields = [], []
    for key, group in groups.items():
        sidecars = {kind: next(contents) for kind in _SIDECARS if kind in group and group[kind].uri}
        row, record = _sample(key, group, sidecars)
        rows.append(row)
        fields.append(record)
    kinds = dict.fromkeys(("key", "member", "mask", "reason", "text"), pa.string()) | {"number": pa.int64()}
    kinds["unread"] = pa.list_(pa.string())
    samples, records = pa.Table.from_pylist(rows, pa.schema(kinds)), records_table(fields, shard.source)
    roles = find_roles(records.column_names, TableColumns())
    columns = described(records, {role: name for role, name in roles.items() if role not in ("path", "url")})
    if "captions" in records.column_names:
        columns["captions"] = text_lists(records["captions"])
        columns.pop(f"{USER_PREFIX}captions", None)
    elif samples["text"].null_count < len(samples):
        columns["captions"] = text_lists(samples["text"])
    if "labels" in records.column_names and roles["label"] != "labels":
        columns["labels"] = text_lists(records["labels"])
        del columns[f"{USER_PREFIX}labels"]
    return Found(with_columns(samples.drop_columns("text"), columns))


def _sample(
    key: str, group: dict[str, Entry], sidecars: dict[str, bytes]
) -> tuple[dict[str, Any], dict[str, Any]]:
    pictures = [suffix for suffix in group if suffix.rpartition(".")[2] in IMAGE_SUFFIXES]
    masks = [suffix for suffix in pictures if _is_mask(f".{suffix}")][: len(pictures) > 1]
    pictures = [suffix for suffix in pictures if suffix not in masks]
    # Of `jpg` and `depth.png`, the plain one is the image.
    picture = min(pictures, key=lambda suffix: ("." in suffix, "jp" not in suffix), default=None)
    row: dict[str, Any] = {"key": key, "member": group[picture or next(iter(group))].key}
    row["unread"] = [suffix for suffix in group if suffix not in (picture, *masks, *_SIDECARS)]
    row["mask"] = group[masks[0]].key if masks else None
    record: object = {}
    if picture is None:
        row["reason"] = f"the sample has no image, only {', '.join(group)}"
    if "txt" in sidecars:
        row["text"] = files.to_text(sidecars["txt"])
    if text := sidecars.get("cls", b"").decode(errors="replace").strip():
        row["number"] = whole_number(text)
        if row["number"] is None or not -1 <= row["number"] < _MOST_CLASSES:
            row |= {"number": None, "reason": f"its .cls holds {text[:40]!r}, which is not a class number"}
    if "json" in sidecars:
        try:
            record = parse_json(sidecars["json"], "its .json")
        except InputError as error:
            row["reason"] = str(error)
    return row, record if isinstance(record, dict) else {"json": record}


def _labelled(samples: pa.Table) -> Found:
    """A `.cls` numbers the classes, and the JSON's label, where there is one, names them."""
    numbers = pc.if_else(pc.less(samples["number"], 0), None, samples["number"])
    own = samples["label"] if "label" in samples.column_names else pa.nulls(len(samples), pa.string())
    labels = pc.coalesce(own, numbers.cast(pa.string()))
    if numbers.null_count == len(numbers):
        names = as_numbered(pc.unique(labels).drop_null().to_pylist())
    else:
        pairs = pa.table({"number": numbers, "label": labels}).drop_null()
        pairs = pairs.group_by("number").aggregate([("label", "min")]).sort_by("number")
        names = pairs["label_min"].to_pylist()
        if own.null_count == len(own):
            names = list(map(str, range(int(names[-1]) + 1)))
    return Found(with_columns(samples.drop_columns("number"), {"label": labels}), classes=names)
