# ExecuTorch's balanced CIFAR-10, byte for byte: see docs/compat/cifar.md.
# The audit drops nothing, so the first 100 images of each class are the original's.
name: cifar
sources:
  - {kind: cifar, uri: data/cifar-10-batches-py/data_batch_1, split: train}
  - {kind: cifar, uri: data/cifar-10-batches-py/test_batch, split: test}
audit: {duplicates: ignore, leaks: ignore, labels: ignore, outliers: ignore}
max_failed: 0
select: {per_class: 100, strategy: first, short: error, apply_to: [train, test]}
outputs:
  - format: cifar_bin
