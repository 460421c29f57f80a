"""Freeing old versions, and then the cache and downloads that no remaining version uses."""

from shardmill.store.gc.collecting import Garbage, check_store, collect
from shardmill.store.gc.plan import Policy

__all__ = ["Garbage", "Policy", "check_store", "collect"]
