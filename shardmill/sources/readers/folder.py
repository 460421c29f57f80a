"""A folder of images, with splits and classes from its folders, and with the files beside the images."""

from posixpath import basename, dirname

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.sources import FolderSource
from shardmill.samples.codes import some, whole
from shardmill.samples.schema import with_columns
from shardmill.sources.classes import as_numbered
from shardmill.sources.files.archives import is_archive_name
from shardmill.sources.files.entries import from_table
from shardmill.sources.files.images import IMAGE_SUFFIXES, are_images, suffixes
from shardmill.sources.files.opener import Opener
from shardmill.sources.files.trees import ArchiveTree, Tree
from shardmill.sources.folders import Layout, are_numbered, folders_of, lineage, read_layout, splits_in_names
from shardmill.sources.mask_folders import without_masks
from shardmill.sources.masks import pair_masks
from shardmill.sources.result import Found, counted
from shardmill.sources.sidecars import (
    METADATA,
    find_sidecars,
    is_paperwork,
    read_metadata,
    read_sidecars,
    with_described,
)
from shardmill.sources.tables.parsing import TABLE_SUFFIX


def list_folder(source: FolderSource, opener: Opener) -> Found:
    tree = opener.tree(source.uri, source.sha256)
    tree = tree.unwrapped() if isinstance(tree, ArchiveTree) else tree
    images, others = _images_and_others(tree, opener)
    masks = None
    if source.masks and len(images):
        images, masks = without_masks(images, source.masks, source.uri, opener)
    if not len(images):
        raise InputError(
            f"{tree.source} holds no images ({', '.join(IMAGE_SUFFIXES[:9])} and the like); name a folder "
            "that does, or run `shardmill init` on it to recognise another kind of source."
        )
    described = bool(source.metadata or pc.any(pc.match_substring_regex(others, METADATA)).as_py())
    layout = read_layout(images["key"], source.split_folders, unwrap=described)
    samples = _arranged(images, layout, source)
    found, skipped = _with_files_beside(samples, layout, whole(others), tree, source, opener)
    if source.label is not None:
        found.samples = with_columns(found.samples, {"label": pa.repeat(source.label, len(samples))})
    elif masks is not None and _are_places(layout) and found.samples["label"] == samples["label"]:
        found.samples = with_columns(found.samples, {"label": pa.nulls(len(samples), pa.string())})
    elif pc.any(pc.and_(found.samples["label"].is_valid(), _are_assigned(found.samples))).as_py():
        found.notes += _class_notes(found.samples, layout, tree, skipped)
    elif masks is None and not _has_captions(found.samples) and (tables := _tables_among(skipped)):
        table = f"{tree.source}/{min(tables)}"
        found.notes.append(
            f"If {table} labels these images, `shardmill init` on that file writes their recipe."
        )
    if masks is not None:
        found.samples, _, notes = pair_masks(found.samples, masks)
        found.notes += notes
    if len(skipped):
        endings = pc.unique(suffixes(skipped)).to_pylist()
        kinds = some(sorted(f".{ending}" if ending else "no suffix" for ending in endings))
        found.notes.insert(
            0, f"Skipped {counted(len(skipped), 'file')} in {tree.source}: not images ({kinds})."
        )
    return found


def _are_places(layout: Layout) -> bool:
    """Folders are no classes if there is one, or if each split has its own, as Cityscapes has cities."""
    pairs = {pair for pair in zip(layout.labels, layout.splits, strict=True) if pair[0]}
    labels, splits = {label for label, _ in pairs}, {split for _, split in pairs}
    return len(labels) == 1 or (len(splits - {None}) > 1 and len(pairs) == len(labels))


def _has_captions(samples: pa.Table) -> bool:
    return "captions" in samples.column_names and samples["captions"].null_count < len(samples)


def _tables_among(keys: pa.Array) -> list[str]:
    tables = keys.filter(pc.match_substring_regex(keys, TABLE_SUFFIX, ignore_case=True))
    return [key for key in tables.to_pylist() if not is_paperwork(key)]


def _arranged(images: pa.Table, layout: Layout, source: FolderSource) -> pa.Table:
    columns = {"split": layout.of_images(layout.splits), "label": layout.of_images(layout.labels)}
    if not (any(layout.splits) or source.split or source.split_folders is not None):
        columns["split"] = splits_in_names(images["key"]) or columns["split"]
    order = pa.table({"rank": pa.array(layout.ranks).take(layout.rows), "key": images["key"]})
    return with_columns(images, columns).take(
        pc.sort_indices(order, [("rank", "ascending"), ("key", "ascending")])
    )


