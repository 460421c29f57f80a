"""A rerun under `append` after adding 1% to 10,000 photos, against the first run. Default model at 112 px.

With --weed, SeaweedFS's program, the store is on S3. Bytes are the growth of the whole store.
"""

import contextlib
import os
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import collages
import common

from shardmill import flows
from shardmill.store.walking import objects_under
from shardmill.threads import thread_map

KINDS = {
    "/webdataset/": "output",
    "/neighbors.h5": "neighbors.h5",
    "datasets/": "tables, report",
    "": "cache",
}


def stored_bytes(store: str) -> Counter[str]:
    """By kind. A file with several hard links counts once."""
    sizes: Counter[str] = Counter()
    for path, info in {info.inode or path: (path, info) for path, info in objects_under(store)}.values():
        sizes[next(kind for part, kind in KINDS.items() if part in path)] += info.size
    return sizes


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--weed")
    options = parser.parse_args()
    photos, count = collages.flowers(options.data), options.images
    nights = {"first": range(count), "1% added": range(count, count + count // 100), "nothing new": range(0)}
    overrides = ["embed.size=112", "outputs.0.append=true"]
    with tempfile.TemporaryDirectory() as work, contextlib.ExitStack() as stack:
        source, store = Path(work, "photos"), f"{work}/store"
        if options.weed:
            from loader import seaweedfs, upload

            stack.enter_context(seaweedfs(os.path.abspath(options.weed), Path(work)))
            upload(source)  # makes the bucket
            store = "s3://bench/store"
        runs, growth = {}, {}
        for name, numbers in nights.items():
            draw = partial(collages.write_collages, photos, size=(400, 300), folder=source)
            list(thread_map(draw, (numbers[start::8] for start in range(8))))
            os.sync()
            before = stored_bytes(store)
            runs[name] = flows.run(source, store=store, overrides=overrides)
            growth[name] = stored_bytes(store)
            growth[name].subtract(before)

    seconds = {name: [stage["seconds"] for stage in run.stages.values()] for name, run in runs.items()}
    rows = [
        [name, *own, sum(own), f"{sum(own) / sum(seconds['first']):.1%}"] for name, own in seconds.items()
    ]
    common.show(f"Seconds for {count:,} photos", ["run", *runs["first"].stages, "all", "share"], rows)
    kinds, rows, total = list(KINDS.values()), [], growth["first"].total()
    for name, own in growth.items():
        run = runs[name]
        sizes = [
            *(own[kind] for kind in kinds),
            own.total(),
            run.bytes_added or 0,
            run.bytes_freed,
            run.bytes_shared,
        ]
        rows.append([name, *(size / 1e6 for size in sizes), f"{max(own.total(), 0) / total:.1%}"])
    common.show("MB", ["run", *kinds, "growth", "added", "freed", "linked or copied", "share"], rows)


if __name__ == "__main__":
    main()
