"""A Hugging Face repository of images or of tars, read as the folder that it is."""

from dataclasses import dataclass, fields
from posixpath import dirname

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.recipe.sources import FolderSource, HuggingFaceSource, WebDatasetSource
from shardmill.samples.schema import with_columns
from shardmill.sources.files.entries import each, shared_folder, to_table
from shardmill.sources.files.opener import Opener
from shardmill.sources.files.trees import ArchiveTree, Tree
from shardmill.sources.limits import Allowance
from shardmill.sources.readers.folder import list_folder
from shardmill.sources.readers.hub_files import Repository
from shardmill.sources.readers.hub_layout import Selection
from shardmill.sources.readers.webdataset import list_webdataset
from shardmill.sources.result import Found
from shardmill.sources.splits import split_in_path
from shardmill.threads import thread_map

_DOWNLOADS_AT_ONCE = 8


class _Files(ArchiveTree):
    def wrapper(self) -> None:
        """Keys must not depend on which splits were fetched."""


@dataclass
class _Fetched(Opener):
    """An opener whose one tree is at hand."""

    fetched: Tree | None = None

    def tree(self, uri: str, sha256: str | None = None) -> Tree:
        return self.fetched or super().tree(uri, sha256)


def list_own_files(
    repository: Repository, selection: Selection, paths: list[str], source: HuggingFaceSource, opener: Opener
) -> Found:
    """`paths` are those of the selection's files that are wanted."""
    root = _root([*selection.splits, *selection.beside])
    stems = {path.rpartition(".")[0] for path in selection.splits.keys() - set(paths)}
    paths = paths + [path for path in selection.beside if path.rpartition(".")[0] not in stems]
    fetched = list(thread_map(lambda path: repository.files[path](), paths, _DOWNLOADS_AT_ONCE))
    members = to_table(
        entry._replace(key=path.removeprefix(root), source=f"{repository.name}/{path}")
        for path, entry in zip(paths, fetched, strict=True)
    )
    allowance = Allowance.of(repository.name, pc.sum(members["length"]).as_py() or 0)
    shared = {field.name: getattr(opener, field.name) for field in fields(Opener) if field.init}
    opener = _Fetched(
        **shared, fetched=_Files(f"{repository.name}/{root}".rstrip("/"), members, 0, allowance)
    )
    if selection.kind == "webdataset":
        found = list_webdataset(WebDatasetSource(uri=repository.name, split=source.split), opener)
    else:
        folders = _split_folders(selection.splits, root)
        found = list_folder(
            FolderSource(uri=repository.name, split=source.split, split_folders=folders), opener
        )
    splits = {f"{repository.name}/{path}": split for path, split in selection.splits.items()}
    if any(splits.values()):
        own = pa.array((_split_at(place, splits) for place in each(found.samples["source"])), pa.string())
        found.samples = with_columns(found.samples, {"split": own})
    return found


def _root(paths: list[str]) -> str:
    """The folders that hold everything, up to one that names a split."""
    root = ""
    for name in shared_folder(pa.array(paths)).split("/")[:-1]:
        if split_in_path(name):
            break
        root += f"{name}/"
    return root


def _split_folders(splits: dict[str, str | None], root: str) -> list[str] | None:
    """The top folders, if each is one of the card's splits. Whatever their names, they are no classes."""
    inner = {path.removeprefix(root): split for path, split in splits.items()}
    pairs = {(path.partition("/")[0] if "/" in path else "", split) for path, split in inner.items()}
    folders = sorted({folder for folder, split in pairs if folder and split})
    return folders if len(pairs) == len(folders) == len(set(splits.values())) > 1 else None


def _split_at(place: str, splits: dict[str, str | None]) -> str | None:
    """The split of a file, or of the archive that holds it."""
    while place not in splits and place != (above := dirname(place)):
        place = above
    return splits.get(place)
