"""A rerun after adding 1% to 10,000 photos, against the first run. Default model at 112 px."""

import tempfile
from pathlib import Path

import collages
import common

from shardmill import flows


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--images", type=int, default=10_000)
    options = parser.parse_args()
    photos, count = collages.flowers(options.data), options.images
    with tempfile.TemporaryDirectory() as work:
        source = Path(work, "photos")
        runs = {}
        for name, numbers in {
            "first": range(count),
            "1% added": range(count, count + count // 100),
            "nothing new": range(0),
        }.items():
            collages.write_collages(photos, numbers, (400, 300), source)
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
