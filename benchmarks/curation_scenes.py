"""Made-up sets in which every picture resembles others and none is a copy. Each is (file, split, label)."""

import io

import numpy as np
from PIL import Image, ImageDraw

Scene = list[tuple[bytes, str, str | None]]


def _saved(picture: Image.Image, format: str) -> bytes:
    picture.save(data := io.BytesIO(), format, quality=90)
    return data.getvalue()


def shot(levels: np.ndarray, rng: np.random.Generator) -> bytes:
    """What a camera makes of a scene: its light flickers and its sensor has noise."""
    noise = rng.normal(0, 2.5, levels.shape[:2]).reshape(*levels.shape[:2], *[1] * (levels.ndim - 2))
    seen = levels * rng.uniform(0.97, 1.03) + noise
    return _saved(Image.fromarray(seen.clip(0, 255).astype(np.uint8)), "JPEG")


def gears(count: int = 120) -> Scene:
    """One part on a jig, placed to within two pixels. Every third has a hairline scratch."""
    rng, scene = np.random.default_rng(1), []
    for number in range(count):
        y, x = np.mgrid[-240:240, -240:240] + rng.uniform(-2, 2, (2, 1, 1))
        radius, angle = np.hypot(x, y), np.arctan2(y, x)
        rim = 190 + 14 * np.tanh(4 * np.sin(24 * angle))
        metal = np.minimum(rim - radius, radius - 50).clip(0, 1)
        levels = 28 + metal * (150 + 12 * np.cos(angle))
        if scratched := number % 3 == 0:
            along = (x + 1j * y) * np.exp(2j * np.pi * rng.random()) - rng.uniform(80, 150)
            levels -= 70 * np.exp(-np.square(along.imag)) * (np.abs(along.real) < 9)
        scene.append(
            (shot(levels, rng), "train" if number % 5 else "test", "scratched" if scratched else "good")
        )
    return scene


def invoices(firms: int = 30) -> Scene:
    """Four monthly bills from each firm. Two of them differ in one digit of the date and nothing else."""
    rng, scene = np.random.default_rng(2), []
    for firm in range(firms):
        ink, items, top = tuple(rng.integers(20, 160, 3).tolist()), rng.integers(2, 9), rng.integers(240, 480)
        for month in (3, 5, 6, 8):
            if month != 8:
                amounts = rng.integers(100, 90_000, items) / 100
            page = Image.new("RGB", (827, 1169), "white")
            draw = ImageDraw.Draw(page)
            draw.ellipse((60, 50, 130 + 9 * firm, 130), ink)
            draw.text((480, 60), f"Firm {firm} and Sons\nDue 2031-0{month}-15", "black", font_size=14)
            for row, amount in enumerate(amounts):
                draw.rectangle((60, top + 34 * row, 767, top + 34 * row + 34), outline=ink)
                draw.text((72, top + 34 * row + 9), f"Item {row + 1}, as ordered", "black", font_size=13)
                draw.text((680, top + 34 * row + 9), f"{amount:.2f}", "black", font_size=13)
            scene.append((_saved(page, "PNG"), "test" if month == 8 and firm % 2 else "train", None))
    return scene


def still_life(photos: list[Image.Image], shots: int = 12) -> Scene:
    """Many shots of each photo, as from a tripod."""
    rng = np.random.default_rng(3)
    return [
        (shot(np.asarray(photo, np.float32), rng), "train" if number % 4 else "test", None)
        for photo in photos
        for number in range(shots)
    ]
