"""Train a small segmentation network on a published dataset with masks, or with COCO's polygons.

python examples/segment.py shardmill-store/datasets/scans --classes 3
"""

import argparse

import torch
from torch import nn

from shardmill.loaders import Augment, ShardLoader


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())


class SmallUNet(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.fine = block(3, 16)
        self.coarse = nn.Sequential(block(16, 32, stride=2), block(32, 32, stride=2), block(32, 16))
        self.head = nn.Sequential(block(32, 16), nn.Conv2d(16, classes, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        fine = self.fine(images)
        coarse = nn.functional.interpolate(self.coarse(fine), fine.shape[2:], mode="bilinear")
        return self.head(torch.cat([fine, coarse], 1))


@torch.no_grad()
def mean_iou(model: nn.Module, loader: ShardLoader, classes: int) -> float:
    confusion = torch.zeros(classes, classes, dtype=torch.int64)
    for batch in loader:
        known = batch["mask"] != loader.ignore_index
        pairs = batch["mask"][known] * classes + model(batch["image"]).argmax(1)[known]
        confusion += torch.bincount(pairs, minlength=classes**2).view(classes, classes).cpu()
    union = confusion.sum(0) + confusion.sum(1) - confusion.diag()
    return float((confusion.diag() / union).nanmean())


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("dataset")
    arguments.add_argument("--classes", type=int, help="with the background; needed for mask files")
    arguments.add_argument("--epochs", type=int, default=10)
    arguments.add_argument("--size", type=int, default=128)
    options = arguments.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    shared = {"batch_size": 16, "image_size": options.size, "device": device}
    train = ShardLoader(options.dataset, augment=Augment(scale=(0.5, 1.0)), **shared)
    val = ShardLoader(options.dataset, "val", **shared)  # whole pictures, letterboxed
    if not (options.classes or train.classes):
        arguments.error("the dataset names no classes, so give --classes")
    classes = options.classes or len(train.classes) + 1
    model = SmallUNet(classes).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    for epoch in range(options.epochs):
        model.train()
        for batch in train:
            scores = model(batch["image"])
            loss = nn.functional.cross_entropy(scores, batch["mask"], ignore_index=train.ignore_index)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: validation mean IoU {mean_iou(model.eval(), val, classes):.1%}")


if __name__ == "__main__":
    main()
