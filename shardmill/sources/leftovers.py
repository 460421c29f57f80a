"""Images that lie under a source and that its tables or annotations don't name."""

import os
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.sources import Source
from shardmill.samples.codes import whole
from shardmill.sources.files.entries import printable
from shardmill.sources.files.images import IMAGE_NAME
from shardmill.sources.files.opener import Opener
from shardmill.sources.folders import folders_of
from shardmill.sources.result import counted


def leftover_notes(sources: list[Source], samples: pa.Table, opener: Opener) -> list[str]:
    """Sources may share a folder, so an image counts only if none of them lists it."""
    present: list[pa.Array] = []
    whole_sources = [source for source in sources if not source.only]
    for uri, sha256 in {(one.uri, one.sha256) for one in whole_sources if one.kind in ("coco", "karpathy")}:
        with suppress(InputError):  # a web address, or a folder that is closed to this user
            tree = opener.root(uri, sha256)
            present.append(pc.binary_join_element_wise(tree.source, tree.keys, "/"))
    if any(one.kind == "table" and not one.masks for one in whole_sources):
        present.append(_neighbours(samples["uri"].filter(samples["offset"].is_null())))
    if not present:
        return []
    left = (found := pa.concat_arrays(present)).filter(pc.invert(pc.is_in(found, whole(samples["source"]))))
    left = pc.unique(left.filter(pc.match_substring_regex(left, IMAGE_NAME, ignore_case=True))).sort()
    if not len(left):
        return []
    return [
        f"Left out {counted(len(left), 'image')} that no table or annotation file lists, such as {left[0]}."
    ]


def _neighbours(uris: pa.ChunkedArray) -> pa.Array:
    """The files in the same local folders. A table's root may be a whole disk, so it isn't walked."""
    paths: list[str] = []
    for folder in pc.unique(folders_of(uris.filter(pc.starts_with(uris, "/")))).to_pylist():
        with suppress(OSError):
            paths += [f"{folder}/{printable(name)}" for name in os.listdir(folder) if name[0] != "."]
    return pa.array(paths, pa.string())
