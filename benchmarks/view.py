"""`shardmill view` on a million samples, driven in headless Chromium.

The version is made up: its table has every kind of column, its features are random clusters, and each
sample is one of the flower photos: in the output if it is kept, else at its source. A step ends when every
picture in sight has loaded.
"""

import hashlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from common import parser, seconds, show
from playwright.sync_api import Page, sync_playwright

from shardmill.formats.index import INDEX, Place
from shardmill.images import probe
from shardmill.samples.blocks import blocks
from shardmill.samples.codes import sentence, tally
from shardmill.samples.schema import published_table
from shardmill.store.objects import file_sha256
from shardmill.store.tables import to_parquet
from shardmill.store.versions import FORMAT_VERSION, MANIFEST, NEIGHBORS, SAMPLES

CLASSES, WIDTH, NEIGHBORS_EACH = 1000, 384, 20
SHOWN = """() => {
  const pictures = [...document.querySelectorAll("#grid .card .frame > :first-child")];
  return !window.earlier?.isConnected && pictures.length && pictures.every((one) => one.naturalWidth);
}"""
FILTERS = {
    "a class": "class=class 7",
    "dropped, in train": "status=dropped&split=train",
    "a flag, by its score": "flag=mislabeled",
    "all, sorted by a score": "sort=outlier_score",
    "where, the first": "where=quality > 0.5 AND license = 'cc0'",
    "where, the next": "where=width < 400 AND label LIKE 'class 1%25'",
    "words in names and captions": "find=number 4242",
}


