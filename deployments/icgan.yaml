# IC-GAN's images, features and neighbours files for ImageNet: see docs/compat/icgan.md.
# Nothing is dropped, so each image has the row number that the original gives it.
name: icgan
sources:
  - {kind: folder, uri: data/train, split: train}
  - {kind: folder, uri: data/val, split: val}
audit: {duplicates: ignore, leaks: ignore, labels: ignore, outliers: ignore}
max_failed: 0  # an unreadable image would shift every later row
outputs:
  - format: icgan
    which_dataset: imagenet
    resolution: 128
    feature_extractor: classification  # or selfsupervised, with model: swav_800ep_pretrain.pth.tar
    feature_augmentation: true
    k_nn: 50
