"""Whether the audit finds the same when its vectors come from machines that embed in different precisions."""

import dataclasses
import functools
import io
from collections.abc import Iterator
from pathlib import Path

import common
import curation_data as data
import curation_scenes as scenes
import numpy as np
from PIL import Image

from shardmill import embed, knn
from shardmill.audit import audit, proof
from shardmill.recipe.audit import Audit
from shardmill.recipe.stages import DEFAULT_MODEL
from shardmill.samples.blocks import in_threads
from shardmill.samples.features import FeatureSpec
from shardmill.store.files import machine_cache

KINDS = ("duplicate", "leak", "lookalike", "mislabeled", "outlier")
Labelled = tuple[list[bytes], list[str]]


def flowers(folder: Path) -> Labelled:
    """With 112 edited copies, 28 files of the same pixels, 10 strangers, and 4% of the labels changed."""
    photos, rng = sorted(folder.glob("flowers/*/*.jpg")), np.random.default_rng(0)
    plan = data.planting(len(photos), 140)
    files = data.with_copies(photos, plan[:112]) + [lossless(photos[photo]) for photo, _ in plan[112:]]
    labels = np.array([path.parent.name for path in photos])
    labels = np.where(rng.random(len(labels)) < 0.05, rng.permutation(labels), labels)
    strangers = [path.read_bytes() for path in sorted(folder.glob("coco/*/*.jpg"))[::10]]
    return files + strangers, [*labels, *labels[[photo for photo, _ in plan]], *labels[: len(strangers)]]


def chess(folder: Path) -> Labelled:
    """Photos that differ from one another little more than precisions do, with 21 edited copies."""
    photos = sorted(folder.glob("chess/*/*.jpg"))
    files = data.with_copies(photos, data.planting(len(photos), 21))
    return files, ["board"] * len(files)


def gears(folder: Path) -> Labelled:
    files = [file for file, *_ in scenes.gears()]
    return files, ["gear"] * len(files)


def lossless(path: Path) -> bytes:
    Image.open(path).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def vectors(files: list[bytes], spec: FeatureSpec, kept: Path) -> np.ndarray:
    if not kept.exists():
        np.save(kept, embed.load(spec, embed.resolve(spec, "cpu"), "cpu").embed(files))
    return np.load(kept)


def compare(name: str, labelled: Labelled, spec: FeatureSpec, other: str, cache: Path) -> Iterator[list]:
    (files, labels), rng = labelled, np.random.default_rng(1)
    stem = f"{name}-{spec.model.replace('/', '-')}-{spec.size}"
    first, second = (
        vectors(files, dataclasses.replace(spec, precision=each), cache / f"{stem}-{each}.npy")
        for each in ("auto", other)
    )
    images = data.Images.of(files, first)
    split = np.where(rng.random(len(files)) < 0.2, "test", "train")

    @functools.cache
    def verdict(one: int, another: int) -> tuple:
        return tuple(proof.compare(files[one], files[another]))

    def verdicts(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
        pairs = zip(ones.tolist(), others.tolist(), strict=True)
        return np.array(in_threads(lambda pair: verdict(*pair), pairs), proof.VERDICT)

    def findings(share: float) -> dict[str, set[int]]:
        features = np.where((rng.random(len(files)) < share)[:, None], second, first)
        mixed = data.Images(images.facts, features, knn.search(features, data.K, metric="cosine"))
        samples, evidence = mixed.audit_inputs(label=labels, split=split)
        found = audit(samples, dataclasses.replace(evidence, verdicts=verdicts), Audit()).samples
        flags = found["flags"].to_pylist()
        return {kind: {row for row, own in enumerate(flags) if kind in own} for kind in KINDS}

    alone = findings(0)
    yield [name, "none", *(len(alone[kind]) for kind in KINDS)]
    for share in (0.03, 0.5, 1):
        found = findings(share)
        changes = (f"+{len(found[kind] - alone[kind])} −{len(alone[kind] - found[kind])}" for kind in KINDS)
        yield [name, f"{share:.0%}", *changes]


def main() -> None:
    sets = {make.__name__: make for make in (flowers, chess, gears)}
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=sets, default=sets)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--other", default="bf16", choices=["bf16", "fp16", "fp32"])
    parser.add_argument("--cache", type=Path, default=machine_cache() / "precisions", help="keeps vectors")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    spec = FeatureSpec(options.model, options.size)
    rows = [
        row
        for name in options.only
        for row in compare(name, sets[name](options.data), spec, options.other, options.cache)
    ]
    title = f"Flags with {embed.resolve(spec, 'cpu').precision} alone, and their changes"
    common.show(title, ["images", f"share in {options.other}", *KINDS], rows)


if __name__ == "__main__":
    main()
