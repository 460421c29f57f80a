"""Fixed, drawn pictures that calibrate int8 and judge a precision, so that no data set ever does."""

import functools

import numpy as np
from PIL import Image, ImageDraw

from shardmill.embed.preprocessing import fit
from shardmill.embed.text.probes import probe_tokens
from shardmill.samples.features import FeatureSpec

SIDE = 224
SMALL_SIDES = (32, 64)


def calibration_pixels(spec: FeatureSpec) -> list[np.ndarray]:
    return _probes(spec, 20, seed=0)


def trial_pixels(spec: FeatureSpec, count: int = 16) -> list[np.ndarray]:
    """Other pictures than those that calibrated."""
    return _probes(spec, count, seed=1)


def _probes(spec: FeatureSpec, count: int, seed: int) -> list[np.ndarray]:
    if spec.preprocessing == "text":
        return probe_tokens(spec, count, seed=seed)
    return [fit(picture, spec) for picture in probe_pictures(count, seed)]


@functools.cache
def probe_pictures(count: int, seed: int) -> list[Image.Image]:
    """Scenes with the statistics of photographs. Some are thumbnails, some grey, some on a plain ground."""
    rng = np.random.default_rng(seed)
    pictures = []
    for index in range(count):
        picture = _scene(rng)
        if index % 3 == 1:
            picture = _on_plain_ground(picture, rng, framed=index % 2 == 1)
        if index % 5 == 4:
            picture = picture.convert("L").convert("RGB")
        side = SMALL_SIDES[index // 4 % 2] if index % 4 == 3 else SIDE
        pictures.append(picture.resize((side, side), Image.Resampling.BICUBIC))
    return pictures


def _scene(rng: np.random.Generator) -> Image.Image:
    """Overlapping shapes of every size (the "dead leaves" model), under shading and grain."""
    canvas = Image.new("RGB", (2 * SIDE, 2 * SIDE), _colour(rng, 20))
    draw = ImageDraw.Draw(canvas)
    saturation = rng.uniform(15, 80)
    palette = [_colour(rng, saturation) for _ in range(8)]
    for radius in sorted(6 / rng.uniform(0.02, 1, int(rng.uniform(5, 28) ** 2)), reverse=True):
        centre = rng.uniform(0, 2 * SIDE, 2)
        fill = tuple(
            np.clip(palette[rng.integers(8)] + np.full(3, rng.normal(0, 25)), 0, 255).astype(int).tolist()
        )
        corners = (centre + radius * rng.uniform(-1.5, 1.5, (4, 2))).ravel().tolist()
        if (kind := rng.random()) < 0.5:
            reach = radius * rng.uniform(0.4, 1, 2)
            draw.ellipse([*(centre - reach), *(centre + reach)], fill=fill)
        elif kind < 0.85:
            draw.polygon(corners, fill=fill)
        else:
            draw.line(corners, fill=fill, width=int(radius / 16) + 2)
    pixels = np.asarray(canvas.reduce(2), np.float32)
    for cells in (3, 7, 14, 28, 56, 112, SIDE):
        noise = Image.fromarray(rng.normal(0, rng.uniform(0, 16), (cells, cells)).astype(np.float32))
        pixels = pixels + np.asarray(noise.resize((SIDE, SIDE), Image.Resampling.BICUBIC))[..., None]
    return Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8))


def _on_plain_ground(picture: Image.Image, rng: np.random.Generator, *, framed: bool) -> Image.Image:
    """Like a padded photo or a cut-out product. Some networks answer such edges with their largest values."""
    outline = Image.new("L", picture.size)
    if framed:
        margins = rng.uniform(0.1, 0.3, 2) * SIDE
        ImageDraw.Draw(outline).rectangle([*margins, *(SIDE - margins)], fill=255)
    else:
        ImageDraw.Draw(outline).polygon(rng.uniform(0, SIDE, 14).tolist(), fill=255)
    shade = int(rng.choice([0, 128, 255, 255]))
    return Image.composite(picture, Image.new("RGB", picture.size, (shade, shade, shade)), outline)


def _colour(rng: np.random.Generator, saturation: float) -> tuple[int, ...]:
    return tuple(np.clip(rng.uniform(0, 255) + rng.normal(0, saturation, 3), 0, 255).astype(int).tolist())
