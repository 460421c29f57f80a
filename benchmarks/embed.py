"""Embedding JPEG files, beside ImageFolder + DataLoader + an fp32 forward pass at its best settings.

Reading and decoding are timed, and loading a model is not. `--synthetic` draws its own photos, for a GPU
machine without the data: python benchmarks/embed.py --synthetic --device cuda --images 8000
`--kernels` compares `int8-blocks` with ONNX Runtime's int8 instead, and `--avx2` holds all code to AVX2.
"""

import dataclasses
import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from common import parser, seconds, show
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

from shardmill import embed
from shardmill.cores import core_count
from shardmill.embed.devices import BLOCKS, fast_precisions
from shardmill.embed.preprocessing import prepare
from shardmill.embed.probes import probe_pictures
from shardmill.machine_code import host_features
from shardmill.samples.features import FeatureSpec

MODELS = ["timm/resnet50.a1_in1k", "facebook/dinov2-small"]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def photos(folder: Path, count: int, size: int) -> Subset:
    steps = [
        transforms.Resize((size, size), transforms.InterpolationMode.BICUBIC),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]
    every = datasets.ImageFolder(folder, transforms.Compose(steps))
    return Subset(every, np.linspace(0, len(every) - 1, count).astype(int).tolist())


def draw_photos(folder: Path) -> Path:
    (folder / "drawn").mkdir()
    for index, picture in enumerate(probe_pictures(256, seed=2)):
        picture.resize((500, 375)).save(folder / "drawn" / f"{index}.jpg", quality=90)
    return folder


def hub_model(name: str) -> torch.nn.Module:
    import timm
    import transformers

    if name.startswith("timm/"):
        return timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0)
    transformers.logging.disable_progress_bar()
    return transformers.AutoModel.from_pretrained(name)


def paths_of(images: Subset) -> list[Path]:
    return [Path(images.dataset.samples[index][0]) for index in images.indices]


def mean_cosine(first: np.ndarray, second: np.ndarray) -> float:
    return torch.cosine_similarity(torch.from_numpy(first), torch.from_numpy(second)).mean().item()


class PlainLoop:
    def __init__(self, model: torch.nn.Module, device: str, dtype: torch.dtype = torch.float32) -> None:
        self.model = model.eval().to(device, dtype)
        self.device, self.dtype = device, dtype

    @torch.inference_mode()
    def __call__(self, images: Subset, batch: int, workers: int) -> np.ndarray:
        rows, on_cuda = [], self.device.startswith("cuda")
        for pixels, _ in DataLoader(images, batch, num_workers=workers, pin_memory=on_cuda):
            output = self.model(pixels.to(self.device, non_blocking=on_cuda).to(self.dtype))
            rows.append(getattr(output, "pooler_output", output).flatten(1))
        return torch.cat(rows).float().cpu().numpy()


def compare(name: str, images: Subset, size: int, device: str, rounds: int) -> list[object]:
    spec = FeatureSpec(name, size)
    resolved = embed.resolve(spec, device)
    embedder = embed.load(spec, resolved, device)
    paths, plain = paths_of(images), PlainLoop(hub_model(name), device)
    cores = os.cpu_count() or 1

    def ours() -> np.ndarray:
        return embedder.embed(path.read_bytes() for path in paths)

    usual = (32, cores) if device == "cpu" else (256, cores)
    settings = [(4, 0), (4, 1), (8, 0), usual] if device == "cpu" else [(64, cores), (128, cores), usual]
    vectors, reference = ours(), plain(images, *settings[0])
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
        f"{mean_cosine(vectors, reference):.4f}",
    ]


def compare_kernels(name: str, images: Subset, size: int, rounds: int) -> list[object]:
    """From files to vectors, in alternating rounds. The cosines are of the first 32 photos."""
    files, spec = [path.read_bytes() for path in paths_of(images)], FeatureSpec(name, size, precision="fp32")
    exact = embed.resolve(spec, "cpu")
    reference = embed.load(spec, exact, "cpu").embed(files[:32])
    both = [embed.load(spec, dataclasses.replace(exact, precision=each), "cpu") for each in (BLOCKS, "int8")]
    cosines = [f"{mean_cosine(each.embed(files[:32]), reference):.4f}" for each in both]
    times = [[seconds(functools.partial(each.embed, files)) for each in both] for _ in range(rounds)]
    ours, theirs = (len(files) / np.min(times, axis=0)).tolist()
    return [name, ours, theirs, ours / theirs, *cosines]


