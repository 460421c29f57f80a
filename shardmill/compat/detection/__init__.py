"""SageMakerCV's detection loader: padded batches of images, with boxes, masks and keypoints."""

from shardmill.compat.detection.batches import BatchCollator, ImageList
from shardmill.compat.detection.boxes import BoxList
from shardmill.compat.detection.catalog import build_dataset
from shardmill.compat.detection.datasets import COCODataset, PascalVOCDataset
from shardmill.compat.detection.loaders import DATASETS, Prefetcher, make_coco_dataloader, make_data_loader
from shardmill.compat.detection.outlines import SegmentationMask
from shardmill.compat.detection.samplers import make_batch_data_sampler, make_data_sampler
from shardmill.compat.detection.transforms import build_transforms

__all__ = [
    "DATASETS",
    "BatchCollator",
    "BoxList",
    "COCODataset",
    "ImageList",
    "PascalVOCDataset",
    "Prefetcher",
    "SegmentationMask",
    "build_dataset",
    "build_transforms",
    "make_batch_data_sampler",
    "make_coco_dataloader",
    "make_data_loader",
    "make_data_sampler",
]
