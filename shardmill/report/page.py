"""Puts the report's one page together."""

import base64
import functools
import hashlib
from importlib import resources
from typing import TYPE_CHECKING, Any

import numpy as np
from markupsafe import Markup

from shardmill.report import counts, findings
from shardmill.report.cards import read_cards
from shardmill.report.columns import pick
from shardmill.report.featuremap import FeatureMap, feature_map
from shardmill.report.inputs import ReportInputs
from shardmill.report.user_columns import summaries, value_text
from shardmill.samples.codes import equals, numbers
from shardmill.samples.schema import AVOID, COLUMNS, conform
from shardmill.store.files import redact

if TYPE_CHECKING:
    import jinja2

_OFFERED_CLASS_CHARACTERS = 150_000
_CURVE_POINTS = 400
_SCRIPTS = ("decisions.js", "map.js")


def render_report(inputs: ReportInputs) -> str:
    """One HTML page that needs no other file. The same inputs give the same text."""
    samples = conform(inputs.samples, COLUMNS)
    avoided = equals(samples["split"], AVOID)
    own = samples.select(["split", "status", "flags"]).filter(~avoided)
    sections = {
        "duplicates": findings.duplicates(samples),
        "leaks": findings.leaks(samples),
        "lookalikes": findings.lookalikes(samples),
        "decided": findings.decided(samples),
        "labels": findings.suspect_labels(samples, inputs.neighbor_indices),
        "outliers": findings.outliers(samples),
    }
    reasons = {status: counts.reasons(samples, status) for status in ("failed", "filtered")}
    changes = findings.changes(inputs.previous[1], samples, inputs.objects) if inputs.previous else []
    drawn = feature_map(samples, inputs.classes, inputs.features)
    classes = counts.class_counts(samples, inputs.classes)

    rows = [row for section in sections.values() for group in section.groups for row in group.rows]
    rows += [row for listed in reasons.values() for reason in listed for row in reason.rows]
    rows += [example["row"] for kind in changes for example in kind.examples if example["row"] is not None]
    rows += drawn.rows[drawn.pictured].tolist() if drawn else []
    cards = read_cards(samples, rows, inputs.previews)

    kept = equals(samples["status"], "kept")
    offered = np.cumsum([len(name) + 3 for name in inputs.classes]) <= _OFFERED_CLASS_CHARACTERS
    script = "".join(map(_resource, _SCRIPTS))
    return _template().render(
        sections,
        name=inputs.name,
        version=inputs.version,
        notes=inputs.notes,
        listed=len(own),
        avoided=int(avoided.sum()),
        kept=int(equals(own["status"], "kept").sum()),
        repeats=int(np.maximum(numbers(samples["repeat"], 1)[kept] - 1, 0).sum()),
        splits=counts.kept_by_split(own),
        funnel=counts.funnel(own),
        classes=classes,
        curves=_curves(classes.before, classes.after),
        reasons=reasons,
        columns=summaries(samples.filter(~avoided) if avoided.any() else samples),
        decisions={
            name: int(equals(samples["decision"], name).sum()) for name in ("keep", "drop", "relabel")
        },
        previous=inputs.previous and inputs.previous[0],
        changes=changes,
        map=drawn,
        cards=cards,
        data={
            "name": inputs.name,
            "classes": inputs.classes[: offered.sum()],
            "allClasses": bool(offered.all()),
            "map": drawn and _map_data(drawn, inputs, cards),
        },
        style=Markup(_resource("report.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def clip(text: str | None, longest: int = 100) -> str:
    """Text with its middle left out, since both ends of a path matter."""
    text = text or ""
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"


def _curves(listed: np.ndarray, kept: np.ndarray) -> list[str]:
    return [_curve(values, max(listed.max(initial=1), kept.max(initial=1))) for values in (listed, kept)]


def _curve(values: np.ndarray, top: int) -> str:
    """The corners of a stepped area in a box of 100 by 100, with the values from left to right."""
    shown = values[np.linspace(0, len(values) - 1, min(len(values), _CURVE_POINTS)).astype(int)]
    heights = 100 - 100 * shown / top
    edges = np.linspace(0, 100, len(shown) + 1)
    corners = (f"{edges[i]:.2f},{y:.1f} {edges[i + 1]:.2f},{y:.1f}" for i, y in enumerate(heights))
    return " ".join(["0,100", *corners, "100,100"])


def _map_data(drawn: FeatureMap, inputs: ReportInputs, cards: dict[int, dict[str, Any]]) -> dict[str, Any]:
    points = pick(inputs.samples.select(["key", "source", "status", "split"]), drawn.rows).to_pydict()
    present, labels = np.unique(drawn.labels, return_inverse=True)
    x, y = np.rint(drawn.positions.T * 1000).astype(int).tolist()
    names = [clip(inputs.classes[number], 30) if number >= 0 else "no label" for number in present]
    return {
        "x": x,
        "y": y,
        "name": [
            clip(key or source, 40) for key, source in zip(points["key"], points["source"], strict=True)
        ],
        "class": [names[label] for label in labels],
        "status": points["status"],
        "split": [clip(split, 16) for split in points["split"]],
        "pictures": {int(point): cards[drawn.rows[point]]["picture"] for point in drawn.pictured},
    }


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


@functools.cache
def _template() -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_resource),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        clip=clip, number="{:,}".format, value=value_text, curves=_curves, redact=redact
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    return environment.get_template("report.html.j2")
