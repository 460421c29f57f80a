"""The list stage: folders, tables, archives and annotation files as one table of samples."""

from shardmill.sources.listing import Listing, list_recipe

__all__ = ["Listing", "list_recipe"]
