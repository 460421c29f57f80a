"""Any number of distinct, labelled pictures, from a few real ones."""

import tarfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

Classes = dict[str, list[Image.Image]]


def flowers(data: Path) -> Classes:
    classes = defaultdict(list)
    for path in sorted((data / "flowers").glob("*/*.jpg")):
        classes[path.parent.name].append(Image.open(path).convert("RGB").resize((400, 300)))
    return classes


def cifar(data: Path) -> Classes:
    classes = defaultdict(list)
    with tarfile.open(data / "cifar10" / "test.tar.gz") as archive:
        for member in archive:
            if (file := archive.extractfile(member)) and member.name.endswith(".jpg"):
                classes[Path(member.name).parent.name].append(Image.open(file).convert("RGB"))
    return classes


def write_collages(classes: Classes, numbers: range, size: tuple[int, int], folder: Path) -> None:
    """Each is a JPEG of four seeded crops from one class."""
    names, (width, height) = sorted(classes), (side // 2 for side in size)
    for name in names:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number in numbers:
        name, collage = names[number % len(names)], Image.new("RGB", size)
        for corner, (which, across, down) in enumerate(np.random.default_rng(number).random((4, 3)).tolist()):
            picture = classes[name][int(which * len(classes[name]))]
            left, top = int(across * (picture.width - width)), int(down * (picture.height - height))
            crop = picture.crop((left, top, left + width, top + height))
            collage.paste(crop, (corner % 2 * width, corner // 2 * height))
        collage.save(folder / name / f"{number:07d}.jpg", quality=90)