def _with_files_beside(
    samples: pa.Table, layout: Layout, others: pa.Array, tree: Tree, source: FolderSource, opener: Opener
) -> tuple[Found, pa.Array]:
    """The samples with their captions, records and metadata, and the keys of the other files."""
    if not len(others) and not source.metadata:
        return Found(samples), others
    keys = whole(samples["key"])
    sidecars, parts = find_sidecars(tree, keys, others), []
    if used := sidecars.keys:
        parts.append(read_sidecars(sidecars, tree.files, opener))
    named = others.filter(pc.match_substring_regex(others, METADATA)).sort()
    tables = {
        entry.source: entry for entry in [*map(opener.file, source.metadata), *from_table(tree.find(named))]
    }
    if tables:
        labels = whole(samples["label"]) if layout.has_classes else None
        parts.append(read_metadata(list(tables.values()), keys, tree.source, labels=labels))
        used |= {name.removeprefix(f"{tree.source}/") for name in tables}
    notes = [note for part in parts for note in part.notes]
    captioned = any(part.samples["captions"].null_count < len(samples) for part in parts)
    downloaded = any("user.url" in part.samples.column_names for part in parts)
    if (captioned or downloaded) and any(layout.labels) and are_numbered(layout.labels):
        samples = with_columns(samples, {"label": pa.nulls(len(samples), pa.string())})
        notes.append(f"The numbered folders of {tree.source} are read as batches, not as classes.")
    by_folder = samples["label"]
    for part in parts:
        samples = with_described(samples, part.samples)
    if layout.has_classes and len(
        moved := samples["source"].filter(pc.not_equal(samples["label"], by_folder))
    ):
        notes.append(
            f"A file's label replaces the folder's for {counted(len(moved), 'image')}, such as {moved[0]}."
        )
    classes = (
        []
        if samples["label"] == by_folder
        else as_numbered(pc.unique(samples["label"]).drop_null().to_pylist())
    )
    skipped = others.filter(pc.invert(pc.is_in(others, pa.array(used, pa.string()))))
    return Found(samples, classes=classes, notes=notes), skipped


def _images_and_others(tree: Tree, opener: Opener) -> tuple[pa.Table, pa.ChunkedArray]:
    """Where there are only archives, as in ImageNet's tar of tars, each stands for a folder."""
    chosen = are_images(tree.files)
    images, others = [tree.files.filter(chosen)], tree.files["key"].filter(~chosen)
    if chosen.any():
        return images[0], others
    for entry in from_table(tree.files):
        if ending := is_archive_name(entry.key):
            inner = opener.archive(entry, tree)
            folder = entry.key[: ending.start()]
            if inner.wrapper() == (name := folder.rsplit("/", 1)[-1]):
                inner = inner.under(name)
            found = _images_and_others(inner, opener)[0]
            images.append(
                with_columns(found, {"key": pc.binary_join_element_wise(folder, found["key"], "/")})
            )
    return pa.concat_tables(images), others.slice(0, 0)


def _are_assigned(samples: pa.Table) -> pa.ChunkedArray:
    return pc.or_(samples["split"].is_valid(), samples["split"].null_count == len(samples))


def _class_notes(samples: pa.Table, layout: Layout, tree: Tree, skipped: pa.Array) -> list[str]:
    where, notes = tree.source, []
    loose = samples["label"].is_null()
    if "labels" in samples.column_names:
        loose = pc.and_(loose, samples["labels"].is_null())
    loose = pc.and_(loose, _are_assigned(samples))
    for own in pc.value_counts(
        pc.replace_substring_regex(samples["key"].filter(loose), "[^/]*$", "")
    ).to_pylist()[:8]:
        folder, count = f"{where}/{own['values']}", counted(own["counts"], "image")
        notes.append(
            f"{folder} has {count} outside any class folder, so without a label; to label them, move each "
            f"into {folder}<class>/, or list them in a table source with path, label and split columns."
        )
    only, *more = set(layout.labels)
    if only and not more and not any(layout.splits) and only not in map(basename, layout.folders):
        inner = f"{where}/{min(layout.class_parents)}".rstrip("/")
        notes.append(
            f"{where} has the one class {only}; if its sub-folders are the classes, name {inner}/{only}."
        )
    if empty := _empty_classes(layout, [*tree.bare_folders, *pc.unique(folders_of(skipped)).to_pylist()]):
        notes.append(f"These class folders of {where} hold no image: {some(empty)}.")
    if layout.doubtful:
        notes.append(
            f"In {where}, {some(layout.doubtful)} is read as a class; if it is a split, give the source "
            f"split_folders: [{basename(layout.doubtful[0])}]."
        )
    return notes


def _empty_classes(layout: Layout, folders: list[str]) -> list[str]:
    """Those of the folders, or of the folders above them, that lie beside class folders and hold no image."""
    if not folders:
        return []
    held = {above for folder in layout.folders for above in lineage(folder)}
    candidates = {above for folder in folders for above in lineage(folder)} - held
    return sorted(folder for folder in candidates if dirname(folder) in layout.class_parents)
