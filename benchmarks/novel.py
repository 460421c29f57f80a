"""What to label next: unseen classes and junk among `novel`'s picks, on CIFAR-10 with classes held out."""

import functools
from pathlib import Path

import common
import curation_data
import numpy as np
import outliers_data as data
import pyarrow as pa
from PIL import Image

from shardmill import knn
from shardmill.audit import Evidence, audit
from shardmill.images import decode, thumbnails
from shardmill.recipe.audit import Audit
from shardmill.recipe.select import Select
from shardmill.samples import schema
from shardmill.samples.features import FeatureSpec
from shardmill.samples.vectors import unit_rows
from shardmill.select import select
from shardmill.store.files import machine_cache

LABELLED, SEEN, UNSEEN, JUNK, PICKS = 1000, 2700, 300, 60, 300
SPEC = FeatureSpec("facebook/dinov2-small", 112)


def noise(rng: np.random.Generator) -> Image.Image:
    side = int(rng.integers(4, 64))
    return Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).resize((64, 64))


def blank(rng: np.random.Generator) -> Image.Image:
    return Image.new("RGB", (32, 32), tuple(rng.integers(0, 256, 3).tolist()))


def k_centre(pool: np.ndarray, labelled: np.ndarray) -> list[int]:
    distance, picks = 1 - (pool @ labelled.T).max(1), []
    for _ in range(PICKS):
        picks.append(int(distance.argmax()))
        distance = np.minimum(distance, 1 - pool @ pool[picks[-1]])
    return picks


def audited(features: np.ndarray, labels: np.ndarray, preview) -> tuple[pa.Table, knn.Neighbors]:
    count, graph = len(features), knn.search(features, 50, metric="cosine")
    columns = {"id": schema.sample_ids("benchmark", map(str, range(count))), "image": np.arange(count)}
    columns |= {"split": ["train"] * count, "status": ["kept"] * count}
    columns["label"] = [*labels.tolist(), *[None] * (count - len(labels))]
    fields = dict.fromkeys(Evidence.__dataclass_fields__) | {"features": features, "metric": "cosine"}
    evidence = Evidence(**fields | {"graph": graph, "previews": functools.partial(map, preview)})
    options = Audit(duplicates="ignore", leaks="ignore")
    return audit(schema.conform(pa.table(columns), schema.COLUMNS), evidence, options).samples, graph


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=range(10, 15), help="each holds out two classes"
    )
    parser.add_argument(
        "--cache", type=Path, default=machine_cache() / "novel", help="keeps the junk's vectors"
    )
    arguments = parser.parse_args()
    root = arguments.data / "cifar10"
    features = unit_rows(np.load(root / "dinov2_small_112.npy").astype(np.float32))
    labels = np.array([row["clean"] for row in curation_data.read_csv(root / "train_labels.csv")])
    files = curation_data.cifar_files(arguments.data, "train")
    kinds = {"noise": noise, "blanks": blank, "pages": data.page, "screenshots": data.screenshot}
    junk = {name: data.drawn(draw, JUNK) for name, draw in kinds.items()} | {"digits": data.digits(JUNK)}
    junk["COCO photos"] = data.folder(arguments.data / "coco", JUNK)
    first = {name: len(features) + JUNK * place for place, name in enumerate(junk)}
    junk_files = [file for images in junk.values() for file in images.read()]
    vectors = [unit_rows(data.vectors(arguments.cache, name, one, SPEC)) for name, one in junk.items()]
    files += [b""] * (len(features) - len(files)) + junk_files
    features = np.vstack([features, *vectors])

    @functools.cache
    def preview(image: int) -> bytes:
        return thumbnails.make_thumbnails(decode(files[image])).preview

    rows, confidence, right = [], [], []
    for mix in (list(junk)[:-1], ["noise"], ["COCO photos"]):
        figures = []
        for seed in arguments.seeds:
            rng = np.random.default_rng(seed)
            held_out = np.isin(labels, rng.choice(np.unique(labels), 2, replace=False))
            seen = rng.permutation(np.flatnonzero(~held_out))[: LABELLED + SEEN]
            strays = [first[mix[place % len(mix)]] + place for place in range(JUNK)]
            images = np.r_[seen, rng.permutation(np.flatnonzero(held_out))[:UNSEEN], strays]
            own = features[images]
            samples, graph = audited(own, labels[seen[:LABELLED]], lambda row, at=images: preview(at[row]))
            found = select(samples, own, [], Select(strategy="novel", total=PICKS), None, graph).samples
            kind = np.repeat([0, 1, 2], [SEEN, UNSEEN, JUNK])
            picks = (
                found["repeat"].to_numpy()[LABELLED:] > 0,
                k_centre(own[LABELLED:], own[:LABELLED]),
                rng.permutation(len(kind))[:PICKS],
            )
            figures.append([np.bincount(kind[one], minlength=3)[1:] for one in picks])
            known = samples.slice(LABELLED, SEEN)
            confidence += known["suggested_confidence"].to_pylist()
            right += (known["suggested_label"].to_numpy() == labels[seen[LABELLED:]]).tolist()
        rows.append((", ".join(mix), *(f"{a:.0f}; {b:.1f}" for a, b in np.mean(figures, 0))))
    common.show(f"Unseen classes; junk, among {PICKS} picks", ["junk", "novel", "k-centre", "random"], rows)

    stated, is_right, band = np.array(confidence), np.array(right), np.digitize(confidence, [0.5, 0.7, 0.9])
    rows = [(stated[band == one].mean(), is_right[band == one].mean()) for one in np.unique(band)]
    common.show("Suggested labels in the pool's known classes", ["mean confidence", "right"], rows)


if __name__ == "__main__":
    main()
