"""k-nearest-neighbour search: exact, or in near-linear time."""

from shardmill.knn.graph import search
from shardmill.knn.job import Neighbors

__all__ = ["Neighbors", "search"]