def gpu_checks(
    device: str = "cuda", count: int = 4096, size: int = 224
) -> Iterator[tuple[str, float, float, str]]:
    """Each path's name, its images/s, plain torch's in that precision, and its faults, if any.

    The photos are drawn and the weights random, so it needs no network. The truth is fp32 on the CPU.
    """
    import timm
    from safetensors.torch import save_file

    def tf32() -> tuple[bool, bool]:
        return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    dtypes = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
    precisions = [each for each in dtypes if each in (*fast_precisions(device), "fp32")]
    with tempfile.TemporaryDirectory() as scratch:
        images, settings = photos(draw_photos(Path(scratch)), count, size), tf32()
        few = Subset(images.dataset, range(16))
        files, samples = ([path.read_bytes() for path in paths_of(each)] for each in (images, few))
        for name, precision in itertools.product(("resnet50", "vit_small_patch16_224"), precisions):
            torch.manual_seed(0)
            model = timm.create_model(name, num_classes=0, **({"img_size": size} if "vit" in name else {}))
            (folder := Path(scratch, "models", name)).mkdir(parents=True, exist_ok=True)
            save_file(model.state_dict(), folder / "model.safetensors")
            (folder / "config.json").write_text(json.dumps({"architecture": name, "mean": MEAN, "std": STD}))
            spec = FeatureSpec(str(folder), size, precision=precision)
            pixels = torch.stack([transforms.ToTensor()(prepare(data, spec)) for data in samples])
            with torch.inference_mode():
                truth = model.eval()(transforms.Normalize(MEAN, STD)(pixels)).numpy()
            embedder = embed.load(spec, embed.resolve(spec, device), device)
            found, many = embedder.embed(samples), embedder.embed([b"no picture", *samples[::-1] * 20])
            error = np.linalg.norm(found - truth) / np.linalg.norm(truth)
            faults = {
                f"off by {error:.1e}": not error < (1e-4 if precision == "fp32" else 0.05),
                "depends on the batch": not np.array_equal(many[1:], np.tile(found[::-1], (20, 1))),
                "embeds a broken file": not np.isnan(many[0]).all(),
                "changes torch's TF32 settings": tf32() != settings,
            }
            plain = functools.partial(PlainLoop(model, device, dtypes[precision]), batch=128)
            plain(Subset(images, range(min(count, 128))), workers=0)
            yield (
                f"embed {name} in {precision}",
                count / seconds(functools.partial(embedder.embed, files)),
                count / seconds(functools.partial(plain, images, workers=core_count())),
                "; ".join(fault for fault, present in faults.items() if present),
            )


def again_with_avx2_only() -> None:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "avx2_only.so"), Path(__file__).with_name("avx2_only.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", library, source], check=True)
        command = [sys.executable, *(word for word in sys.argv if word != "--avx2")]
        sys.exit(subprocess.run(command, env=os.environ | {"LD_PRELOAD": str(library)}).returncode)


def main() -> None:
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--data", type=Path, default=os.environ.get("SHARDMILL_DATA"))
    arguments.add_argument("--synthetic", action="store_true")
    arguments.add_argument("--device", default="cpu", choices=["cpu", "cuda", "mps"])
    arguments.add_argument("--models", nargs="+", default=MODELS)
    arguments.add_argument("--images", type=int, default=64)
    arguments.add_argument("--size", type=int, default=224)
    arguments.add_argument("--rounds", type=int, default=2)
    arguments.add_argument("--kernels", action="store_true")
    arguments.add_argument("--avx2", action="store_true", help="needs cc, and a CPU with `cpuid_fault`")
    options = arguments.parse_args()
    if options.avx2:
        again_with_avx2_only()
    if not (options.data or options.synthetic):
        arguments.error("give --data or --synthetic")
    with tempfile.TemporaryDirectory() as scratch:
        folder = draw_photos(Path(scratch)) if options.synthetic else options.data / "flowers"
        images = photos(folder, options.images, options.size)
        if options.kernels:
            rows = [compare_kernels(name, images, options.size, options.rounds) for name in options.models]
            header = ["model", BLOCKS, "ONNX Runtime's int8", "ratio", "cosine", "its cosine"]
            place = "a CPU with VNNI" if {"avxvnni", "avx512vnni"} & host_features() else "a CPU without VNNI"
        else:
            place, header = options.device, ["model", "precision", "images/s", "peer's best"]
            header += ["batch / workers", "ratio", "to usual", "cosine"]
            rows = [compare(name, images, options.size, place, options.rounds) for name in options.models]
    show(f"Embedding {options.images} JPEG files at {options.size} px on {place}", header, rows)


if __name__ == "__main__":
    main()
