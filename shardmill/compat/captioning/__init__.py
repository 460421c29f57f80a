"""ImageCaptioning.pytorch's data code: see docs/compat/captioning.md."""

from shardmill.compat.captioning.dataset import Dataset
from shardmill.compat.captioning.loader import DataLoader
from shardmill.compat.captioning.prepro import prepro_labels
from shardmill.compat.captioning.sampler import MySampler
from shardmill.compat.captioning.stores import HybridLoader

__all__ = ["DataLoader", "Dataset", "HybridLoader", "MySampler", "prepro_labels"]
