"""The page, its overview and its static files, made with the report's templates and styles."""

import functools
import re
import shlex
from importlib import resources
from typing import Any
from urllib.parse import urlencode

import numpy as np
import pyarrow as pa

from shardmill.report import counts
from shardmill.report.featuremap import FeatureMap, map_points
from shardmill.report.templates import environment, resource
from shardmill.report.wording import SCORES, TITLES
from shardmill.samples.blocks import seeded_sample
from shardmill.samples.codes import equals, numbers
from shardmill.samples.rows import pick
from shardmill.samples.schema import AVOID, with_columns
from shardmill.store.files import redact
from shardmill.store.versions import NEIGHBORS, OBJECTS, TEXT_SEARCH, Version
from shardmill.view.destination import Destination, recipe_option
from shardmill.view.queries import SHUFFLED, score_columns
from shardmill.view.rendering import File
from shardmill.view.search import NEAREST
from shardmill.view.table import own_columns

_TYPES = {"css": "text/css; charset=utf-8", "js": "text/javascript; charset=utf-8"}
_MAP_PICTURE_SIDE = 128
# This only picks the search that is offered first. To know for sure takes the features and the model's files.
_reads_text = re.compile("clip|siglip", re.IGNORECASE).search


@functools.cache
def static_files() -> dict[str, File]:
    own = resources.files(__package__).joinpath("static").iterdir()
    found = {file.name: file.read_bytes() for file in own if file.name.rpartition(".")[2] in _TYPES}
    found["base.css"] = resource("base.css").encode()
    found["shared.js"] = (resource("dom.js", "map.js") + "export { element, drawMap };\n").encode()
    return {name: File(data, _TYPES[name.rpartition(".")[2]]) for name, data in found.items()}


def front_page(version: Version, published: pa.Table, destination: Destination) -> str:
    listed, samples, scores = (
        version.manifest["files"],
        own_columns(published),
        score_columns(published),
    )
    return _render(
        "view.html.j2",
        name=version.name,
        version=version.version,
        scores=scores,
        shuffled=SHUFFLED,
        modules=sorted(name for name in static_files() if name.endswith(".js")),
        by_meaning=TEXT_SEARCH in listed or bool(_reads_text(str(recipe_option(version, "embed", "model")))),
        destination=destination,
        setting=shlex.quote(f"audit.decisions={redact(destination.uri)}"),
        data={
            "classes": version.classes,
            "skeletons": {one["name"]: one.get("skeleton") for one in version.manifest["categories"]},
            "titles": TITLES,
            "scores": {flag: score for flag, score in SCORES.items() if score in scores},
            "features": NEIGHBORS in listed,
            "objects": OBJECTS in listed,
            "shapes": OBJECTS in listed or samples["mask_sha256"].null_count < len(samples),
            "suggests": samples["suggested_label"].null_count < len(samples),
            **_usual_shape(samples),
            "total": len(samples),
            "nearest": NEAREST,
        },
    )


def _usual_shape(samples: pa.Table) -> dict[str, float]:
    """For the grid's cells, so that most pictures fill theirs and tiny ones are not blown up."""
    widths, heights = (numbers(samples[side], 0) for side in ("width", "height"))
    if not len(known := np.flatnonzero((widths > 0) & (heights > 0))):
        return {"aspect": 1, "width": 256}
    known = known[seeded_sample(len(known), 10_000)]
    aspect = np.median(widths[known] / heights[known]).clip(0.7, 1.6)
    return {"aspect": float(aspect), "width": float(np.median(widths[known]))}


def overview(version: Version, samples: pa.Table) -> str:
    """The report's counts, each a link to its samples."""
    avoided, classes = equals(samples["split"], AVOID), counts.class_counts(samples, version.classes)
    funnel = counts.funnel(samples)

    def of_status(status: str, flagged: bool) -> str:
        query: dict[str, Any] = {"status": "kept", "flag": status} if flagged else {"status": status}
        if flagged and status == "leak":  # which is counted without its evaluation half
            query["split"] = [
                split for check in funnel if check.status == status for split in check.flagged_in
            ]
        if avoided.any():
            query["where"] = f"split != '{AVOID}'"
        return f"#{urlencode(query, doseq=True)}"

    own = samples.select(["split", "status"]).filter(~avoided)
    return _render(
        "counts.html.j2",
        funnel=funnel,
        listed=len(own),
        kept=int(equals(own["status"], "kept").sum()),
        classes=classes,
        splits=counts.kept_by_split(own),
        notes=notes if isinstance(notes := version.manifest.get("notes"), list) else [],
        of_status=of_status,
        of_class=lambda name: f"#{urlencode({'class': name, 'split': classes.split})}",
    )


def map_section(version: Version, samples: pa.Table, drawn: FeatureMap) -> dict[str, Any]:
    names = with_columns(samples, {"key": samples["source"]})
    ids = pick(samples.select(["id"]), drawn.rows)["id"].to_pylist()
    points = map_points(
        drawn, names, version.classes, lambda row: f"picture?row={row}&side={_MAP_PICTURE_SIDE}"
    )
    html = environment(__package__).get_template("overview.html.j2").module.map_section(drawn)  # type: ignore[attr-defined]
    return {"html": str(html), "points": points, "ids": ids}


def _render(template: str, **values: Any) -> str:
    return environment(__package__).get_template(template).render(values)
