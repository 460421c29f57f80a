"""What kind of source a path is, from a glance at its names and at the start of a few files."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from posixpath import dirname

import pyarrow.parquet as pq

from shardmill.errors import InputError
from shardmill.recipe.sources import HUB_PREFIX
from shardmill.sources.detect.table_layout import Options, labelling_tables, table_options
from shardmill.sources.files.entries import Entry
from shardmill.sources.files.images import IMAGE_NAME
from shardmill.sources.files.opener import Opener, below, names_archive, parent_of
from shardmill.sources.files.trees import ArchiveTree, Tree
from shardmill.sources.readers.cifar_batches import BATCH_NAME
from shardmill.sources.splits import split_in_path
from shardmill.sources.tables.parquet import holds_bytes, parquet_errors
from shardmill.sources.tables.parsing import TABLE_SUFFIX
from shardmill.store import files
from shardmill.store.objects import Store, open_store
from shardmill.store.versions import LATEST, MANIFEST

_PEEK_BYTES = 1 << 16
_MOST_PEEKS = 24
_COCO_TASK = re.compile(r"^(instances|person_keypoints|captions|stuff)_")


def recognise(path: str, store: Store | None = None) -> list[Options]:
    """The sources of a recipe for a folder, a file, an archive or a URL."""
    uri = files.absolute(path)
    if uri.startswith(HUB_PREFIX):
        return [{"kind": "huggingface", "uri": uri}]
    if re.search(r"\{.*\}.*\.(tar|tgz|tar\.gz)($|\?)", uri):
        return [{"kind": "webdataset", "uri": uri}]
    with working_store(uri, store) as working, closing(Opener(working)) as opener:
        opened = opener.open(uri)
        return _file(uri, opened, opener) if isinstance(opened, Entry) else _tree(uri, opened, opener)


@contextmanager
def working_store(uri: str, store: Store | None = None) -> Iterator[Store]:
    """What is fetched or unpacked goes where the run will find it. A look at plain files leaves nothing."""
    if store or files.is_web(uri) or names_archive(uri):
        yield store or open_store(None)
        return
    with tempfile.TemporaryDirectory(prefix="shardmill-") as folder:
        yield Store(folder)


def _file(uri: str, entry: Entry, opener: Opener) -> list[Options]:
    if re.search(rf"(?i){BATCH_NAME}|\.bin$", entry.name):
        return [{"kind": "cifar", "uri": uri}]
    if re.search(f"(?i){IMAGE_NAME}", entry.name):
        raise InputError(f"{entry.source} is one image; name the folder that holds it.")
    if entry.name.lower().endswith(".json") and (kind := _annotation_kind(entry)):
        folder = parent_of(uri)
        in_annotations = folder.lower().endswith("/annotations")
        return [{"kind": kind, "uri": parent_of(folder) if in_annotations else folder, "annotations": uri}]
    if entry.name.lower().endswith(".parquet") and _holds_images(entry):
        return [{"kind": "huggingface", "uri": uri}]
    return [_lone_table(uri, entry, opener)]


def _tree(uri: str, tree: Tree, opener: Opener) -> list[Options]:
    keys = sorted(tree.glance())

    def named(pattern: str) -> list[str]:
        return list(filter(re.compile(pattern, re.IGNORECASE).search, keys))

    def whole(kind: str) -> list[Options]:
        return [{"kind": kind, "uri": uri}]

    if not isinstance(tree, ArchiveTree) and (LATEST in keys or (MANIFEST in keys and named("^webdataset/"))):
        return whole("webdataset")
    if not (images := named(IMAGE_NAME)):
        if tars := named(r"\.(tar|tgz|tar\.gz)$"):
            return whole(
                "webdataset" if _has_sidecars(opener.archive(tree.entry(tars[0]), tree)) else "folder"
            )
        if len(zips := named(r"\.zip$")) == 1 and not named(f"{BATCH_NAME}|{TABLE_SUFFIX}"):
            return _tree(below(uri, zips[0]), opener.archive(tree.entry(zips[0]), tree), opener)
        if named(BATCH_NAME):
            return whole("cifar")
        if (parquets := named(r"\.parquet$")) and _holds_images(tree.entry(parquets[0])):
            return whole("huggingface")
        return whole("table" if named(TABLE_SUFFIX) else "folder")
    stems = {key.rpartition(".")[0] for key in images}
    documents = [key for key in named(r"^([^/]+/){0,2}[^/]+\.json$") if key[:-5] not in stems]
    if annotated := _annotated(uri, tree, documents[:_MOST_PEEKS], images):
        return annotated
    if (xml := named(r"\.xml$")) and b"<annotation" in _ends(tree.entry(xml[0])):
        return whole("voc")
    # Class folders with a note beside each photo are still class folders.
    numbered_or_flat = named(r"\.cls$") or len(set(map(dirname, images))) == 1
    if isinstance(tree, ArchiveTree) and numbered_or_flat and _has_sidecars(tree):
        return whole("webdataset")
    tables = labelling_tables(tree, named(TABLE_SUFFIX), images)
    return [_placed(uri, source) for source in tables] or whole("folder")


def _placed(uri: str, source: Options) -> Options:
    return source | {option: below(uri, source[option]) for option in source.keys() & {"uri", "root"}}


def _lone_table(uri: str, entry: Entry, opener: Opener) -> Options:
    """With the folder near it that holds its images. Only a local folder is cheap to glance at."""
    beside = opener.tree(parent_of(uri)) if files.is_local(uri) else None
    return {"kind": "table", "uri": uri} | {
        option: below(parent_of(uri), value) if option == "root" else value
        for option, value in table_options(entry, beside).items()
    }


def _ends(entry: Entry) -> bytes:
    """The start and the end of a file, in ASCII even if it is UTF-16."""
    if entry.uri is None:
        return b""
    with entry.open() as file:
        head = file.read(_PEEK_BYTES)
        file.seek(max(len(head), (entry.length or 0) - _PEEK_BYTES))
        return (head + file.read(_PEEK_BYTES)).replace(b"\0", b"")


def _annotation_kind(entry: Entry) -> str | None:
    ends = _ends(entry)
    if b'"sentences"' in ends and b'"images"' in ends:
        return "karpathy"
    return "coco" if re.search(rb'"(images|categories)"\s*:\s*\[', ends) and b'"image_id"' in ends else None


def _annotated(uri: str, tree: Tree, documents: list[str], images: list[str]) -> list[Options]:
    kinds = {key: _annotation_kind(tree.entry(key)) for key in documents}
    groups = defaultdict(list)
    # Instances come first, since the first file's categories number the classes.
    for key in sorted((key for key in kinds if kinds[key] == "coco"), key=lambda key: "instances" not in key):
        groups[dirname(key), _COCO_TASK.sub("", key.rsplit("/", 1)[-1][:-5])].append(key)
    if not groups:
        captions = [key for key in kinds if kinds[key] == "karpathy"]
        return [{"kind": "karpathy", "uri": uri, "annotations": below(uri, key)} for key in captions[:1]]
    folders = sorted(set(map(dirname, images)))
    homes = {
        (folder, name): next(
            (each for each in folders if each.rsplit("/", 1)[-1] == name or each == folder), None
        )
        for folder, name in sorted(groups)
    }
    # COCO's annotations come in one zip, and people fetch only some of the images.
    chosen = [group for group in homes if homes[group] is not None] or list(homes)
    sources = []
    for group in chosen:
        annotations = [below(uri, key) for key in groups[group]]
        source = {"kind": "coco", "uri": below(uri, homes[group] or ""), "annotations": annotations}
        split = split_in_path("/".join(group))
        sources.append(
            source | ({} if len(chosen) == 1 else {"split": split} if split else {"name": "/".join(group)})
        )
    return sources


def _has_sidecars(tar: Tree) -> bool:
    keys = tar.glance()
    stems = {key.rpartition(".")[0] for key in keys if re.search(f"(?i){IMAGE_NAME}", key)}
    return any(key.endswith((".cls", ".txt", ".json")) and key.rpartition(".")[0] in stems for key in keys)


def _holds_images(entry: Entry) -> bool:
    with entry.open() as file, parquet_errors(entry.source):
        return any(map(holds_bytes, pq.read_schema(file).types))
