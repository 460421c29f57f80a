"""Which of a tree's files are images. Only files whose names don't say are looked into."""

import itertools
import re
import unicodedata
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.schema import with_columns
from shardmill.sources.files.entries import MISSING, from_table
from shardmill.sources.files.trees import Tree
from shardmill.sources.tables.values import rewrite
from shardmill.store.locators import Locator, read_locators

IMAGE_SUFFIXES = (
    *("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "heic", "heif", "avif"),
    *("jpe", "jfif", "jif", "mpo", "apng", "dib", "hif", "jp2", "j2k", "jpx", "jpf"),
    *("ppm", "pgm", "pbm", "pnm", "tga", "pcx", "ico", "psd", "qoi", "sgi", "dds"),
)
IMAGE_NAME = rf"\.({'|'.join(IMAGE_SUFFIXES)})$"
# Camera raws and video thumbnails are here because they start as TIFF or JPEG files do.
_OTHER_SUFFIXES = (
    *("txt", "md", "csv", "tsv", "json", "jsonl", "xml", "yaml", "yml", "html", "pdf"),
    *("parquet", "npy", "npz"),
    *("mov", "mp4", "m4v", "avi", "mkv", "3gp", "aae", "xmp", "thm", "lrv", "zip", "tar", "gz", "py", "cls"),
    *("dng", "cr2", "cr3", "nef", "arw", "orf", "rw2", "raf", "pef", "srw"),
    *("part", "crdownload", "tmp", "bak"),
)
_starts_as_image = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|....ftyp(hei[cx]|mif1|avif)",
    re.DOTALL,
).match
_HEAD_BYTES = 16
_PEEKS = 64
_USUAL_SUFFIXES = ("jpg", "png", "jpeg", "JPG", "JPEG", "PNG", "tif", "tiff", "webp", "bmp")


def suffixes(keys: pa.ChunkedArray) -> pa.ChunkedArray:
    """Each name's last suffix in lower case, or an empty string."""
    found = pc.struct_field(pc.extract_regex(keys, r"\.(?P<suffix>[A-Za-z][A-Za-z0-9]{0,9}|3gp)$"), "suffix")
    return pc.ascii_lower(found.fill_null(""))


def find_images(tree: Tree, paths: pa.Array | pa.ChunkedArray | list[str]) -> pa.Table:
    """Like `Tree.find`, also for names that lack their suffix or spell accents as another system does."""
    found = tree.find(paths)
    respellings: list[Callable[[pa.Array], pa.Array]] = [
        partial(_in_form, "NFC"),
        partial(_in_form, "NFD"),
        *(partial(_with_suffix, suffix) for suffix in _USUAL_SUFFIXES),
    ]
    for respell in respellings:
        rows = np.flatnonzero(np.asarray(pc.equal(found["reason"], MISSING).fill_null(False)))
        if not len(rows):
            break
        keys = found["key"].take(rows).combine_chunks()
        if not (changed := np.asarray(pc.not_equal(tries := respell(keys), keys))).any():
            continue
        again = with_columns(tree.find(tries.filter(changed)), {"key": keys.filter(changed)})
        hits = np.flatnonzero(np.asarray(again["uri"].is_valid()))
        order = np.arange(len(found))
        order[rows[changed][hits]] = len(found) + hits
        found = pa.concat_tables([found, again]).take(order)
    return found


def _in_form(form: Literal["NFC", "NFD"], keys: pa.Array) -> pa.Array:
    return rewrite(keys, "[^ -~]", partial(unicodedata.normalize, form))


def _with_suffix(suffix: str, keys: pa.Array) -> pa.Array:
    named = pc.is_in(suffixes(keys), pa.array(IMAGE_SUFFIXES))
    return pc.if_else(named, keys, pc.binary_join_element_wise(keys, suffix, "."))


def are_images(entries: pa.Table) -> np.ndarray:
    """A mask over a table of entries."""
    endings = suffixes(entries["key"])
    chosen = np.array(pc.is_in(endings, pa.array(IMAGE_SUFFIXES)), bool)
    unknown = pc.invert(pc.is_in(endings, pa.array(IMAGE_SUFFIXES + _OTHER_SUFFIXES)))
    doubtful = pa.table({"row": np.arange(len(entries)), "ending": endings, "key": entries["key"]})
    doubtful = doubtful.filter(pc.and_(unknown, entries["uri"].is_valid())).sort_by("key")
    grouped = doubtful.group_by("ending", use_threads=False).aggregate([("row", "list")])
    groups = [np.asarray(group.values) for group in grouped["row_list"]]
    # A few files speak for a large group, so that S3 is not asked about each.
    peeked = [rows[:: -(-len(rows) // _PEEKS)] for rows in groups]
    heads = _heads(
        [
            Locator(entry.locator.uri, entry.offset or 0, min(entry.length or 0, _HEAD_BYTES))
            for entry in (from_table(entries.take(np.concatenate(peeked))) if groups else ())
        ]
    )
    verdicts = (isinstance(head, bytes) and bool(_starts_as_image(head)) for head in heads)
    for rows, seen in zip(groups, peeked, strict=True):
        own = list(itertools.islice(verdicts, len(seen)))
        chosen[rows] = own if len(seen) == len(rows) else any(own)
    return chosen


def _heads(locators: list[Locator]) -> list[bytes | OSError]:
    """A file that is closed to this user, or archived in Glacier, must not end the listing."""
    try:
        return list(read_locators(locators))
    except PermissionError as error:
        return [error] if len(locators) == 1 else [head for one in locators for head in _heads([one])]
