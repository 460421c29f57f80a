"""A rerun after adding 1% to 10,000 photos, against the first run. Default model at 112 px."""

import io
import tempfile
from pathlib import Path

import common
import numpy as np
from PIL import Image

from shardmill import flows


def write_collages(photos: list[Path], numbers: range, folder: Path) -> None:
    """Distinct photos from a few hundred: each is a seeded collage of four crops."""
    pictures = {}
    for number in numbers:
        rng = np.random.default_rng(number)
        chosen = [photos[row] for row in rng.integers(len(photos), size=4)]
        collage = Image.new("RGB", (400, 300))
        for corner, path in enumerate(chosen):
            if path not in pictures:
                pictures[path] = Image.open(path).convert("RGB").resize((400, 300))
            left, top = rng.integers(200), rng.integers(150)
            crop = pictures[path].crop((left, top, left + 200, top + 150))
            collage.paste(crop, (corner % 2 * 200, corner // 2 * 150))
        collage.save(data := io.BytesIO(), "JPEG", quality=90)
        (folder / chosen[0].parent.name).mkdir(parents=True, exist_ok=True)
        (folder / chosen[0].parent.name / f"{number:06d}.jpg").write_bytes(data.getvalue())


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--images", type=int, default=10_000)
    options = parser.parse_args()
    photos, count = sorted((options.data / "flowers").glob("*/*.jpg")), options.images
    with tempfile.TemporaryDirectory() as work:
        source = Path(work, "photos")
        runs = {}
        for name, numbers in {
            "first": range(count),
            "1% added": range(count, count + count // 100),
            "nothing new": range(0),
        }.items():
            write_collages(photos, numbers, source)
            runs[name] = flows.run(source, store=Path(work, "store"), overrides=["embed.size=112"]).stages
    totals = {name: sum(stage["seconds"] for stage in stages.values()) for name, stages in runs.items()}
    rows = [
        [
            name,
            *(stage["seconds"] for stage in stages.values()),
            totals[name],
            f"{totals[name] / totals['first']:.1%}",
        ]
        for name, stages in runs.items()
    ]
    common.show(f"Seconds for {count:,} photos", ["run", *runs["first"], "all", "share"], rows)


if __name__ == "__main__":
    main()
