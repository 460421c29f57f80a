# ImageNet's class folders as shards for EfficientViT's data provider: see docs/compat/efficientvit.md.
# Nothing is dropped, so the seeded validation split holds the images that it does in the folder.
name: efficientvit
sources:
  - {kind: folder, uri: data/train, split: train}
  - {kind: folder, uri: data/val, split: val}
audit: {duplicates: ignore, leaks: ignore, labels: ignore, outliers: ignore}
max_failed: 0  # one image fewer would change every split
outputs:
  - format: webdataset
