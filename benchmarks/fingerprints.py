"""How many copies a takedown's fingerprint catches, and how many distinct pictures it takes for copies."""

import io
import itertools
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from common import parser, show
from PIL import Image, ImageDraw, ImageFont

from shardmill.images import decode
from shardmill.images.measures import measure
from shardmill.ingest.screening import fingerprint_of
from shardmill.store.fingerprints import same_picture
from shardmill.store.tombstones import Tombstones


def saved(picture: Image.Image, scale: float = 1, format: str = "JPEG", **options: Any) -> bytes:
    data = io.BytesIO()
    picture.resize((round(picture.width * scale), round(picture.height * scale))).save(
        data, format, **options
    )
    return data.getvalue()


COPIES: dict[str, Callable[[Image.Image], bytes]] = {
    "JPEG 30": lambda picture: saved(picture, quality=30),
    "JPEG 90": lambda picture: saved(picture, quality=90),
    "WebP": lambda picture: saved(picture, format="WEBP"),
    "halved, JPEG 55": lambda picture: saved(picture, 0.5, quality=55),
    "64 px": lambda picture: saved(picture, 64 / min(picture.size), quality=92),
    "224 px": lambda picture: saved(picture, 224 / min(picture.size), quality=75),
}


def invoice(number: int, changed_lines: int) -> bytes:
    page = Image.new("RGB", (595, 768), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(12)
    pen.rectangle((30, 30, 565, 90), fill="navy")
    for line in range(12):
        amount = random.Random(f"{line} {number if line < changed_lines else ''}").uniform(100, 999)
        pen.line((30, 150 + 30 * line, 565, 150 + 30 * line), fill="gray")
        pen.text((40, 158 + 30 * line), f"Item {line} of the usual order", "black", font)
        pen.text((480, 158 + 30 * line), f"{amount:.2f}", "black", font)
    return saved(page, quality=90)


def frame(scene: Image.Image, number: int) -> bytes:
    """A fixed camera's picture, with noise and a dark figure of 6 by 12 pixels, whatever its ground."""
    rng, shot = np.random.default_rng(number), scene.resize((640, 480))
    x, y = rng.integers(0, (630, 460)).tolist()
    ImageDraw.Draw(shot).ellipse((x, y, x + 6, y + 12), fill=(30, 30, 30))
    noisy = np.asarray(shot) + rng.normal(0, 2, (480, 640, 3))
    return saved(Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), quality=85)


def faded(picture: Image.Image, divisor: int, darkest: int = 12) -> Image.Image:
    return picture.point(lambda level: darkest + level // divisor)


def dark_frame(scene: Image.Image, number: int, *, lamp: bool = False) -> bytes:
    """A nearly noiseless night shot, with a figure of 6 by 12 pixels that is 10 grey levels darker."""
    rng = np.random.default_rng(number)
    shot = np.asarray(faded(scene.resize((640, 480)), 8)) + rng.normal(0, 0.5, (480, 640, 3))
    x, y = rng.integers((0, 60), (630, 460)).tolist()
    shot[y : y + 12, x : x + 6] -= 10
    if lamp:
        shot[:60, :80] = 250
    return saved(Image.fromarray(shot.round().clip(0, 255).astype(np.uint8)), quality=75)


def note(number: int) -> bytes:
    """A blank page with one word in pencil."""
    page = Image.new("RGB", (595, 768), (245, 245, 245))
    ImageDraw.Draw(page).text((60, 60), f"Page {number}", (215, 215, 215), ImageFont.load_default(24))
    return saved(page, quality=85)


def caught(picture: bytes) -> list[bool]:
    tombstones, copies = (
        Tombstones.of(pictures=[fingerprint_of(picture)]),
        [copy(decode(picture)) for copy in COPIES.values()],
    )
    grays = np.stack([np.frombuffer(row["gray"], np.uint8).reshape(32, 32) for row in measure(copies)])
    close = tombstones.may_match(grays)
    return [
        near and tombstones.matches(fingerprint_of(data)) for near, data in zip(close, copies, strict=True)
    ]


def mistaken(pictures: list[bytes], others: list[bytes]) -> str:
    """Each picture is compared with the other form of each later one."""
    first, second = (list(map(fingerprint_of, some)) for some in (pictures, others))
    pairs = list(itertools.combinations(range(len(first)), 2))
    return f"{sum(same_picture(first[one], second[other]) for one, other in pairs)} of {len(pairs)}"


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--images", type=int, default=40, help="of each kind")
    options = arguments.parse_args()
    numbers = range(options.images)

    def photos(pattern: str) -> list[bytes]:
        paths: list[Path] = random.Random(0).sample(sorted(options.data.glob(pattern)), options.images)
        return [path.read_bytes() for path in paths]

    flowers = photos("flowers/*/*.jpg")
    kinds = {
        "flowers": flowers,
        "COCO": photos("coco/train2017/*.jpg"),
        "one chessboard": photos("chess/train/**/*.jpg"),
        "invoices, 12 amounts differ": [invoice(number, 12) for number in numbers],
        "invoices, 1 amount differs": [invoice(number, 1) for number in numbers],
        "fixed camera": [frame(decode(flowers[0]), number) for number in numbers],
        "dark camera": [dark_frame(decode(flowers[0]), number) for number in numbers],
        "dark camera, one lamp": [dark_frame(decode(flowers[0]), number, lamp=True) for number in numbers],
        "flowers, 1/4 contrast": [saved(faded(decode(data), 4, 96), quality=90) for data in flowers],
        "flowers, 1/64 contrast": [saved(faded(decode(data), 64), quality=90) for data in flowers],
        "nearly blank pages": list(map(note, numbers)),
    }
    rows = []
    for kind, pictures in kinds.items():
        small = [saved(picture, 224 / min(picture.size), quality=92) for picture in map(decode, pictures)]
        counts = np.sum(list(map(caught, pictures)), axis=0).tolist()
        forms = [(pictures, pictures), (small, small), (pictures, small)]
        rows.append([kind, *counts, *itertools.starmap(mistaken, forms)])
    title = f"Copies caught of {options.images}, and distinct pairs taken for copies"
    show(title, ["pictures", *COPIES, "pairs", "both at 224 px", "one at 224 px"], rows)


if __name__ == "__main__":
    main()
