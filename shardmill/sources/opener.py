"""From a location in a recipe to a file or a tree, downloading and unpacking on the way."""

import os
import re
from dataclasses import dataclass, field

from shardmill.errors import InputError
from shardmill.sources.entries import Entry
from shardmill.sources.trees import FolderTree, Tree
from shardmill.store.objects import Store

is_archive = re.compile(r"(?i)\.(zip|tar|tgz|tar\.gz)$").search


@dataclass
class Opener:
    store: Store
    uses: set[str] = field(default_factory=set)

    def tree(self, uri: str, sha256: str | None = None) -> Tree:
        if not os.path.isdir(uri):
            raise InputError(f"{uri} does not exist; check the path.")
        return FolderTree(uri, self.store.url)

    def archive(self, entry: Entry, within: Tree | None = None) -> Tree:
        raise InputError(f"{entry.source} is an archive; unpack it.")
