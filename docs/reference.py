"""Writes recipe.md from the recipe's model."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardmill.recipe import Recipe

PAGE = Path(__file__).with_name("recipe.md")
_HEAD = ["| Key | Value | Default | Meaning |", "| --- | --- | --- | --- |"]
_INTRODUCTION = """\
# Recipe reference

<!-- Written by `make reference`. Edit the models in shardmill/recipe/, not this page. -->

A recipe is a YAML or JSON file, a dict or a `shardmill.recipe.Recipe`. Only `name` and `sources` are
required. Unknown keys are errors, and relative paths start at the recipe's folder. A size is a number of
bytes, or text such as `256MB`. [examples/photos.yaml](../examples/photos.yaml) is a whole one.
"""


def render() -> str:
    schema = Recipe.model_json_schema()
    models = {"Recipe": schema} | schema["$defs"]
    order, sections = ["Recipe"], []
    shown_in: dict[str, str] = {}
    for name in order:
        rows, repeated = [], defaultdict(list)
        for key, row in _rows(models[name], order):
            if (first := shown_in.setdefault(row, name)) == name:
                rows.append(row)
            else:
                repeated[first].append(f"`{key}`")
        summary = [" ".join(models[name].get("description", "").split())]
        summary += [f"As in {_link(first)}: {', '.join(keys)}." for first, keys in repeated.items()]
        sections.append("\n".join([f"## {name}", "", " ".join(summary), "", *_HEAD, *rows]))
    return "\n".join([_INTRODUCTION, "\n\n".join(sections), ""])


def _rows(model: dict[str, Any], order: list[str]) -> Iterator[tuple[str, str]]:
    for key, field in sorted(model["properties"].items(), key=lambda item: item[0] not in ("kind", "format")):
        required = key in model.get("required", ()) or key in ("kind", "format")
        default = "required" if required else _default(field)
        meaning = " ".join(field.get("description", "").split()).replace("<", "&lt;")
        yield key, f"| `{key}` | {_kind(field, order)} | {default} | {meaning} |"


def _link(name: str) -> str:
    return f"[{name}](#{name.lower()})"


def _default(field: dict[str, Any]) -> str:
    value = field.get("default")
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = [{"format": output["format"]} for output in value]
    return "" if value in (None, [], {}) or "$ref" in field else f"`{json.dumps(value)}`".replace('"', "")


def _kind(field: dict[str, Any], order: list[str]) -> str:
    if "$ref" in field:
        name = field["$ref"].rsplit("/", 1)[-1]
        if name not in order:
            order.append(name)
        return _link(name)
    if choices := field.get("anyOf") or field.get("oneOf"):
        return " or ".join(_kind(choice, order) for choice in choices if choice.get("type") != "null")
    if "const" in field or "enum" in field:
        return ", ".join(f"`{value}`" for value in field.get("enum") or [field["const"]])
    if field["type"] == "array":
        return f"list of {_kind(field['items'], order)}"
    return {"string": "text", "object": "mapping", "boolean": "true or false"}.get(
        field["type"], field["type"]
    )


if __name__ == "__main__":
    PAGE.write_text(render())
