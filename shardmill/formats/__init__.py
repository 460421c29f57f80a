"""The output formats: their writers, and the index by which they are read."""

from shardmill.formats.index import read_kept
from shardmill.formats.registry import writer_class

__all__ = ["read_kept", "writer_class"]
