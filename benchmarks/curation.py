"""How well the audit does on labelled public data and made-up scenes, at its defaults, beside other tools."""

import json
import math
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import collages
import common
import curation_data as data
import curation_scenes as scenes
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import scale

from shardmill import embed
from shardmill.audit import audit
from shardmill.cli.demo_data import make_digits
from shardmill.images import decode
from shardmill.recipe.audit import Audit
from shardmill.recipe.stages import Embed
from shardmill.samples.features import FeatureSpec
from shardmill.store.files import machine_cache

TRAIN = 50_000
COPIES_ONLY = Audit(labels="ignore", outliers="ignore")
# The usual limit on the bits in which the pHashes of two copies differ.
PHASH_BITS = 10
DEMO_SPEC = FeatureSpec("timm/resnet18.a1_in1k", 64)
# Pieces whose feet are nearer than this many pixels stand on one square.
SQUARE = 14
Rows = Iterator[tuple[object, ...]]


def flagged(samples: pa.Table, flag: str) -> np.ndarray:
    return np.array([flag in flags for flags in samples["flags"].to_pylist()])


def keepers(samples: pa.Table) -> np.ndarray:
    """The row that stays for each row."""
    other = pc.index_in(samples["duplicate_of"], samples["id"].combine_chunks()).fill_null(-1).to_numpy()
    return np.where(samples["status"].to_numpy() == "kept", np.arange(len(samples)), other)


def same_position(ours: list[tuple[int, float, float]], theirs: list[tuple[int, float, float]]) -> bool:
    return len(ours) == len(theirs) and all(
        any(one[0] == other[0] and math.dist(one[1:], other[1:]) < SQUARE for other in theirs) for one in ours
    )


def phash_keepers(images: data.Images) -> np.ndarray:
    hashes = images.facts["phash"].to_numpy().view(np.uint64)
    return (np.bitwise_count(hashes[:, None] ^ hashes) <= PHASH_BITS).argmax(1)


