"""The schema from which the UI draws its form, and by which the server checks a run's parameters."""

from typing import get_args

import jsonschema
import pytest

from shardmill.flows.pipeline import build
from shardmill.outcome import Stop
from shardmill.recipe import Recipe
from shardmill.recipe.outputs import Output
from shardmill.recipe.sources import Source

SCHEMA = build.parameters.model_dump()
MODELS = [("sources", "kind", model) for model in get_args(get_args(Source)[0])]
MODELS += [("outputs", "format", model) for model in get_args(get_args(Output)[0])]


@pytest.mark.parametrize(("field", "key", "model"), MODELS)
def test_each_source_and_output_is_valid_and_opens_its_own_tab(field, key, model):
    item = model(**{name: "s3://a/b" for name, each in model.model_fields.items() if each.is_required()})
    given = {"name": "a", "sources": [{"kind": "folder", "uri": "/a"}], field: [item]}
    recipe = Recipe.model_validate(given).model_dump(mode="json")
    jsonschema.validate({"recipe": recipe}, SCHEMA)

    (value,) = recipe[field]
    tabs = SCHEMA["definitions"]["Recipe"]["properties"][field]["items"]["oneOf"]
    opened = max(tabs, key=lambda tab: len(tab["properties"].keys() & value.keys()))  # as the UI does
    assert opened["properties"].keys() == value.keys()
    assert value[key] in opened["properties"][key]["enum"]


def test_every_tab_of_until_but_publish_sets_a_stage_by_itself():
    publish, *others = SCHEMA["properties"]["until"]["anyOf"]
    assert publish["type"] == "null"
    assert sorted(tab["const"] for tab in others) == sorted(get_args(Stop))


def unions(schema):
    if isinstance(schema, dict):
        if "anyOf" in schema:
            yield schema
        schema = list(schema.values())
    for each in schema if isinstance(schema, list) else []:
        yield from unions(each)


def test_words_and_switches_are_one_list_and_never_tabs_named_after_their_types():
    assert SCHEMA["definitions"]["Neighbors"]["properties"]["exact"]["enum"] == ["auto", True, False]
    unnamed = [tab for union in unions(SCHEMA) for tab in union["anyOf"] if "title" not in tab]
    assert not [tab for tab in unnamed if tab.keys() & {"const", "enum"} or tab.get("type") == "boolean"]


def test_fields_have_titles_and_keep_their_order_in_any_database():
    fields = SCHEMA["definitions"]["Recipe"]["properties"]
    assert sorted(sorted(fields), key=lambda key: fields[key]["position"]) == list(Recipe.model_fields)
    assert fields["embed"]["title"] == "Embed"
