"""Embedding JPEG files, beside ImageFolder + DataLoader + an fp32 forward pass at its best settings.

Reading and decoding are timed, and loading a model is not. `--synthetic` draws its own photos, for a GPU
machine without the data: python benchmarks/embed.py --synthetic --device cuda --images 8000
"""

import functools
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import parser, seconds, show
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

from shardmill import embed
from shardmill.embed.probes import probe_pictures
from shardmill.samples.features import FeatureSpec

MODELS = ["timm/resnet50.a1_in1k", "facebook/dinov2-small"]


def photos(folder: Path, count: int, size: int) -> Subset:
    steps = [
        transforms.Resize((size, size), transforms.InterpolationMode.BICUBIC),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    every = datasets.ImageFolder(folder, transforms.Compose(steps))
    return Subset(every, np.linspace(0, len(every) - 1, count).astype(int).tolist())


def draw_photos(folder: Path) -> Path:
    (folder / "drawn").mkdir()
    for index, picture in enumerate(probe_pictures(256, seed=2)):
        picture.resize((500, 375)).save(folder / "drawn" / f"{index}.jpg", quality=90)
    return folder


class PlainLoop:
    def __init__(self, name: str, device: str) -> None:
        import timm
        import transformers

        if name.startswith("timm/"):
            model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0)
        else:
            transformers.logging.disable_progress_bar()
            model = transformers.AutoModel.from_pretrained(name)
        self.model = model.eval().to(device)
        self.device = device

    @torch.inference_mode()
    def __call__(self, images: Subset, batch: int, workers: int) -> np.ndarray:
        rows = []
        for pixels, _ in DataLoader(images, batch, num_workers=workers, pin_memory=self.device == "cuda"):
            output = self.model(pixels.to(self.device, non_blocking=self.device == "cuda"))
            rows.append(getattr(output, "pooler_output", output).flatten(1))
        return torch.cat(rows).cpu().numpy()


def compare(name: str, images: Subset, size: int, device: str, rounds: int) -> list[object]:
    spec = FeatureSpec(name, size)
    resolved = embed.resolve(spec, device)
    embedder = embed.load(spec, resolved, device)
    paths = [Path(images.dataset.samples[index][0]) for index in images.indices]
    plain = PlainLoop(name, device)
    cores = os.cpu_count() or 1

    def ours() -> np.ndarray:
        return embedder.embed(path.read_bytes() for path in paths)

    usual = (32, cores) if device == "cpu" else (256, cores)
    settings = [(4, 0), (4, 1), (8, 0), usual] if device == "cpu" else [(64, cores), (128, cores), usual]
    vectors, reference = torch.from_numpy(ours()), torch.from_numpy(plain(images, *settings[0]))
    speeds = {each: len(paths) / seconds(functools.partial(plain, images, *each)) for each in settings}
    best = max(speeds, key=speeds.__getitem__)
    our_speed = 0.0
    for _ in range(rounds):
        our_speed = max(our_speed, len(paths) / seconds(ours))
        speeds[best] = max(speeds[best], len(paths) / seconds(functools.partial(plain, images, *best)))
    return [
        name,
        resolved.precision,
        our_speed,
        speeds[best],
        "{} / {}".format(*best),
        our_speed / speeds[best],
        our_speed / speeds[usual],
        f"{torch.cosine_similarity(vectors, reference).mean():.4f}",
    ]


def main() -> None:
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--data", type=Path, default=os.environ.get("SHARDMILL_DATA"))
    arguments.add_argument("--synthetic", action="store_true")
    arguments.add_argument("--device", default="cpu", choices=["cpu", "cuda", "mps"])
    arguments.add_argument("--models", nargs="+", default=MODELS)
    arguments.add_argument("--images", type=int, default=64)
    arguments.add_argument("--size", type=int, default=224)
    arguments.add_argument("--rounds", type=int, default=2)
    options = arguments.parse_args()
    if not (options.data or options.synthetic):
        arguments.error("give --data or --synthetic")
    with tempfile.TemporaryDirectory() as scratch:
        folder = draw_photos(Path(scratch)) if options.synthetic else options.data / "flowers"
        images = photos(folder, options.images, options.size)
        rows = [
            compare(name, images, options.size, options.device, options.rounds) for name in options.models
        ]
    header = [
        "model",
        "precision",
        "images/s",
        "peer's best",
        "batch / workers",
        "ratio",
        "to usual",
        "cosine",
    ]
    show(f"Embedding {options.images} JPEG files at {options.size} px on {options.device}", header, rows)


if __name__ == "__main__":
    main()
