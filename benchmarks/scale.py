"""The whole flow on many small images: a first run, a run after adding 1%, and one with nothing to do."""

import json
import tempfile
from pathlib import Path

import collages
import commands
import common
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

GIB = 1 << 30


def narrowed_resnet(folder: Path, width: int) -> Path:
    """ImageNet's ResNet-18, with only so many of the 512 channels of its last stage."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    narrow = {
        name: values[tuple(slice(width if side == 512 else None) for side in values.shape)].copy()
        for name, values in weights.items()
        if values.ndim and not name.startswith("fc.")
    }
    folder.mkdir()
    save_file(narrow, folder / "model.safetensors")
    shape = {"channels": [64, 128, 256, width]}
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet18", "model_args": shape}))
    return folder


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--images", type=int, default=60_000)
    parser.add_argument("--width", type=int, default=128, help="of the features; 512 is the whole model")
    parser.add_argument("--once", action="store_true", help="only the first run")
    options = parser.parse_args()
    pictures, count = collages.cifar(options.data), options.images
    with tempfile.TemporaryDirectory() as work:
        source, store = Path(work, "pictures"), Path(work, "store")
        model = narrowed_resnet(Path(work, "model"), options.width)
        recipe = (f"embed.model={model}", "embed.size=32", "splits.val=0.02", "select.fraction=0.5")
        later = {"1% added": range(count, count + count // 100), "nothing new": range(0)}
        for name, numbers in {"first": range(count), **({} if options.once else later)}.items():
            collages.write_collages(pictures, numbers, (48, 48), source)
            cost = commands.run(source, store, *recipe)
            seconds = {stage: entry["seconds"] for stage, entry in cost.stages.items()}
            whole = {"command": cost.seconds, "CPU": cost.cpu_seconds}
            memory = {"resident, GiB": cost.resident / GIB, "own, GiB": cost.own / GIB}
            figures = seconds | whole | memory
            common.show(f"{count:,} images, {name}: seconds", list(figures), [list(figures.values())])


if __name__ == "__main__":
    main()
