"""A folder of images: `<class>/…/<image>`, the same under split folders, or flat and unlabelled."""

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.sources import FolderSource
from shardmill.samples.schema import with_columns
from shardmill.sources.archives import is_archive_name
from shardmill.sources.entries import from_table
from shardmill.sources.found import Found, counted, some
from shardmill.sources.opener import Opener
from shardmill.sources.pictures import IMAGE_SUFFIXES, are_images, suffixes
from shardmill.sources.splits import FOLDER_SPLITS
from shardmill.sources.trees import ArchiveTree, Tree


def list_folder(source: FolderSource, opener: Opener) -> Found:
    tree = opener.tree(source.uri, source.sha256)
    tree = tree.unwrapped() if isinstance(tree, ArchiveTree) else tree
    images, others = _images_and_others(tree, opener)
    if not len(images):
        raise InputError(
            f"{tree.source} holds no images ({', '.join(IMAGE_SUFFIXES[:9])} and the like); name a folder "
            "that does, or run `shardmill init` on it to recognise another kind of source."
        )
    notes = []
    if len(others):
        kinds = sorted(
            f".{ending}" if ending else "no suffix" for ending in set(suffixes(others).to_pylist())
        )
        notes.append(
            f"Passed over {counted(len(others), 'file')} in {tree.source}: not images ({some(kinds)})."
        )
    samples = _arrange(images, tree.source, notes)
    if source.label is not None:
        return Found(with_columns(samples, {"label": pa.repeat(source.label, len(samples))}), notes=notes)
    return Found(samples, notes=notes + _label_notes(samples, tree.source))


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


def _arrange(images: pa.Table, where: str, notes: list[str]) -> pa.Table:
    """Split and label from each path, in the order of torchvision's ImageFolder."""
    keys = images["key"]
    parts = pc.extract_regex(keys, r"(?s)^(?:(?P<top>[^/]*)/)?(?:(?P<next>[^/]*)/)?")
    top, below = pc.struct_field(parts, "top"), pc.struct_field(parts, "next")
    top = pc.if_else(pc.equal(top, ".."), "", top)  # a member that leaves its archive names no class
    order = {
        "top": top,
        "below": below,
        "folder": pc.replace_substring_regex(keys, "/?[^/]*$", ""),
        "key": keys,
    }
    if splits := _split_folders(top, below):
        place = pc.index_in(top, pa.array([*splits, ""]))
        columns = {"split": pa.array([*map(str.lower, splits), None]).take(place), "label": below}
        order = {"place": place} | order
        listed = place.is_valid()
        if strays := sorted(pc.unique(top.filter(pc.invert(listed))).to_pylist()):
            notes.append(
                f"Passed over {some(strays)} in {where}, beside its split folders; add a source for each "
                "that you want."
            )
    else:
        del order["below"]
        columns, listed = {"label": top}, top.is_valid()
    rows = pc.sort_indices(pa.table(order), [(name, "ascending") for name in order])
    return with_columns(images, columns).take(rows.filter(listed.take(rows).combine_chunks()))


def _split_folders(top: pa.ChunkedArray, below: pa.ChunkedArray) -> list[str]:
    """The folders that are splits. A `train` among `bus` and `car` is a class."""
    folders = set(pc.unique(top).to_pylist()) - {""}
    splits = {name for name in folders if name.lower() in FOLDER_SPLITS}
    shallow = set(pc.unique(top.filter(pc.equal(below, ""))).to_pylist())
    if (
        splits == folders
        or len(splits) > 1
        or (splits and not splits & shallow and folders - splits <= shallow)
    ):
        return sorted(splits, key=lambda name: (FOLDER_SPLITS.index(name.lower()), name))
    return []


def _label_notes(samples: pa.Table, where: str) -> list[str]:
    loose = samples.filter(pc.equal(samples["label"], ""))
    if len(loose) == len(samples):
        return []
    notes = []
    for split in pc.value_counts(pc.replace_substring_regex(loose["key"], "[^/]*$", "")).to_pylist():
        folder, count = f"{where}/{split['values']}", counted(split["counts"], "image")
        notes.append(
            f"{folder} has {count} outside any class folder, so without a label; to label them, move each "
            f"into {folder}<class>/, or list them in a table source with path, label and split columns."
        )
    labels = set(pc.unique(samples["label"]).to_pylist())
    if len(labels) == 1 and "split" not in samples.column_names:
        (only,) = labels
        if pc.all(pc.greater(pc.count_substring(samples["key"], "/"), 1)).as_py():
            notes.append(
                f"{where} has the one class {only}; if its sub-folders are the classes, name {where}/{only}."
            )
    return notes
