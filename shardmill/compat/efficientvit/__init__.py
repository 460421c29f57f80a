"""EfficientViT's data provider: train, valid and test loaders, with a resolution for each training batch."""

from shardmill.compat.efficientvit.imagenet import ImageNetDataProvider
from shardmill.compat.efficientvit.provider import DataProvider, parse_image_size, random_drop_data

__all__ = ["DataProvider", "ImageNetDataProvider", "parse_image_size", "random_drop_data"]
