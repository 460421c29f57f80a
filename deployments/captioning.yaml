# ImageCaptioning.pytorch's vocabulary, labels and grid features for COCO: see docs/compat/captioning.md.
# Nothing is dropped, so the vocabulary and each image's position are the original's.
name: cocotalk
sources:
  - {kind: karpathy, uri: data/coco, annotations: data/dataset_coco.json}
audit: {duplicates: ignore, leaks: ignore, labels: ignore, outliers: ignore}
max_failed: 0  # an unreadable image would take its words out of the counts
outputs:
  - format: captioning
    max_length: 16
    word_count_threshold: 5
    att_size: 14
    features: lmdb
