"""The recipe's schema, reshaped for the way that Prefect's UI draws a form."""

from typing import Any, get_args

from pydantic import GetJsonSchemaHandler, WithJsonSchema

from shardmill.outcome import Stop
from shardmill.recipe.secrets import PREFIX, SCHEME
from shardmill.store.files import HAS_SECRET

Schema = dict[str, Any]

# The server checks a run's parameters before it stores them, and quotes the pattern that refused one.
_ADVICE = f"Prefect would store this secret. Write {SCHEME}{PREFIX}NAME, and set that variable to the URL."
_NO_SECRET = {
    "$dynamicAnchor": "no-secret",
    "pattern": f"(?is)(?#{_ADVICE})^(?!.*(?:{HAS_SECRET.removeprefix('(?is)')}))",
    "items": {"$dynamicRef": "#no-secret"},
    "additionalProperties": {"$dynamicRef": "#no-secret"},
}

# For `until`. A tab with a list to choose from would stay null, and so publish, until a stage is chosen.
PUBLISH_OR_TRY = WithJsonSchema(
    {
        "anyOf": [
            {"title": "Publish", "type": "null"},
            {"title": "Try without publishing", "type": "string", "const": "select"},
            *(
                {"title": stop, "type": "string", "const": stop}
                for stop in get_args(Stop)
                if stop != "select"
            ),
        ]
    }
)


class AsForm:
    """Annotates a flow's parameter. It changes what the server shows and takes, never how it is read."""

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: GetJsonSchemaHandler) -> Schema:
        schema = handler(core_schema)
        _reshape(schema, handler)
        handler.resolve_ref_schema(schema).update({"if": {}, "then": _NO_SECRET})  # The UI ignores these.
        return schema


def _reshape(schema: Schema, handler: GetJsonSchemaHandler) -> None:
    schema = handler.resolve_ref_schema(schema)
    if discriminator := schema.pop("discriminator", None):
        models = [handler.resolve_ref_schema(choice) for choice in schema["oneOf"]]
        schema["oneOf"] = _tabs(models, discriminator["propertyName"])
    choices = schema.get("anyOf", [])
    if choices and all(values := [_fixed_values(choice) for choice in choices]):
        # One list to choose from. In tabs, a word is free text, and a switch that is left off sets nothing.
        del schema["anyOf"]
        schema["enum"] = [value for each in values for value in each]
    if len(choices) == 2 and choices[1] == {"type": "null"}:
        schema["anyOf"] = [choices[0] | {"title": "Set"}, choices[1] | {"title": "Not set"}]
    fields = schema.get("properties", {})
    for position, (key, field) in enumerate(fields.items()):
        # Postgres doesn't keep the order of keys.
        field["position"] = position
        field.setdefault("title", key.replace("_", " ").title())
    inner = [*fields.values(), *choices, *schema.get("oneOf", []), schema.get("items")]
    for each in filter(None, inner):
        _reshape(each, handler)


def _fixed_values(schema: Schema) -> list[Any]:
    if schema.get("type") == "boolean":
        return [True, False]
    return [schema["const"]] if "const" in schema else schema.get("enum", [])


def _tabs(models: list[Schema], key: str) -> list[Schema]:
    """The UI ignores `key`. It opens the first tab with most of a value's keys, and adds the tab's others.

    So models with the same keys share a tab, and a tab comes before any that has more.
    """
    groups: dict[frozenset[str], list[Schema]] = {}
    for model in models:
        groups.setdefault(frozenset(model["properties"]), []).append(model)
    return [_tab(groups[keys], key) for keys in sorted(groups, key=len)]


def _tab(models: list[Schema], key: str) -> Schema:
    named = {model["properties"][key]["const"]: model for model in models}
    choice = {
        "type": "string",
        "enum": list(named),
        "default": next(iter(named)),
        "description": " ".join(f"{name}: {model['description']}" for name, model in named.items()),
    }
    fields: dict[str, Schema] = {key: choice}
    for name, field in models[0]["properties"].items():
        if name != key:
            texts = dict.fromkeys(model["properties"][name].get("description", "") for model in models)
            # Without a default, a new item would lack the key, and so open another tab.
            fields[name] = {"default": ""} | field | ({"description": " ".join(texts)} if any(texts) else {})
    return {
        "type": "object",
        "title": " / ".join(named),
        "properties": fields,
        "required": [key, *models[0].get("required", [])],
        "additionalProperties": False,
    }
