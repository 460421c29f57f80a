"""How well the audit and select do on labelled public data, at their defaults, beside other tools."""

import json
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import common
import curation_data as data
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import scale

from shardmill.audit import audit
from shardmill.recipe.audit import Audit
from shardmill.recipe.select import Select
from shardmill.samples.features import FeatureSpec
from shardmill.select import select
from shardmill.store.files import machine_cache

TRAIN = 50_000
COPIES_ONLY = Audit(labels="ignore", outliers="ignore")
# The usual limit on the bits in which the pHashes of two copies differ.
PHASH_BITS = 10
Rows = Iterator[tuple[object, ...]]


def flagged(samples: pa.Table, flag: str) -> np.ndarray:
    return np.array([flag in flags for flags in samples["flags"].to_pylist()])


def keepers(samples: pa.Table) -> np.ndarray:
    """The row that stays for each row."""
    other = pc.index_in(samples["duplicate_of"], samples["id"].combine_chunks()).fill_null(-1).to_numpy()
    return np.where(samples["status"].to_numpy() == "duplicate", other, np.arange(len(samples)))


def phash_keepers(images: data.Images) -> np.ndarray:
    hashes = images.facts["phash"].to_numpy().view(np.uint64)
    return (np.bitwise_count(hashes[:, None] ^ hashes) <= PHASH_BITS).argmax(1)


