"""Train a small network on a published dataset.

shardmill demo
python examples/train.py shardmill-demo/store/datasets/digits
"""

import argparse

import torch
from torch import nn

from shardmill.loaders import Augment, ShardLoader


def small_network(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(64 * 16, classes))


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("dataset")
    arguments.add_argument("--epochs", type=int, default=5)
    options = arguments.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    gentle = Augment(scale=(0.8, 1.0), flip=False)
    loader = ShardLoader(options.dataset, image_size=32, augment=gentle, device=device)
    model = small_network(len(loader.classes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    for epoch in range(options.epochs):
        right = seen = 0
        for batch in loader:
            scores = model(batch["image"])
            loss = nn.functional.cross_entropy(scores, batch["label"], ignore_index=-1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            right += int((scores.argmax(1) == batch["label"]).sum())
            seen += len(scores)
        print(f"epoch {epoch}: training accuracy {right / seen:.1%}")


if __name__ == "__main__":
    main()
