"""IC-GAN's data code: see docs/compat/icgan.md."""

from shardmill.compat.icgan.dataset import get_dataset_hdf5
from shardmill.compat.icgan.sampling import class_weights, get_dataloader

__all__ = ["class_weights", "get_dataloader", "get_dataset_hdf5"]