def make_version(folder: Path, photos: list[Path], count: int) -> None:
    rng, rows = np.random.default_rng(0), np.arange(count)
    (folder / "webdataset").mkdir(parents=True)
    places, own_hashes = [], []
    with (folder / "webdataset/photos.tar").open("wb") as pack:
        for data in map(Path.read_bytes, photos):
            place = Place.of(data, "photos.tar", pack.tell())
            own_hashes.append(hashlib.sha256(data).hexdigest())
            places.append(place._asdict() | dict(zip(("width", "height"), probe(data)[1:3], strict=True)))
            pack.write(data)
    types = {"file": "string", "offset": "int64", "length": "int64", "crc32": "uint32"}
    stored = pa.Table.from_pylist(places, pa.schema(types | {"width": "int32", "height": "int32"}))
    stored = stored.take(shown := rng.integers(len(places), size=count))

    hashes = [hashlib.sha256(str(row).encode()).hexdigest() for row in range(count)]
    ids = pa.array(hashlib.sha256(one.encode()).hexdigest()[:24] for one in hashes)
    classes, labels = [f"class {number}" for number in range(CLASSES)], rng.integers(CLASSES, size=count)
    label = pa.array(classes).take(labels)
    status = pa.array(rng.choice(["kept", "duplicate", "unselected"], count, p=[0.9, 0.03, 0.07]))
    kept, scores = pc.equal(status, "kept"), rng.random((4, count), np.float32)
    made_up = sentence("/data/photos/", label, "/", pc.utf8_slice_codeunits(ids, 4, 20), ".jpg")
    suspect = scores[0] > 0.98
    table = pa.table(
        {
            "id": ids,
            "source": pc.if_else(kept, made_up, pa.array(map(str, photos)).take(shown)),
            "sha256": pc.if_else(kept, hashes, pa.array(own_hashes).take(shown)),
            "split": rng.choice(["train", "val"], count, p=[0.95, 0.05]),
            "label": label,
            "width": stored["width"],
            "height": stored["height"],
            "status": status,
            "reason": pc.if_else(kept, None, "Made up."),
            "flags": pa.ListArray.from_arrays(np.r_[0, suspect.cumsum()], ["mislabeled"] * suspect.sum()),
            "duplicate_of": pc.if_else(pc.equal(status, "duplicate"), ids.take(rows // 2), None),
            "label_score": scores[0],
            "suggested_label": pa.array(classes).take(rng.integers(CLASSES, size=count)),
            "outlier_score": scores[1],
            "duplicate_score": scores[2],
            "source_name": pa.repeat("folder", count),
            "position": rows,
            "captions": pa.ListArray.from_arrays(
                np.r_[rows, count], sentence(label, ", photo number ", rows)
            ),
            "repeat": kept.cast(pa.int32()),
            "image": rows,
            "user.quality": scores[3],
            "user.license": rng.choice(["cc0", "cc-by", "unknown"], count),
        }
    )
    (folder / SAMPLES).write_bytes(to_parquet(published_table(table)))
    index = {"key": ids, "id": ids, "split": table["split"], "shard": stored["file"]}
    index |= {"label": labels.astype(np.int32)} | dict(zip(stored.column_names, stored.columns, strict=True))
    (folder / "webdataset" / INDEX).write_bytes(to_parquet(pa.table(index).filter(kept)))
    write_features(folder / NEIGHBORS, labels, rng)

    manifest: dict[str, Any] = {"format_version": FORMAT_VERSION, "name": "million", "version": "0" * 16}
    manifest |= {"classes": classes, "categories": [], "sources": {"folder": count}}
    manifest |= {"counts": tally(status), "splits": tally(table["split"].filter(kept))}
    manifest["outputs"] = {"webdataset": {}}
    manifest["files"] = {
        str(path.relative_to(folder)): {"sha256": file_sha256(path), "bytes": path.stat().st_size}
        for path in folder.rglob("*.*")
    }
    (folder / MANIFEST).write_text(json.dumps(manifest))


def write_features(path: Path, labels: np.ndarray, rng: np.random.Generator) -> None:
    centres, noise = (rng.standard_normal((rows, WIDTH), np.float32) for rows in (CLASSES, 4099))
    with h5py.File(path, "w") as file:
        file.attrs["metric"] = "cosine"
        features = file.create_dataset("features", (len(labels), WIDTH), "f2")
        for part in blocks(len(labels), 1 << 14):
            vectors = centres[labels[part]] + noise[np.arange(part.start, part.stop) % len(noise)] / 2
            features[part] = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype("f2")
        file["indices"] = rng.integers(len(labels), size=(len(labels), NEIGHBORS_EACH))
        file["distances"] = np.sort(rng.random((len(labels), NEIGHBORS_EACH), np.float32))


def peak_mib(process: subprocess.Popen[str]) -> int:
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


def go(page: Page, view: str) -> None:
    page.evaluate("(view) => { earlier = document.querySelector('#grid .card'); location.hash = view }", view)
    page.wait_for_function(SHOWN, polling=10)


def press(page: Page, keys: str) -> None:
    for key in keys:
        page.keyboard.press(key)
    page.wait_for_function("() => /Saved|Undid/.test(document.getElementById('said').value)", polling=10)


def open_first(page: Page) -> None:
    page.keyboard.press("Enter")
    page.wait_for_function("() => document.querySelectorAll('.strip .card').length >= 12", polling=10)


def open_map(page: Page) -> None:
    page.evaluate("location.hash = 'tab=overview'")
    page.wait_for_function("() => document.querySelector('#map canvas')", polling=10)


def further_steps(page: Page) -> dict[str, Callable[[], None]]:
    id = page.locator("#grid .card").first.get_attribute("data-id")
    return {
        "drop a sample": lambda: press(page, "d"),
        "open a sample, with its neighbours": lambda: open_first(page),
        "the 1,000 most similar, the first time": lambda: go(page, f"like={id}"),
        "counts and map, the first time": lambda: open_map(page),
        "an area of the map, the first time": lambda: go(page, "area=0,0,0.5,0.5"),
        "filter: val": lambda: go(page, "split=val"),
        "drop all of val, a twentieth": lambda: press(page, "ad"),
        "undo that": lambda: press(page, "z"),
    }


def measure(folder: Path, scratch: Path, runs: int, everything: bool) -> list[list[object]]:
    times: dict[str, list[float]] = {}
    peaks: dict[str, int] = {}
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        for run in range(runs):
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            page.set_default_timeout(120_000)
            page.on("dialog", lambda dialog: dialog.accept())
            start, command = time.perf_counter(), [sys.executable, "-m", "shardmill.cli", "view", str(folder)]
            with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=scratch, text=True) as process:

                def record(step: str, took: float, process: subprocess.Popen[str] = process) -> None:
                    times.setdefault(step, []).append(took)
                    peaks[step] = max(peaks.get(step, 0), peak_mib(process))

                try:
                    assert process.stdout
                    link = process.stdout.readline().strip()
                    record("the command to its link", time.perf_counter() - start)
                    page.goto(link, wait_until="commit")
                    page.wait_for_function(SHOWN, polling=10)
                    record("the command to the first screen", time.perf_counter() - start)
                    for step, view in FILTERS.items():
                        record(f"filter: {step}", seconds(lambda page=page, view=view: go(page, view)))
                    for step, work in further_steps(page).items() if everything and run == runs - 1 else ():
                        record(step, seconds(work))
                finally:
                    page.close()
                    process.terminate()
    return [[step, statistics.median(took), max(took), peaks[step]] for step, took in times.items()]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--samples", type=int, default=1_000_000)
    arguments.add_argument("--runs", type=int, default=3)
    arguments.add_argument("--folder", type=Path, help="keep the version here, or use the one that is here")
    arguments.add_argument("--filters-only", action="store_true")
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch, "version")).absolute()
        if not (folder / MANIFEST).exists():
            make_version(folder, sorted(options.data.absolute().glob("flowers/*/*.jpg")), options.samples)
        count = sum(json.loads((folder / MANIFEST).read_text())["counts"].values())
        rows = measure(folder, Path(scratch), options.runs, not options.filters_only)
    show(f"shardmill view, {count:,} samples", ["Step", "Median s", "Slowest s", "Peak MiB so far"], rows)


if __name__ == "__main__":
    main()