class Benchmark:
    def __init__(self, folder: Path, cache: Path) -> None:
        self.folder, self.cache = folder, cache
        self.features = np.load(folder / "cifar10" / "dinov2_small_112.npy").astype(np.float32)
        labels = data.read_csv(folder / "cifar10" / "train_labels.csv")
        self.clean, self.noisy = (np.array([row[name] for row in labels]) for name in ("clean", "noisy"))

    @cached_property
    def cifar(self) -> data.Images:
        def files() -> list[bytes]:
            return data.cifar_files(self.folder, "train") + data.cifar_files(self.folder, "test")

        return data.prepared(self.cache, "cifar", files, self.features)

    @cached_property
    def train(self) -> data.Images:
        return data.prepared(
            self.cache, "cifar-train", lambda: data.cifar_files(self.folder, "train"), self.features[:TRAIN]
        )

    def once(self, name: str, measure: Callable[[], list[float]]) -> list[float]:
        """A slow peer's figures are kept between runs."""
        kept = self.cache / f"{name}.json"
        if not kept.exists():
            kept.write_text(json.dumps(measure()))
        return json.loads(kept.read_text())

    def leaks(self) -> Rows:
        even = np.arange(TRAIN, len(self.features), 2)
        known = [
            TRAIN + int(row["test_index"])
            for row in data.read_csv(self.folder / "cifar10" / "leaks_even.csv")
        ]
        truth = np.isin(even, known)
        samples, evidence = self.cifar.audit_inputs(split=["train"] * TRAIN + ["test"] * 10_000)
        found = audit(samples, evidence, COPIES_ONLY).samples.take(even)
        hashes = self.cifar.facts["phash"].to_numpy().view(np.uint64)
        bits = [-int(np.bitwise_count(hashes[:TRAIN] ^ own).min()) for own in hashes[even]]
        ours = average_precision_score(truth, found["duplicate_score"])
        yield "CIFAR-10 leaks, AP", ours, "pHash", average_precision_score(truth, bits)
        yield "", "", "cosine", average_precision_score(truth, -evidence.to_train.distances[::2, 0])
        leak = flagged(found, "leak")
        yield "  listed leaks flagged", f"{leak[truth].sum()} of {truth.sum()}", "", ""
        yield "  unlisted images flagged", f"{leak[~truth].sum()} of {(~truth).sum()}", "", ""

    def copies(self) -> Rows:
        photos = sorted((self.folder / "flowers").glob("*/*"))
        plan = data.planting(len(photos), 280)
        images = data.prepared(self.cache, "flowers", lambda: data.with_copies(photos, plan))
        planted, source = len(photos) + np.arange(len(plan)), np.array([photo for photo, _ in plan])
        photo = np.concatenate([np.arange(len(photos)), source])
        origin = data.origins(photos)[photo]
        figures = []
        for keeper in (keepers(audit(*images.audit_inputs(), COPIES_ONLY).samples), phash_keepers(images)):
            dropped = keeper != np.arange(len(keeper))
            right = dropped & (origin[keeper] == origin)
            caught = right[planted] | (keeper[source] == planted)
            figures.append((caught.mean(), right[dropped].mean(), (photo[keeper] == photo)[dropped].mean()))
        names = (
            "edited flower photos, recall",
            "  precision",
            "  precision, if the photos' own repeats count as wrong",
        )
        for name, ours, theirs in zip(names, *figures, strict=True):
            yield name, ours, "pHash", theirs

    def digits(self) -> Rows:
        for name, spec in (
            ("digits", data.SPEC),
            ("digits-resnet", FeatureSpec("timm/resnet18.a1_in1k", 64)),
        ):
            images = data.prepared(self.cache, name, data.digit_files, spec)
            ours, theirs = keepers(audit(*images.audit_inputs(), COPIES_ONLY).samples), phash_keepers(images)
            shares = [f"{(keeper != np.arange(len(keeper))).mean():.2%}" for keeper in (ours, theirs)]
            yield f"distinct digits dropped, {spec.model}", shares[0], "pHash", shares[1]

    def labels(self) -> Rows:
        found = audit(*self.train.audit_inputs(label=self.noisy), Audit()).samples
        ours = self.label_figures(found["label_score"].to_numpy(), flagged(found, "mislabeled"))
        peers = {
            "cleanlab, logistic": self.once("logistic", self.logistic),
            "Datalab": self.once("datalab", self.datalab),
        }
        for place, figure in enumerate(("AP", "F1")):
            for name, theirs in peers.items():
                yield f"CIFAR-10N wrong labels, {figure}", ours[place], name, theirs[place]

    def label_figures(self, score: np.ndarray, flags: np.ndarray) -> list[float]:
        wrong = self.clean != self.noisy
        return [float(average_precision_score(wrong, score)), float(f1_score(wrong, flags))]

    def logistic(self) -> list[float]:
        from cleanlab.filter import find_label_issues
        from cleanlab.rank import get_label_quality_scores

        labels = np.unique(self.noisy, return_inverse=True)[1]
        model = LogisticRegression(C=0.01, max_iter=200)
        chances = cross_val_predict(model, scale(self.features[:TRAIN]), labels, method="predict_proba")
        return self.label_figures(
            -get_label_quality_scores(labels, chances), find_label_issues(labels, chances, n_jobs=1)
        )

    def datalab(self) -> list[float]:
        from cleanlab import Datalab
        from scipy.sparse import csr_matrix

        # It gets the same graph as the audit, which spares it two searches.
        indices, distances = self.train.graph
        starts = np.arange(0, indices.size + 1, data.K)
        graph = csr_matrix((distances.ravel(), indices.ravel(), starts), (TRAIN, TRAIN))
        lab = Datalab({"label": self.noisy.tolist()}, label_name="label", verbosity=0)
        checks: dict[str, dict] = {"label": {}, "near_duplicate": {}, "outlier": {}}
        seconds = common.seconds(
            lambda: lab.find_issues(features=self.features[:TRAIN], knn_graph=graph, issue_types=checks)
        )
        issues = lab.get_issues("label")
        return [*self.label_figures(-issues["label_score"], issues["is_label_issue"]), seconds]

    def subsets(self) -> Rows:
        answers = data.cifar_test_labels(self.folder)
        for name, labels in (("true", self.clean), ("CIFAR-10N", self.noisy)):
            audited = audit(*self.train.audit_inputs(label=labels), Audit()).samples
            accuracy = {}
            for strategy in ("representative", "random"):
                scores = []
                for seed in range(5):
                    options = Select(per_class=10, strategy=strategy, seed=seed)
                    rows = select(audited, self.train.features, self.train.graph, [], options).samples[
                        "repeat"
                    ]
                    rows = np.flatnonzero(rows.to_numpy())
                    probe = LogisticRegression(max_iter=500).fit(self.features[rows], labels[rows])
                    scores.append(probe.score(self.features[TRAIN:], answers))
                accuracy[strategy] = float(np.mean(scores))
            yield (
                f"probe on 10 a class, {name} labels",
                accuracy["representative"],
                "random",
                accuracy["random"],
            )

    def time(self) -> Rows:
        samples, evidence = self.train.audit_inputs(label=self.noisy)

        def curate() -> None:
            audited = audit(samples, evidence, Audit()).samples
            select(audited, evidence.features, evidence.graph, [], Select(per_class=100))

        ours, theirs = common.seconds(curate), self.once("datalab", self.datalab)[2]
        yield "audit and select, 50,000 samples, s", ours, "Datalab", theirs


def main() -> None:
    parts = ["leaks", "copies", "digits", "labels", "subsets", "time"]
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--cache",
        type=Path,
        default=machine_cache() / "curation",
        help="keeps features and the slow peers' figures",
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    benchmark = Benchmark(arguments.data, arguments.cache)
    rows = [row for part in arguments.only for row in getattr(benchmark, part)()]
    common.show("Curation", ["what", "shardmill", "peer", "peer's"], rows)


if __name__ == "__main__":
    main()