class Benchmark:
    def __init__(self, folder: Path, cache: Path, photos: int) -> None:
        self.folder, self.cache, self.photos = folder, cache, photos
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
        alike = flagged(found, "lookalike") & ~leak
        for name, among in (("listed leaks", truth), ("unlisted images", ~truth)):
            counts = f"{leak[among].sum()}; {alike[among].sum()} of {among.sum()}"
            yield f"  {name} flagged as leaks; as look-alikes", counts, "", ""

    def copies(self) -> Rows:
        photos = sorted((self.folder / "flowers").glob("*/*"))
        plan = data.planting(len(photos), 420)
        images = data.prepared(self.cache, "edited-flowers", lambda: data.with_copies(photos, plan))
        planted, source = len(photos) + np.arange(len(plan)), np.array([photo for photo, _ in plan])
        origin = data.origins(photos)[np.concatenate([np.arange(len(photos)), source])]
        marked = np.array(["watermarked" in edits for _, edits in plan])
        found = audit(*images.audit_inputs(), COPIES_ONLY).samples

        def measure(keeper: np.ndarray) -> tuple[np.ndarray, float]:
            dropped = keeper != np.arange(len(keeper))
            right = dropped & (origin[keeper] == origin)
            return right[planted] | (keeper[source] == planted), right[dropped].mean()

        (ours, precision), (theirs, their_precision) = map(measure, (keepers(found), phash_keepers(images)))
        noticed = ours | flagged(found, "lookalike")[planted]
        name = f"{(~marked).sum()} edited flower photos"
        yield f"{name}, dropped", ours[~marked].mean(), "pHash", theirs[~marked].mean()
        yield "  dropped or flagged", noticed[~marked].mean(), "", ""
        yield "  precision of what is dropped", precision, "pHash", their_precision
        yield (
            f"{marked.sum()} watermarked ones, dropped or flagged",
            noticed[marked].mean(),
            "pHash",
            theirs[marked].mean(),
        )

    def lookalikes(self) -> Rows:
        photos = sorted((self.folder / "flowers").glob("*/*"))[::75]
        for name, scene in (
            ("gears", scenes.gears()),
            ("invoices", scenes.invoices()),
            ("still-life shots", scenes.still_life([decode(path.read_bytes()) for path in photos])),
        ):
            files, splits, labels = map(list, zip(*scene, strict=True))
            images = data.prepared(self.cache, name, files.copy)
            found = audit(*images.audit_inputs(split=splits, label=labels), Audit()).samples
            kept = (keeper == np.arange(len(files)) for keeper in (keepers(found), phash_keepers(images)))
            ours, theirs = (f"{one.sum()} of {len(files)}" for one in kept)
            yield f"{name} kept", ours, "pHash", theirs

    def chess(self) -> Rows:
        files, splits, pieces = map(list, zip(*data.chess(self.folder), strict=True))
        images = data.prepared(self.cache, "chess", files.copy)
        # The audit is not told of the pieces, which would only make it drop fewer.
        keeper = keepers(audit(*images.audit_inputs(split=splits), Audit()).samples)
        dropped = np.flatnonzero(keeper != np.arange(len(files)))
        wrong = sum(not same_position(pieces[row], pieces[keeper[row]]) for row in dropped)
        counts = f"{len(dropped)} of {len(files)}; {sum(splits[row] == 'test' for row in dropped)}; {wrong}"
        yield "chess photos dropped; from test; with other pieces or squares", counts, "", ""

    def demo(self) -> Rows:
        digits = make_digits()
        broken = set().union(*digits.planted["failed"])
        paths = sorted(set(digits.files) - broken)
        files = list(dict.fromkeys(digits.files[path] for path in paths))
        images = data.prepared(self.cache, "demo", files.copy, DEMO_SPEC)
        splits, labels, _ = map(list, zip(*(path.split("/") for path in paths), strict=True))
        image = np.array([files.index(digits.files[path]) for path in paths])
        statuses = audit(*images.audit_inputs(image, split=splits, label=labels), COPIES_ONLY).samples[
            "status"
        ]
        for status in ("duplicate", "leak"):
            blamed = set(np.array(paths)[statuses.to_numpy() == status])
            caught = sum(not blamed.isdisjoint(fault) for fault in digits.planted[status])
            counts = f"{caught} of {len(digits.planted[status])}; {len(blamed) - caught}"
            yield f"the demo's {status}s caught; others dropped", counts, "", ""

    def digits(self) -> Rows:
        for name, spec in (("digits", data.SPEC), ("digits-resnet", DEMO_SPEC)):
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

    def time(self) -> Rows:
        samples, evidence = self.train.audit_inputs(label=self.noisy)
        ours = common.seconds(lambda: audit(samples, evidence, Audit()))
        yield "audit of 50,000 samples, s", ours, "Datalab", self.once("datalab", self.datalab)[2]

    def cost(self) -> Rows:
        """The audit beside the embedding of the same photos, at the default size."""
        with tempfile.TemporaryDirectory() as folder:
            distinct = range(round(0.97 * self.photos))
            collages.write_collages(collages.flowers(self.folder), distinct, (500, 375), Path(folder))
            photos = sorted(Path(folder).glob("*/*"))
            plan = data.planting(len(photos), self.photos - len(photos))
            files = data.with_copies(photos, plan)
        labels = [photos[photo].parent.name for photo in (*distinct, *(photo for photo, _ in plan))]
        spec = Embed().spec
        embedder = embed.load(spec, embed.resolve(spec, "auto"), "auto")
        start = np.array([time.perf_counter(), time.process_time()])
        features = embedder.embed(files)
        embedding = (time.perf_counter(), time.process_time()) - start
        inputs = data.Images.of(files, features).audit_inputs(label=labels)
        start = np.array([time.perf_counter(), time.process_time()])
        audit(*inputs, Audit())
        auditing = (time.perf_counter(), time.process_time()) - start
        for clock, ours, theirs in zip(("s", "CPU s"), auditing, embedding, strict=True):
            yield f"audit of {len(files):,} photos with 3% copies, {clock}", ours, "embedding them", theirs


def main() -> None:
    parts = ["leaks", "copies", "lookalikes", "chess", "demo", "digits", "labels", "time", "cost"]
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--cache",
        type=Path,
        default=machine_cache() / "curation",
        help="keeps features and the slow peers' figures",
    )
    parser.add_argument("--photos", type=int, default=10_000, help="for the part `cost`")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    benchmark = Benchmark(arguments.data, arguments.cache, arguments.photos)
    rows = [row for part in arguments.only for row in getattr(benchmark, part)()]
    common.show("Curation", ["what", "shardmill", "peer", "peer's"], rows)


if __name__ == "__main__":
    main()
