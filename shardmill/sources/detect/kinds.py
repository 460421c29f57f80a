"""What kind of source a path is, from its names and the start of a few files."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from posixpath import splitext

import pyarrow.parquet as pq

from shardmill.errors import InputError
from shardmill.recipe.sources import HUB_PREFIX
from shardmill.sources.detect.coco_layout import annotation_kind
from shardmill.sources.detect.readings import Options, Survey
from shardmill.sources.detect.table_layout import table_options
from shardmill.sources.detect.tree_readings import best_reading
from shardmill.sources.files.entries import Entry
from shardmill.sources.files.images import IMAGE_NAME, IMAGE_SUFFIXES
from shardmill.sources.files.opener import Opener, below, names_archive, parent_of
from shardmill.sources.files.trees import ArchiveTree, Tree
from shardmill.sources.readers.cifar_batches import BATCH_NAME
from shardmill.sources.readers.webdataset import key_and_suffix
from shardmill.sources.readers.yolo_files import is_yolo_description
from shardmill.sources.sidecars import find_sidecars
from shardmill.sources.tables.parquet import holds_bytes, parquet_errors
from shardmill.sources.tables.parsing import TABLE_SUFFIX
from shardmill.store import files
from shardmill.store.objects import Store, open_store
from shardmill.store.versions import LATEST, MANIFEST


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
    if is_yolo_description(entry):
        return [{"kind": "yolo", "uri": uri}]
    if entry.name.lower().endswith(".json") and (kind := annotation_kind(entry)):
        folder = parent_of(uri)
        in_annotations = folder.lower().endswith("/annotations")
        return [{"kind": kind, "uri": parent_of(folder) if in_annotations else folder, "annotations": uri}]
    if entry.name.lower().endswith(".parquet") and _holds_images(entry):
        return [{"kind": "huggingface", "uri": uri}]
    return [_lone_table(uri, entry, opener)]


def _tree(uri: str, tree: Tree, opener: Opener) -> list[Options]:
    survey = Survey(uri, tree, opener)
    named = survey.named

    def whole(kind: str) -> list[Options]:
        return [{"kind": kind, "uri": uri}]

    if not isinstance(tree, ArchiveTree) and (
        named(f"^{LATEST}$") or (named(f"^{MANIFEST}$") and named("^webdataset/"))
    ):
        return whole("webdataset")
    if not len(survey.images):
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
    if isinstance(tree, ArchiveTree) and _is_shard(survey):
        return whole("webdataset")
    return best_reading(survey).sources


def _is_shard(survey: Survey) -> bool:
    """Class folders with a note beside each photo stay class folders, and YOLO's labels are no captions."""
    numbered = bool(survey.named(r"\.cls$"))
    if not (numbered or len(survey.image_folders) == 1) or not _has_sidecars(survey.tree):
        return False
    if not numbered and (survey.named(r"\.(csv|jsonl|parquet)$") or _has_dotted_names(survey)):
        return False
    return (
        numbered
        or bool(find_sidecars(survey.tree, survey.images, survey.others).keys)
        or not (survey.named(r"\.txt$") or ".zip" in survey.uri.lower())
    )


def _has_dotted_names(survey: Survey) -> bool:
    """Whether a.1.jpg and a.2.jpg have a caption each. As a shard's members, they would be one sample."""
    beside = survey.named(r"\.[^/]*\.(txt|json)$")
    dotted = {splitext(key)[0] for key in beside} & {splitext(key)[0] for key in survey.image_list}
    keys = [match[1] for match in map(key_and_suffix, dotted) if match]
    return len(set(keys)) < len(keys)


def _lone_table(uri: str, entry: Entry, opener: Opener) -> Options:
    """With the folder near it that holds its images. Only a local folder is cheap to glance at."""
    beside = opener.tree(parent_of(uri)) if files.is_local(uri) else None
    return {"kind": "table", "uri": uri} | {
        option: below(parent_of(uri), value) if option == "root" else value
        for option, value in table_options(entry, beside).items()
    }


def _has_sidecars(tar: Tree) -> bool:
    """As in WebDataset, a sample's key ends at the first dot of its name."""
    members = [match.groups() for match in map(key_and_suffix, tar.keys.to_pylist()) if match]
    pictured = {key for key, suffix in members if suffix.rpartition(".")[2].lower() in IMAGE_SUFFIXES}
    return any(suffix in ("cls", "txt", "json") and key in pictured for key, suffix in members)


def _holds_images(entry: Entry) -> bool:
    with entry.open() as file, parquet_errors(entry.source):
        return any(map(holds_bytes, pq.read_schema(file).types))
