"""The list stage: folders, tables, archives and annotation files as one table of samples."""

from shardmill.sources.detect.kinds import recognise
from shardmill.sources.detect.starter import name_for, starter_recipe
from shardmill.sources.listing import Listing, list_recipe
from shardmill.sources.tables.in_memory import tables_as_files

__all__ = ["Listing", "list_recipe", "name_for", "recognise", "starter_recipe", "tables_as_files"]
