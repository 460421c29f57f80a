"""What select gains over chance on CIFAR-10's features, and how still it holds."""

import time
from collections.abc import Iterator
from pathlib import Path

import common
import curation_data as data
import numpy as np
import pyarrow as pa
from sklearn.linear_model import LogisticRegression

from shardmill import knn
from shardmill.audit import Evidence, audit
from shardmill.recipe.audit import Audit
from shardmill.recipe.select import Select
from shardmill.samples import schema
from shardmill.select import select
from shardmill.store.files import machine_cache

TRAIN = 50_000
SEEDS = range(4)
Rows = Iterator[tuple[object, ...]]


class Benchmark:
    def __init__(self, folder: Path, cache: Path) -> None:
        self.cache = cache
        self.features = np.load(folder / "cifar10" / "dinov2_small_112.npy").astype(np.float32)
        labels = data.read_csv(folder / "cifar10" / "train_labels.csv")
        self.labels = {name: np.array([row[name] for row in labels]) for name in ("clean", "noisy")}
        self.answers = data.cifar_test_labels(folder)

    def table(self, rows: np.ndarray, labels: str | None) -> pa.Table:
        """These training images, with the flags that the audit gives their labels among all 50,000."""
        columns = {"id": schema.sample_ids("benchmark", map(str, rows)), "image": rows}
        columns |= {"split": ["train"] * len(rows), "status": ["kept"] * len(rows)}
        if labels:
            flags = [["mislabeled"] * suspect for suspect in self.suspects(labels)[rows].tolist()]
            columns |= {"label": self.labels[labels][rows], "flags": flags}
        return schema.conform(pa.table(columns), schema.COLUMNS)

    def suspects(self, labels: str) -> np.ndarray:
        kept = self.cache / f"suspects-{labels}.npy"
        if not kept.exists():
            features = self.features[:TRAIN]
            fields = dict.fromkeys(Evidence.__dataclass_fields__)
            fields |= {"features": features, "graph": knn.search(features, data.K, metric="cosine")}
            samples = schema.with_columns(self.table(np.arange(TRAIN), None), {"label": self.labels[labels]})
            options = Audit(duplicates="ignore", leaks="ignore", outliers="ignore")
            found = audit(samples, Evidence(**fields | {"metric": "cosine"}), options).samples
            self.cache.mkdir(parents=True, exist_ok=True)
            np.save(kept, [bool(flags) for flags in found["flags"].to_pylist()])
        return np.load(kept)

    def picks(self, samples: pa.Table, options: Select, dropped: np.ndarray | None = None) -> np.ndarray:
        """The images that are kept, when a reviewer drops some."""
        drop = np.isin(samples["image"], [] if dropped is None else dropped)
        columns = {
            "status": np.where(drop, "filtered", "kept"),
            "decision": pa.array(["drop"] * len(drop), mask=~drop),
        }
        found = select(schema.with_columns(samples, columns), self.features, [], options, samples).samples
        return samples["image"].to_numpy()[found["repeat"].to_numpy() > 0]

    def accuracy(self, rows: np.ndarray, labels: str) -> float:
        probe = LogisticRegression(max_iter=500).fit(self.features[rows], self.labels[labels][rows])
        return probe.score(self.features[TRAIN:], self.answers)

    def probe(self) -> Rows:
        for size, each, labels in (
            (TRAIN, 10, "clean"),
            (TRAIN, 10, "noisy"),
            (TRAIN, 100, "noisy"),
            (700, 30, "noisy"),
        ):
            samples, figures = self.table(np.arange(size), labels), []
            for strategy in ("representative", "random"):
                options = (Select(per_class=each, strategy=strategy, seed=seed) for seed in SEEDS)
                figures.append(
                    float(np.mean([self.accuracy(self.picks(samples, one), labels) for one in options]))
                )
            yield f"probe on {each} a class of {size // 10:,}, {labels} labels", *figures

    def stability(self) -> Rows:
        for size, each in ((700, 30), (5000, 100), (TRAIN, 10)):
            rows, options, label = np.arange(size), Select(per_class=each), self.labels["noisy"]
            samples = self.table(rows, "noisy")
            before = self.picks(samples, options)
            three = np.r_[before[label[before] == "cat"][:2], before[label[before] == "ship"][:1]]
            for change, after in (
                ("3 picks dropped by decisions", self.picks(samples, options, three)),
                (
                    "3 picks' files removed",
                    self.picks(self.table(np.setdiff1d(rows, three), "noisy"), options),
                ),
            ):
                new = np.setdiff1d(after, before)
                elsewhere = np.count_nonzero(~np.isin(label[new], ["cat", "ship"]))
                yield (
                    f"new picks of {len(before):,} from {size:,}: {change}",
                    f"{len(new)}, {elsewhere} in other classes",
                    "",
                )
            fewer = self.picks(samples.slice(0, size * 99 // 100), options)
            yield (
                f"new picks of {len(before):,} from {size:,}: 1% more images",
                len(np.setdiff1d(before, fewer)),
                "",
            )

    def rare(self) -> Rows:
        label = np.unique(self.labels["clean"], return_inverse=True)[1]
        for name, rare in (("odd", [1, 3, 5, 7, 9]), ("last", [5, 6, 7, 8, 9]), ("vehicle", [0, 1, 8, 9])):
            sizes = [150 if number in rare else 850 for number in range(10)]
            rows = np.sort(
                np.concatenate([np.flatnonzero(label == n)[:size] for n, size in enumerate(sizes)])
            )
            samples = self.table(rows, None)
            picks = [self.picks(samples, Select(total=500, seed=seed)) for seed in SEEDS]
            counts = ", ".join(str(np.isin(label[one], rare).sum()) for one in picks)
            yield (
                f"no labels, {name} classes rare: rare picks of 500",
                counts,
                round(500 * np.isin(label[rows], rare).mean()),
            )
            chance = self.picks(samples, Select(total=500, strategy="random"))
            yield "  probe on them", self.accuracy(picks[0], "clean"), self.accuracy(chance, "clean")
            fewer = self.picks(samples.slice(0, len(rows) * 99 // 100), Select(total=500))
            yield "  new picks with 1% more images", len(np.setdiff1d(picks[0], fewer)), ""

    def time(self) -> Rows:
        for labels, size in (
            ("noisy", {"per_class": 100}),
            ("noisy", {"fraction": 0.5}),
            (None, {"total": 5000}),
        ):
            samples, start = self.table(np.arange(TRAIN), labels), time.process_time()
            self.picks(samples, Select(**size))
            yield f"CPU seconds for {size}, {labels or 'no'} labels", time.process_time() - start, ""


def main() -> None:
    parts = ["probe", "stability", "rare", "time"]
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--cache", type=Path, default=machine_cache() / "selection", help="keeps the audit's flags"
    )
    arguments = parser.parse_args()
    benchmark = Benchmark(arguments.data, arguments.cache)
    rows = [row for part in arguments.only for row in getattr(benchmark, part)()]
    common.show("Selection", ["what", "representative", "random"], rows)


if __name__ == "__main__":
    main()
