"""ShardLoader beside DALI, SPDL, ImageFolder, webdataset, litdata and Mosaic streaming.

Photos to 224 px: random resized crop, flip, normalised float, batches of 64, two workers. A timing is a whole
epoch in a new process, from making the loader to its last batch. The S3 part needs SeaweedFS's `weed`.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import common
import loader_peers as peers

from shardmill.loaders import ShardLoader
from shardmill.store.versions import open_version

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import servers
from support.versions import publish

# Images a second in all and after the first batch, and milliseconds of CPU for each.
Rate = tuple[float, float, float]

PARTS = ("disk", "usual", "buckets", "s3", "resume", "memory")
# The photos of each folder are repeated up to this many batches.
BATCHES = {"flowers": 44, "coco": 24, "chess": 10}
# The module and loader of each peer that decodes in threads of its own.
PIPELINES = {"DALI": ("nvidia.dali", peers.dali), "SPDL": ("spdl.io", peers.spdl)}
BUCKETS = [(448, 576), (512, 512), (576, 448)]
# The module, writer and loader of each peer that has a format of its own.
STREAMERS = {
    "litdata": ("litdata", peers.write_litdata, peers.litdata),
    "mosaic": ("streaming", peers.write_mosaic, peers.mosaic),
}


def installed(candidates: dict[str, Any]) -> list[str]:
    """Those of the peers that can be imported. No timing then includes an import."""
    names = []
    for name, (module, *_) in candidates.items():
        try:
            importlib.import_module(module)
        except ModuleNotFoundError:
            print(f"Skipped {name}, which is not installed.")
        else:
            names.append(name)
    return names


def prepare(photos: Path, count: int, work: Path, streamers: list[str]) -> None:
    paths = sorted(photos.glob("*/*.jpg"))
    classes = sorted({path.parent.name for path in paths})
    samples = [
        {"data": path.read_bytes(), "label": path.parent.name, "number": classes.index(path.parent.name)}
        for path in paths
    ]
    samples = [samples[number % len(samples)] for number in range(count)]
    publish(work, samples, [{"format": "webdataset", "shard_size": peers.SHARD_BYTES}, {"format": "folder"}])
    for name in streamers:
        STREAMERS[name][1](samples, work / name)


def ours(uri: str, cache: Path | None = None, **options: Any) -> ShardLoader:
    if cache:
        os.environ["SHARDMILL_CACHE"] = str(cache)
    options = {"image_size": peers.SIDE} | options
    return ShardLoader(uri, batch_size=peers.BATCH, num_workers=peers.WORKERS, **options)


def in_new_process(work: Callable[[], Any]) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(work).result()


def epoch_rate(make: Callable[[], Iterable[Any]]) -> Rate:
    """A bucket's image counts by its pixels, as a share of a square's."""
    start, counts, ends = time.perf_counter(), [], []
    for batch in make():
        count, _, height, width = (batch["image"] if isinstance(batch, dict) else batch[0]).shape
        counts.append(count * height * width / 512**2 if (height, width) in BUCKETS else count)
        ends.append(time.perf_counter())
    # Workers end with their loader, and only then is their time counted.
    gc.collect()
    total = sum(counts)
    return (
        total / (ends[-1] - start),
        sum(counts[1:]) / (ends[-1] - ends[0]),
        1000 * sum(os.times()[:4]) / total,
    )


def compare(title: str, rates: dict[str, list[Rate]]) -> None:
    medians = {name: list(map(statistics.median, zip(*found, strict=True))) for name, found in rates.items()}
    own = medians["shardmill"]
    rows = [
        (name, round(rate), own[0] / rate, round(later), own[1] / later, cpu)
        for name, (rate, later, cpu) in medians.items()
    ]
    header = [
        "loader",
        "images/s",
        "shardmill is",
        "after the first batch",
        "shardmill is",
        "CPU ms an image",
    ]
    common.show(title, header, rows)


def race(title: str, makers: dict[str, Callable[[], Iterable[Any]]], rounds: int) -> None:
    rates: dict[str, list[Rate]] = {name: [] for name in makers}
    turns = list(makers)
    for _ in range(rounds):
        for name in turns:
            rates[name].append(in_new_process(partial(epoch_rate, makers[name])))
        turns.reverse()  # whoever goes first finds the machine cold
    compare(title, rates)


def from_disk(work: Path, rounds: int, *, fastest: bool, usual: bool) -> None:
    version = Path(open_version(work / "datasets/pets").uri)
    makers: dict[str, Callable[[], Iterable[Any]]] = {"shardmill": partial(ours, str(version))}
    if fastest:
        makers |= {
            name: partial(PIPELINES[name][1], version / "folder/train") for name in installed(PIPELINES)
        }
    for tune, way in enumerate(("usual", "tuned") if usual else ()):
        makers[f"ImageFolder, {way}"] = partial(peers.image_folder, version / "folder/train", bool(tune))
        makers[f"webdataset, {way}"] = partial(peers.web_dataset, version / "webdataset", bool(tune))
    race(f"From disk: {work.name}", makers, rounds)


def with_buckets(work: Path, rounds: int) -> None:
    make = partial(ours, str(work / "datasets/pets"), image_size=512, augment=False)
    makers = {"shardmill": partial(make, buckets=BUCKETS), "without buckets": make}
    race(f"Buckets, in images of 512 × 512: {work.name}", dict(makers), rounds)


@contextlib.contextmanager
def seaweedfs(weed: str, folder: Path) -> Iterator[None]:
    with servers.seaweedfs(folder, weed, volume_megabytes=1024) as endpoint:
        os.environ.update(servers.s3_environment(endpoint), S3_ENDPOINT_URL=endpoint)
        yield


def upload(work: Path) -> None:
    import s3fs

    fs = s3fs.S3FileSystem()
    fs.mkdir("bench")
    for path in work.rglob("*"):
        if path.is_file() and "folder" not in path.relative_to(work).parts:
            fs.put_file(str(path), f"bench/{path.relative_to(work)}")


def from_s3(work: Path, rounds: int, weed: str, streamers: list[str]) -> None:
    makers: dict[str, Callable[[Path], Iterable[Any]]] = {
        "shardmill": partial(ours, "s3://bench/datasets/pets")
    }
    makers |= {name: partial(STREAMERS[name][2], f"s3://bench/{name}") for name in streamers}
    for module in ("s3fs", "stamina", "boto3"):
        importlib.import_module(module)
    rates: dict[str, dict[str, list[Rate]]] = {
        way: {name: [] for name in makers} for way in ("cold", "cached")
    }
    with tempfile.TemporaryDirectory() as server, seaweedfs(weed, Path(server)):
        in_new_process(partial(upload, work))
        for _ in range(rounds):
            for name, make in makers.items():
                with tempfile.TemporaryDirectory() as cache:
                    for found in rates.values():
                        found[name].append(in_new_process(partial(epoch_rate, partial(make, Path(cache)))))
    for way, found in rates.items():
        compare(f"From S3, {way}", found)


def first_batch(uri: str, state: dict[str, Any] | None) -> float:
    start = time.perf_counter()
    loader = ours(uri)
    if state:
        loader.load_state_dict(state)
    next(iter(loader))
    return time.perf_counter() - start


def state_near_end(uri: str) -> dict[str, Any]:
    loader = ours(uri)
    return loader.state_dict() | {"position": len(loader) * 9 // 10 * peers.BATCH}


def resume(uri: str) -> None:
    states = None, in_new_process(partial(state_near_end, uri))
    timings = [[in_new_process(partial(first_batch, uri, state)) for state in states] for _ in range(5)]
    fresh, resumed = map(statistics.median, zip(*timings, strict=True))
    common.show(
        "Seconds to the first batch", ["fresh", "at 90%", "ratio"], [(fresh, resumed, resumed / fresh)]
    )


def worker_megabytes(uri: str) -> list[tuple[int, float]]:
    loader, rows = ours(uri), []
    for epoch in range(6):
        for _ in loader:
            pass
        pids = ",".join(str(child.pid) for child in multiprocessing.active_children())
        rows.append(
            (epoch, max(map(int, subprocess.check_output(["ps", "-o", "rss=", "-p", pids]).split())) / 1024)
        )
    return rows


def measure(work: Path, parts: set[str], rounds: int, weed: str | None, streamers: list[str]) -> None:
    uri = str(work / "datasets/pets")
    if parts & {"disk", "usual"}:
        from_disk(work, rounds, fastest="disk" in parts, usual="usual" in parts)
    if "buckets" in parts:
        with_buckets(work, rounds)
    if "resume" in parts:
        resume(uri)
    if "memory" in parts:
        common.show(
            "The largest worker", ["epoch", "resident MiB"], in_new_process(partial(worker_megabytes, uri))
        )
    if "s3" in parts and weed:
        from_s3(work, rounds, os.path.abspath(weed), streamers)
    elif "s3" in parts:
        print("Skipped S3: give SeaweedFS's program with --weed.")


def main() -> None:
    arguments = common.parser(__doc__)
    arguments.add_argument("--photos", nargs="*", choices=BATCHES, default=list(BATCHES))
    arguments.add_argument("--images", type=int, help="repeat the photos up to this count")
    arguments.add_argument("--rounds", type=int, default=3)
    arguments.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    arguments.add_argument("--work", type=Path, help="keep the prepared datasets here, and reuse them")
    arguments.add_argument("--weed", default=shutil.which("weed"))
    options = arguments.parse_args()
    # No timing includes an import. Where pandas is installed, pyarrow imports it on first use.
    for module in ("pandas", "webdataset"):
        importlib.import_module(module)
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.photos:
            # The slower parts run on the first photos only.
            parts = {*options.parts} if name == options.photos[0] else {*options.parts} & {"disk", "buckets"}
            work, count = (
                (options.work or Path(scratch)) / name,
                options.images or BATCHES[name] * peers.BATCH,
            )
            streamers = installed(STREAMERS) if "s3" in parts else []
            if not all((work / folder).exists() for folder in ("datasets", *streamers)):
                in_new_process(partial(prepare, options.data / name, count, work, streamers))
            measure(work, parts, options.rounds, options.weed, streamers)


if __name__ == "__main__":
    main()
