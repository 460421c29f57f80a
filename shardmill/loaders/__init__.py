"""Published datasets, loaded into PyTorch."""

from shardmill.loaders.prefetch import Prefetcher

__all__ = ["Prefetcher"]
