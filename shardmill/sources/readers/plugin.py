"""A kind of source that an installed package adds. Its rows are read as a table's are."""

from shardmill.errors import InputError, ShardmillError
from shardmill.recipe.sources import SourcePlugin, TableSource
from shardmill.sources.files.opener import Opener, names_archive, parent_of
from shardmill.sources.files.trees import Tree, WebTree
from shardmill.sources.readers.table import list_rows
from shardmill.sources.result import Found
from shardmill.sources.tables.in_memory import to_arrow
from shardmill.sources.tables.locations import is_in_bucket
from shardmill.store import files


def list_plugin(source: SourcePlugin, opener: Opener) -> Found:
    name = f"The {source.kind} source {files.redact(source.uri)}"
    root = _root(source, opener)
    try:
        table = to_arrow(source.rows(), name)
    except ShardmillError:
        raise
    except Exception as error:
        problem = files.redact(f"{type(error).__name__}: {error}")
        raise InputError(f"{name} can't be listed by its plug-in ({problem}).") from None
    return list_rows(table, name, TableSource(uri=source.uri), root, opener)


def _root(source: SourcePlugin, opener: Opener) -> Tree:
    """`uri` may mean something to the plug-in alone, such as a database."""
    uri = files.absolute(source.uri)
    if not (files.is_local(uri) or is_in_bucket(uri)):
        return opener.root(uri, source.sha256) if files.is_web(uri) else WebTree(uri)
    if (names_archive(uri) or files.exists(uri)) and isinstance(
        opened := opener.open(uri, source.sha256), Tree
    ):
        return opened
    return opener.tree(parent_of(uri))
