"""Ingest: read or download each image once, hash it, decode it, and keep what later stages need."""

from shardmill.ingest.indexes import VERSION
from shardmill.ingest.joining import Joined, invalidate, join
from shardmill.ingest.measuring import start_decoders
from shardmill.ingest.originals import originals_of
from shardmill.ingest.part import ingest_part
from shardmill.ingest.planning import Plan, parts_at_once, plan

__all__ = [
    "VERSION",
    "Joined",
    "Plan",
    "ingest_part",
    "invalidate",
    "join",
    "originals_of",
    "parts_at_once",
    "plan",
    "start_decoders",
]
