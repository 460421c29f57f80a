# COCO for SageMakerCV's detection loader and for pycocotools: see docs/compat/detection.md.
# Nothing is dropped, so image ids, category ids and dataset positions stay the original's.
name: detection
sources:
  - {kind: coco, uri: data/train2017, annotations: data/annotations/instances_train2017.json, split: train}
  - {kind: coco, uri: data/val2017, annotations: data/annotations/instances_val2017.json, split: val}
audit: {duplicates: ignore, leaks: ignore, labels: ignore, outliers: ignore}
max_failed: 0  # an unreadable image would shift every later position
outputs:
  - format: coco
