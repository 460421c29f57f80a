"""The detection loader beside a plain per-item PyTorch loader that gives the same training batches."""

import contextlib
import io
import itertools
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import parser, seconds, show
from torch.utils.data import DataLoader
from torchvision.datasets import CocoDetection
from torchvision.transforms import functional

from shardmill.compat.detection import make_data_loader

BATCH, MIN_SIZE, MAX_SIZE, DIVISOR = 4, 800, 1333, 32
MEAN = torch.tensor([102.9801, 115.9465, 122.7717]).view(3, 1, 1)


class PlainDataset(CocoDetection):
    """An item is asked for by its COCO id and whether to flip it. Targets stay in NumPy, which is quicker."""

    def __getitem__(self, item: tuple[int, bool]) -> tuple[torch.Tensor, dict[str, Any]]:
        id, flip = item
        image = self._load_image(id)
        objects = [found for found in self._load_target(id) if not found["iscrowd"]]
        width, height = image.size
        short, long = sorted(image.size)
        side = MIN_SIZE if long / short * MIN_SIZE <= MAX_SIZE else round(MAX_SIZE * short / long)
        size = (side, int(side * height / width)) if width < height else (int(side * width / height), side)
        scale = np.divide(size, image.size)

        boxes = np.array([found["bbox"] for found in objects]).reshape(-1, 2, 2)
        boxes[:, 1] = boxes[:, 0] + np.maximum(boxes[:, 1] - 1, 0)
        boxes = boxes.clip(0, [width - 1, height - 1])
        kept = (boxes[:, 1] > boxes[:, 0]).all(axis=1)
        boxes, objects = boxes[kept] * scale, list(itertools.compress(objects, kept))
        masks = [[np.reshape(ring, (-1, 2)) * scale for ring in found["segmentation"]] for found in objects]
        image = functional.resize(image, size[::-1])
        if flip:
            image = functional.hflip(image)
            boxes[..., 0] = size[0] - 1 - boxes[:, ::-1, 0]
            for ring in itertools.chain(*masks):
                ring[:, 0] = size[0] - 1 - ring[:, 0]
        pixels = functional.pil_to_tensor(image)[[2, 1, 0]].float().sub_(MEAN)
        labels = [found["category_id"] for found in objects]
        return pixels, {"boxes": boxes.reshape(-1, 4), "labels": labels, "masks": masks}


def pad(items: list[tuple[torch.Tensor, dict[str, Any]]]) -> tuple[torch.Tensor, tuple[dict[str, Any], ...]]:
    pictures, targets = zip(*items, strict=True)
    height, width = (
        -(-max(picture.shape[axis] for picture in pictures) // DIVISOR) * DIVISOR for axis in (1, 2)
    )
    batch = torch.zeros(len(pictures), 3, height, width)
    for padded, picture in zip(batch, pictures, strict=True):
        padded[:, : picture.shape[1], : picture.shape[2]] = picture
    return batch, targets


def our_loader(images: Path, annotations: Path, batches: int, workers: int) -> DataLoader:
    cfg = {
        "INPUT": {"TRAIN_INPUT_DIR": images, "TRAIN_ANNO_DIR": annotations},
        "DATALOADER": {"NUM_WORKERS": workers, "SIZE_DIVISIBILITY": DIVISOR},
        "SOLVER": {"IMS_PER_BATCH": BATCH, "MAX_ITER": batches},
    }
    return make_data_loader(cfg)[0]


def compare(ours: Any, plain: PlainDataset) -> tuple[list[list[tuple[int, bool]]], float]:
    """The items that make the plain loader give our batches, and the largest difference in a pixel."""
    plan, worst = [], 0.0
    for images, targets, indices in ours:
        asked, items = [], []
        for index, target in zip(indices, targets, strict=True):
            for flip in (False, True):
                item = plain[ours.dataset.ids[index], flip]
                if np.allclose(item[1]["boxes"], target.bbox.numpy(), atol=1e-3):
                    break
            else:
                raise SystemExit(f"The loaders give different boxes for image {ours.dataset.ids[index]}.")
            asked.append((ours.dataset.ids[index], flip))
            items.append(item)
        plan.append(asked)
        worst = max(worst, float((pad(items)[0] - images.tensors).abs_().max()))
    return plan, worst


def drain(loader: Iterable[Any]) -> None:
    for _ in loader:
        pass


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--batches", type=int, default=60)
    arguments.add_argument("--rounds", type=int, default=3, help="each loader's best round counts")
    options = arguments.parse_args()
    images, annotations = (
        options.data / "coco/train2017",
        options.data / "coco/annotations/instances_train2017.json",
    )
    with contextlib.redirect_stdout(io.StringIO()):
        plain = PlainDataset(images, annotations)
    plan, worst = compare(our_loader(images, annotations, options.batches, 0), plain)
    count = sum(map(len, plan))
    rows = []
    for workers in (0, 2):
        ours = our_loader(images, annotations, options.batches, workers)
        peer = DataLoader(plain, batch_sampler=plan, collate_fn=pad, num_workers=workers)
        rounds = [[seconds(partial(drain, loader)) for loader in (ours, peer)] for _ in range(options.rounds)]
        our_time, peer_time = np.min(rounds, axis=0)
        rows.append(
            (workers, round(count / our_time), round(count / peer_time), f"{peer_time / our_time:.2f}")
        )
    title = f"Images/s; pixels differ by at most {worst:.2f}"
    show(title, ("workers", "shardmill", "plain loader", "ratio"), rows)


if __name__ == "__main__":
    main()
