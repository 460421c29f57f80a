"""The order in which torchvision's ImageFolder, and the copies of it, read class folders."""

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.sources.files.trees import Tree


def in_class_folders(tree: Tree, endings: tuple[str, ...]) -> pa.Table:
    """The entries of the files with these endings, sorted, with the `class` of each."""
    pattern = rf"(?s)/.*\.({'|'.join(endings)})$"
    found = tree.files.filter(pc.match_substring_regex(tree.files["key"], pattern, ignore_case=True))
    if not len(found):
        raise InputError(f"{tree.source} has no images in class folders; put them in {tree.source}/<class>/.")
    found = found.append_column("class", pc.replace_substring_regex(found["key"], "(?s)/.*", ""))
    found = found.append_column("folder", pc.replace_substring_regex(found["key"], "/[^/]*$", ""))
    return found.sort_by([(column, "ascending") for column in ("class", "folder", "key")])
