"""A folder of images: `<class>/…/<image>`, the same under split folders, or flat and unlabelled."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.sources import FolderSource
from shardmill.samples.codes import some
from shardmill.samples.schema import with_columns
from shardmill.sources.files.archives import is_archive_name
from shardmill.sources.files.entries import from_table, shared_folder
from shardmill.sources.files.images import IMAGE_SUFFIXES, are_images, suffixes
from shardmill.sources.files.opener import Opener
from shardmill.sources.files.trees import ArchiveTree, Tree
from shardmill.sources.result import Found, counted
from shardmill.sources.splits import FOLDER_SPLITS, twin_splits
from shardmill.sources.tables.parsing import TABLE_SUFFIX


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
        notes.append(f"Skipped {counted(len(others), 'file')} in {tree.source}: not images ({some(kinds)}).")
    samples = _arrange(images, tree.source, notes)
    if source.label is not None:
        return Found(with_columns(samples, {"label": pa.repeat(source.label, len(samples))}), notes=notes)
    tables = others.filter(pc.match_substring_regex(others, TABLE_SUFFIX, ignore_case=True))
    if len(tables) and pc.all(pc.equal(samples["label"], "")).as_py():
        table = f"{tree.source}/{pc.min(tables)}"
        notes.append(f"If {table} labels these images, `shardmill init` on that file writes their recipe.")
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
    paths = _unwrapped(keys)
    top, below = _first_folders(paths)
    if splits := _split_folders(top, below):
        below = _first_folders(_without_fillers(paths, top, below, splits))[1]
    order = {
        "top": top,
        "below": below,
        "folder": pc.replace_substring_regex(keys, "/?[^/]*$", ""),
        "key": keys,
    }
    if splits:
        place = pc.index_in(top, pa.array([*splits, ""]))
        columns = {"split": pa.array([*splits.values(), None]).take(place), "label": below}
        order = {"place": place} | order
        listed = place.is_valid()
        if strays := sorted(pc.unique(top.filter(pc.invert(listed))).to_pylist()):
            notes.append(
                f"Skipped {some(strays)} in {where}, beside its split folders; add a source for each "
                "that you want."
            )
    else:
        del order["below"]
        columns, listed = {"label": top}, top.is_valid()
        inner = set(pc.unique(words := pc.utf8_lower(below)).to_pylist())
        if len(inner) > 1 and inner <= set(FOLDER_SPLITS):  # <class>/<split>/<image>
            columns["split"] = words
    rows = pc.sort_indices(pa.table(order), [(name, "ascending") for name in order])
    return with_columns(images, columns).take(rows.filter(listed.take(rows).combine_chunks()))


def _first_folders(paths: pa.ChunkedArray) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
    """The two outermost folders of each path. One that it lacks is an empty string."""
    parts = pc.extract_regex(paths, r"(?s)^(?:(?P<top>[^/]*)/)?(?:(?P<next>[^/]*)/)?")
    top, below = pc.struct_field(parts, "top"), pc.struct_field(parts, "next")
    return pc.if_else(pc.equal(top, ".."), "", top), below  # a member that leaves its archive names no class


def _unwrapped(keys: pa.ChunkedArray) -> pa.ChunkedArray:
    """Paths from where the splits part, when unpacking has left folders around them."""
    if not (wrapper := shared_folder(keys)):
        return keys
    inner = pc.utf8_slice_codeunits(keys, len(wrapper))
    return inner if len(_split_folders(*_first_folders(inner))) > 1 else keys


def _without_fillers(
    paths: pa.ChunkedArray, top: pa.ChunkedArray, below: pa.ChunkedArray, splits: Iterable[str]
) -> pa.ChunkedArray:
    """A split's only folder is no class when it is `train/train` or `val/images`."""
    for split in splits:
        inner = pc.unique(below.filter(pc.equal(top, split))).to_pylist()
        if len(inner) == 1 and inner[0].lower() in (split.lower(), "images"):
            shorter = pc.replace_substring(paths, f"{split}/{inner[0]}/", f"{split}/", max_replacements=1)
            paths = pc.if_else(pc.equal(top, split), shorter, paths)
    return paths


def _split_folders(top: pa.ChunkedArray, below: pa.ChunkedArray) -> dict[str, str]:
    """The folders that are splits, each with its word. A `train` among `bus` and `car` is a class."""
    folders = set(pc.unique(top).to_pylist()) - {""}
    plain = {name for name in folders if name.lower() in FOLDER_SPLITS}
    shallow = set(pc.unique(top.filter(pc.equal(below, ""))).to_pylist())
    if plain == folders or len(plain) > 1 or (plain and not plain & shallow and folders - plain <= shallow):
        splits = {name: name.lower() for name in plain}
    else:
        splits = twin_splits(folders)
    return dict(sorted(splits.items(), key=lambda pair: (FOLDER_SPLITS.index(pair[1]), pair[0])))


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
