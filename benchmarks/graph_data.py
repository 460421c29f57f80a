"""A million real features that take minutes to make: DINOv2's tokens for CIFAR-10 at 56 px."""

import io
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

MODEL = "facebook/dinov2-small"
SIDE = 56
TOKENS = 1 + (SIDE // 14) ** 2
COPIED_IMAGES = 300
_BATCH = 128


def features(data: Path, folder: Path, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """`rows` features in random order, and the pairs (copy, original) that are planted among them.

    A row is the class token or a patch token of one image. A copy is the same token of that image,
    brightened and saved again as a JPEG. Fewer rows are the tokens of fewer images.
    """
    path = folder / "cifar_tokens.npy"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / "partial.npy", _tokens(_images(data)))
        (folder / "partial.npy").rename(path)
    order = np.random.default_rng(0).permutation(rows)
    places, copies = np.argsort(order), COPIED_IMAGES * TOKENS
    pairs = np.stack([places[:copies], places[copies : 2 * copies]], axis=1)
    return np.load(path, mmap_mode="r")[order].astype(np.float32), pairs


def _images(data: Path) -> list[Image.Image]:
    """The copies, then their originals, then the rest."""
    files = []
    for split in ("train", "test"):
        with tarfile.open(data / "cifar10" / f"{split}.tar.gz") as archive:
            files += [archive.extractfile(member).read() for member in archive if member.isfile()]
    images = [
        Image.open(io.BytesIO(files[number])).convert("RGB").resize((SIDE, SIDE), Image.Resampling.BICUBIC)
        for number in np.random.default_rng(0).permutation(len(files))
    ]
    return [*map(_copy, images[:COPIED_IMAGES]), *images]


def _copy(image: Image.Image) -> Image.Image:
    saved = io.BytesIO()
    ImageEnhance.Brightness(image).enhance(1.05).save(saved, "JPEG", quality=95, subsampling=0)
    return Image.open(saved)


def _tokens(images: list[Image.Image]) -> np.ndarray:
    import torch
    from transformers import AutoModel

    from shardmill.machine_code import host_features

    dtype = torch.bfloat16 if "avx512bf16" in host_features() else torch.float32
    model = AutoModel.from_pretrained(MODEL).eval().to(dtype)
    mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    tokens = np.empty((len(images), TOKENS, model.config.hidden_size), np.float16)
    with torch.inference_mode():
        for start in range(0, len(images), _BATCH):
            pixels = (torch.from_numpy(np.stack(images[start : start + _BATCH])) / 255 - mean) / deviation
            tokens[start : start + _BATCH] = model(pixels.permute(0, 3, 1, 2).to(dtype))[0].float().numpy()
    return tokens.reshape(-1, tokens.shape[2])
