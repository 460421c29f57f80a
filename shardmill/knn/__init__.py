"""Exact k-nearest-neighbour search."""

from shardmill.knn.graph import search
from shardmill.knn.job import Neighbors

__all__ = ["Neighbors", "search"]
