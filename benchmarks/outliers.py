"""How well the audit finds off-topic images that are planted at 1%, and what it flags without any."""

from pathlib import Path

import common
import numpy as np
import outliers_data as data
import pyarrow as pa

from shardmill import knn
from shardmill.audit import Evidence, audit
from shardmill.recipe.audit import Audit
from shardmill.samples import schema
from shardmill.samples.features import FeatureSpec
from shardmill.store.files import machine_cache

OPTIONS = Audit(duplicates="ignore", leaks="ignore", labels="ignore")
NOT_PHOTOS = ("digits", "pages", "screenshots")


def flagged(features: np.ndarray, previews: list[bytes], labels: list[str | None]) -> np.ndarray:
    count = len(features)
    columns = {"id": schema.sample_ids("benchmark", map(str, range(count))), "image": np.arange(count)}
    columns |= {"split": ["train"] * count, "status": ["kept"] * count, "label": labels}
    fields = dict.fromkeys(Evidence.__dataclass_fields__) | {"features": features, "metric": "cosine"}
    fields["graph"] = knn.search(features, min(50, count - 1), metric="cosine")
    fields["previews"] = lambda images: (previews[image] for image in images)
    found = audit(schema.conform(pa.table(columns), schema.COLUMNS), Evidence(**fields), OPTIONS).samples
    return np.array([bool(flags) for flags in found["flags"].to_pylist()])


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--size", type=int, default=224, help="at 112, CIFAR-10 is measured too")
    parser.add_argument("--photos", type=Path, nargs="*", default=[], help="more folders of photos")
    parser.add_argument("--others", type=Path, nargs="*", default=[], help="more folders of other images")
    parser.add_argument("--most", type=int, default=2000, help="images to take from each folder")
    parser.add_argument("--cache", type=Path, default=machine_cache() / "outliers", help="keeps the vectors")
    arguments = parser.parse_args()
    spec, root = FeatureSpec(arguments.model, arguments.size), arguments.data

    photos = {
        name: data.folder(root / name, labelled=name == "flowers") for name in ("flowers", "coco", "chess")
    }
    photos |= {path.name: data.folder(path, arguments.most) for path in arguments.photos}
    others = {
        "digits": data.digits(),
        "pages": data.drawn(data.page),
        "screenshots": data.drawn(data.screenshot),
    }
    others |= {"fashion": data.fashion()} if data.FASHION.exists() else {}
    others |= {path.name: data.folder(path, arguments.most // 10) for path in arguments.others}
    vectors = {
        name: data.vectors(arguments.cache, name, one, spec) for name, one in (photos | others).items()
    }
    if spec == FeatureSpec("facebook/dinov2-small", 112):
        photos["cifar"] = data.cifar(root)
        stored = np.load(root / "cifar10" / "dinov2_small_112.npy")
        vectors["cifar"] = stored[: len(photos["cifar"].labels)].astype(np.float32)
    sets = photos | others
    previews = {name: data.previews(arguments.cache, name, one) for name, one in sets.items()}

    def measure(host: str, mixes: list[tuple[str, ...]]) -> str:
        """Precision and recall over a planting of each mix. Planted images take the labels of others."""
        rng, labels, right, flags, planted = np.random.default_rng(1), sets[host].labels, 0, 0, 0
        count = max(1, round(len(labels) / 100))
        for kinds in mixes:
            order = {kind: rng.permutation(len(previews[kind])) for kind in kinds}
            picks = [(kind, order[kind][place]) for place, kind in enumerate((kinds * count)[:count])]
            found = flagged(
                np.vstack([vectors[host], *(vectors[kind][place] for kind, place in picks)]),
                previews[host] + [previews[kind][place] for kind, place in picks],
                labels + [labels[place] for place in rng.integers(len(labels), size=count)],
            )
            right, flags, planted = right + found[-count:].sum(), flags + found.sum(), planted + count
        return f"{right / max(1, flags):.2f}, {right / planted:.2f}"

    rows = []
    for host, images in sets.items():
        clean = flagged(vectors[host], previews[host], images.labels).sum()
        kinds = NOT_PHOTOS if host in photos else ("flowers", "coco")
        mixed = [kinds[place:] + kinds[:place] for place in range(len(kinds))]
        figures = [measure(host, mixed), measure(host, [(kind,) for kind in kinds])]
        more = [(path.name,) for path in arguments.others if host in photos]
        rows.append((host, len(images.labels), clean, *figures, measure(host, more) if more else ""))
    header = ["set", "images", "flagged as it is", "mixed kinds", "one kind", "--others"]
    common.show(f"Outliers: precision and recall, {spec.model} at {spec.size} px", header, rows)


if __name__ == "__main__":
    main()
