"""Ingest: read or download each image once, hash it, decode it, and keep what later stages need."""

from shardmill.ingest.indexes import VERSION
from shardmill.ingest.joining import Joined, forget, join
from shardmill.ingest.measuring import start_decoders
from shardmill.ingest.part import ingest_part
from shardmill.ingest.planning import Plan, parts_at_once, plan

__all__ = [
    "VERSION",
    "Joined",
    "Plan",
    "forget",
    "ingest_part",
    "join",
    "parts_at_once",
    "plan",
    "start_decoders",
]
