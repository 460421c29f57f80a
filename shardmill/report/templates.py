"""The templates, styles and scripts that pages are made from."""

import functools
from importlib import resources
from typing import TYPE_CHECKING

import numpy as np

from shardmill.report.user_columns import value_text
from shardmill.report.wording import TITLES, clip
from shardmill.store.files import redact

if TYPE_CHECKING:
    import jinja2

_CURVE_POINTS = 400


def resource(*names: str) -> str:
    """The text of these files of this package, joined."""
    folder = resources.files(__package__)
    return "".join(folder.joinpath(name).read_text(encoding="utf-8") for name in names)


@functools.cache
def environment(package: str = "shardmill.report") -> "jinja2.Environment":
    """Finds a template in `package`, or else among the report's."""
    import jinja2

    made = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name, "") for name in (package, __package__)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.globals.update(titles=TITLES)
    made.filters.update(clip=clip, number="{:,}".format, value=value_text, curves=_curves, redact=redact)
    made.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    return made


def _curves(listed: np.ndarray, kept: np.ndarray) -> list[str]:
    return [_curve(values, max(listed.max(initial=1), kept.max(initial=1))) for values in (listed, kept)]


def _curve(values: np.ndarray, top: int) -> str:
    """The corners of a stepped area in a box of 100 by 100, with the values from left to right."""
    shown = values[np.linspace(0, len(values) - 1, min(len(values), _CURVE_POINTS)).astype(int)]
    heights = 100 - 100 * shown / top
    edges = np.linspace(0, 100, len(shown) + 1)
    corners = (f"{edges[i]:.2f},{y:.1f} {edges[i + 1]:.2f},{y:.1f}" for i, y in enumerate(heights))
    return " ".join(["0,100", *corners, "100,100"])
