"""`shardmill run` beside the script that it replaces (glue.py), from each command's start to its end."""

import json
import sys
import tempfile
from pathlib import Path

import collages
import commands
import common

from shardmill.outcome import STAGES


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--model", default="timm/resnet50.a1_in1k", help="one of timm's, on the hub")
    options = parser.parse_args()
    per_class = options.images // 10
    with tempfile.TemporaryDirectory() as folder:
        work, glue = Path(folder), Path(__file__).with_name("glue.py")
        collages.write_collages(
            collages.flowers(options.data), range(options.images), (400, 300), work / "photos"
        )
        recipe = (f"embed.model={options.model}", f"select.per_class={per_class}", "audit.labels=drop")
        ours = {
            title: commands.run(work / "photos", work / title, *recipe, env=commands.new_machine(work))
            for title in ("first on the machine", "into a new store")
        }
        theirs = commands.measure(
            sys.executable, glue, work / "photos", work / "out", options.model, per_class
        )
    written = {title: json.loads(cost.output)["counts"]["kept"] for title, cost in ours.items()}
    rows = [
        *((f"shardmill, {title}", cost, written[title]) for title, cost in ours.items()),
        ("the script", theirs, int(theirs.output.split()[-1])),
    ]
    common.show(
        f"{options.images:,} photos, {options.model}",
        ("job", "seconds", "ratio", "MiB", "samples written"),
        [
            (title, cost.seconds, theirs.seconds / cost.seconds, cost.resident >> 20, count)
            for title, cost, count in rows
        ],
    )
    common.show(
        "Seconds of shardmill's stages. The rest is starting, and loading the model",
        ("job", *STAGES),
        [(title, *(cost.stages[stage]["seconds"] for stage in STAGES)) for title, cost in ours.items()],
    )


if __name__ == "__main__":
    main()
