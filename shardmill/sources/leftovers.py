"""Images that lie under a source and that its annotations don't name."""

from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.sources import Source
from shardmill.samples.codes import some, whole
from shardmill.sources.files.images import IMAGE_NAME
from shardmill.sources.files.opener import Opener
from shardmill.sources.result import counted


def leftover_notes(sources: list[Source], samples: pa.Table, opener: Opener) -> list[str]:
    """Sources may share a folder, so an image counts only if none of them lists it."""
    notes = []
    for uri, sha256 in dict.fromkeys(
        (source.uri, source.sha256)
        for source in sources
        if source.kind in ("coco", "karpathy") and not source.only
    ):
        with suppress(InputError):  # a web address, or a folder that is closed to this user
            tree = opener.root(uri, sha256)
            keys = tree.keys.filter(pc.match_substring_regex(tree.keys, IMAGE_NAME, ignore_case=True))
            listed = pc.is_in(pc.binary_join_element_wise(tree.source, keys, "/"), whole(samples["source"]))
            if len(left := keys.filter(pc.invert(listed))):
                names = some(left.sort().to_pylist(), 3)
                notes.append(
                    f"Left out {counted(len(left), 'image')} in {tree.source} that no annotation "
                    f"file lists: {names}."
                )
    return notes
