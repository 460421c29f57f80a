"""Published datasets, loaded into PyTorch."""

from shardmill.loaders.dataset import ShardDataset
from shardmill.loaders.loader import ShardLoader
from shardmill.loaders.prefetch import Prefetcher
from shardmill.loaders.views import Augment

__all__ = ["Augment", "Prefetcher", "ShardDataset", "ShardLoader"]
