"""Puts the report's one page together."""

import base64
import hashlib

import numpy as np
from markupsafe import Markup

from shardmill.report import counts, findings
from shardmill.report.cards import read_cards
from shardmill.report.earlier import earlier_rounds
from shardmill.report.featuremap import feature_map, map_points
from shardmill.report.inputs import ReportInputs
from shardmill.report.templates import environment, resource
from shardmill.report.user_columns import summaries
from shardmill.samples.codes import equals, numbers
from shardmill.samples.schema import AVOID, COLUMNS, conform

_OFFERED_CLASS_CHARACTERS = 150_000
_SCRIPTS = ("dom.js", "map.js", "decisions.js")


def render_report(inputs: ReportInputs) -> str:
    """One HTML page that needs no other file. The same inputs give the same text."""
    samples = conform(inputs.samples, COLUMNS)
    avoided = equals(samples["split"], AVOID)
    own = samples.select(["split", "status"]).filter(~avoided)
    sections = {
        "duplicates": findings.duplicates(samples),
        "leaks": findings.leaks(samples),
        "lookalikes": findings.lookalikes(samples),
        "decided": findings.decided(samples),
        "labels": findings.suspect_labels(samples, inputs.neighbor_indices),
        "outliers": findings.most_suspect(samples, "outlier"),
        "captions": findings.most_suspect(samples, "miscaptioned"),
    }
    reasons = {status: counts.reasons(samples, status) for status in ("failed", "filtered", "unselected")}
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
    script = resource(*_SCRIPTS)
    template = environment().get_template("report.html.j2")
    return template.render(
        sections,
        name=inputs.name,
        version=inputs.version,
        notes=inputs.notes,
        listed=len(own),
        avoided=int(avoided.sum()),
        kept=int(equals(own["status"], "kept").sum()),
        repeats=int(np.maximum(numbers(samples["repeat"], 1)[kept] - 1, 0).sum()),
        splits=counts.kept_by_split(own),
        funnel=counts.funnel(samples),
        classes=classes,
        reasons=reasons,
        columns=summaries(samples.filter(~avoided) if avoided.any() else samples),
        decisions={
            name: int(equals(samples["decision"], name).sum()) for name in ("keep", "drop", "relabel")
        },
        has_file=inputs.decisions is not None,
        previous=inputs.previous and inputs.previous[0],
        changes=changes,
        map=drawn,
        cards=cards,
        pictured=sum(bool(card["picture"]) and card["split"] != AVOID for card in cards.values()),
        data={
            "name": inputs.name,
            "classes": inputs.classes[: offered.sum()],
            "earlier": earlier_rounds(samples, inputs.decisions),
            "allClasses": bool(offered.all()),
            "map": drawn and map_points(drawn, samples, inputs.classes, lambda row: cards[row]["picture"]),
        },
        style=Markup(resource("base.css", "report.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
