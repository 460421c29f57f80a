"""CPU time to recognise and to list a folder of empty files in split and class folders."""

import tempfile
import time
from pathlib import Path

import common

from shardmill.recipe.loading import make_recipe
from shardmill.sources import list_recipe, recognise
from shardmill.store.objects import Store


def plant(root: Path, count: int, classes: int) -> None:
    for label in range(classes):
        for split, share in (("train", 0.9), ("val", 0.1)):
            (folder := root / split / f"n{label:05d}").mkdir(parents=True)
            for number in range(round(count * share / classes)):
                (folder / f"n{label:05d}_{number}.jpg").touch()


def cpu_seconds(root: Path, store: Store) -> tuple[float, float]:
    start = time.process_time()
    recipe = make_recipe({"name": "listing", "sources": recognise(str(root), store)})
    recognised = time.process_time()
    list_recipe(recipe, store, previous_classes=[])
    return recognised - start, time.process_time() - recognised


def main() -> None:
    arguments = common.parser(__doc__, data=False)
    arguments.add_argument("--files", type=int, default=1_000_000)
    arguments.add_argument("--classes", type=int, default=1000)
    arguments.add_argument("--folder", type=Path, help="where the files are kept, to compare two releases")
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = (options.folder or Path(scratch, "images")).absolute()
        if not root.exists():
            plant(root, options.files, options.classes)
        times = [cpu_seconds(root, Store(f"{scratch}/store")) for _ in range(5)]
    recognising, listing = map(min, zip(*times, strict=True))
    rows = [("recognise", recognising), ("list", listing), ("both", recognising + listing)]
    common.show(f"{root.name}: the least of five runs", ("step", "CPU seconds"), rows)


if __name__ == "__main__":
    main()
