"""Writes recipe.md from the recipe's model."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardmill.recipe import Recipe

PAGE = Path(__file__).with_name("recipe.md")
_INTRODUCTION = """\
# Recipe reference

<!-- Written by `make reference` from shardmill/recipe/. -->

A recipe is a YAML or JSON file, a dict or a `shardmill.recipe.Recipe`; see
[examples/photos.yaml](../examples/photos.yaml). Unknown keys are errors, and relative paths start at the
recipe's folder. Each key is shown with any default, and takes text unless its default or type says otherwise.
"""
_TAGS = ("kind", "format")


def render() -> str:
    schema = Recipe.model_json_schema()
    models = {"Recipe": schema} | schema["$defs"]
    kinds = [_name(choice) for choice in schema["properties"]["sources"]["items"]["oneOf"]]
    models["Source"] = _shared_keys([models[name] for name in kinds])
    order, sections = ["Recipe", "Source", *kinds], []
    shown_in: dict[str, str] = {}
    for name in order:
        model, items, repeated = models[name], [], defaultdict(list)
        for key, item in _items(model, order):
            if (first := shown_in.setdefault(item, name)) == name:
                items.append(item)
            elif first != "Source":
                repeated[first].append(key)
        fields = model["properties"]
        summary = [f"`{tag}: {fields[tag]['const']}`." for tag in _TAGS if tag in fields]
        summary.append(_description(model))
        summary += [_as_in(first, models[first], keys) for first, keys in repeated.items()]
        sections += [f"## {name}", " ".join(summary), "\n".join(items)]
    return "\n".join([_INTRODUCTION, "\n\n".join(filter(None, sections)), ""])


def _shared_keys(kinds: list[dict[str, Any]]) -> dict[str, Any]:
    first = kinds[0]
    shared = {
        key: field
        for key, field in first["properties"].items()
        if key not in _TAGS and all(key in kind["properties"] for kind in kinds)
    }
    return first | {"description": "Every `kind` has these keys.", "properties": shared}


def _as_in(name: str, model: dict[str, Any], keys: list[str]) -> str:
    others = [key for key in model["properties"] if key not in (*keys, *_TAGS)]
    listed = ", ".join(f"`{key}`" for key in min(keys, others, key=len))
    if len(keys) <= len(others):
        return f"As in {_link(name)}: {listed}."
    return f"Takes {_link(name)}'s keys{listed and f' except {listed}'}."


def _items(model: dict[str, Any], order: list[str]) -> Iterator[tuple[str, str]]:
    for key, field in model["properties"].items():
        if key in _TAGS:
            continue
        default, kind = _default(field), _kind(field, order)
        obvious = kind == "text" or (default and kind in ("integer", "true or false"))
        facts = ([] if obvious else [kind]) + (["required"] if key in model.get("required", ()) else [])
        head = f"`{key}: {default}`" if default else f"`{key}`"
        if facts:
            head += f" ({', '.join(facts)})"
        yield key, ": ".join(filter(None, [f"- {head}", _description(field)]))


def _description(schema: dict[str, Any]) -> str:
    return " ".join(schema.get("description", "").split()).replace("<", "&lt;")


def _name(reference: dict[str, Any]) -> str:
    return reference["$ref"].rsplit("/", 1)[-1]


def _link(name: str) -> str:
    return f"[{name}](#{name.lower()})"


def _default(field: dict[str, Any]) -> str:
    value = field.get("default")
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = [{"format": output["format"]} for output in value]
    return "" if value in (None, [], {}) or "$ref" in field else json.dumps(value).replace('"', "")


def _kind(field: dict[str, Any], order: list[str]) -> str:
    if "$ref" in field:
        if (name := _name(field)) not in order:
            order.append(name)
        return _link(name)
    if field.get("discriminator", {}).get("propertyName") == "kind":
        return _link("Source")
    if choices := field.get("anyOf") or field.get("oneOf"):
        kinds = [_kind(choice, order) for choice in choices if choice.get("type") != "null"]
        return (", " if len(kinds) > 2 else " or ").join(kinds)
    if "const" in field or "enum" in field:
        return "/".join(f"`{value}`" for value in field.get("enum") or [field["const"]])
    if field["type"] == "array":
        return f"list of {_kind(field['items'], order)}"
    return {"string": "text", "object": "mapping", "boolean": "true or false"}.get(
        field["type"], field["type"]
    )


if __name__ == "__main__":
    PAGE.write_text(render())
