import json
import sys
from typing import Annotated

import jsonschema
import pytest
from pydantic import TypeAdapter

from shardmill import flows
from shardmill.errors import InputError
from shardmill.flows.ui.form import AsForm
from shardmill.formats import read_kept
from shardmill.recipe import Recipe
from shardmill.recipe.loading import make_recipe
from shardmill.store.versions import open_version
from support.plugins import install
from support.runs import NO_AUDIT
from support.sources import contents, jpeg, rows, write_files

pytestmark = pytest.mark.filterwarnings("error:Pydantic serializer warnings")


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(folder := install(tmp_path / "site"))
    yield str(folder)
    sys.modules.pop("tiny_plugins", None)


@pytest.fixture
def album(data, tmp_path):
    write_files(tmp_path, {"far.jpg": jpeg(3)})
    lines = f"a.jpg cat 5\nb.jpg cat 1\n{tmp_path}/far.jpg dog 4\n"
    write_files(data, {"a.jpg": jpeg(1), "b.jpg": jpeg(2), "best.album": lines})
    return {"kind": "album", "uri": str(data / "best.album"), "stars": 3}


def recipe(source, output="webdataset"):
    output = {"format": output} if isinstance(output, str) else output
    return {"name": "a", "sources": [source], "outputs": [output]}


def test_a_plugin_lists_as_a_table_does(list_, album):
    listing = list_(album)
    assert contents(listing) == [jpeg(1), jpeg(3)]
    assert rows(listing, "label", "user.stars", "source_name") == [("cat", 5, "album"), ("dog", 4, "album")]
    with pytest.raises(InputError, match=r"album source .*gone can't be listed .*FileNotFoundError"):
        list_(album | {"uri": album["uri"] + "gone"})


def test_options_survive_json_and_fit_the_form(album, data):
    given = recipe(album | {"uri": "best.album", "stars": "3"}, {"format": "hex", "upper": "yes"})
    made = make_recipe(given, origin=str(data / "recipe.yaml"))
    assert (made.sources[0].uri, made.sources[0].stars, made.outputs[0].upper) == (album["uri"], 3, True)
    assert Recipe.model_validate_json(made.model_dump_json()) == made
    assert Recipe(name="a", sources=made.sources).sources == made.sources
    for schema in (TypeAdapter(Annotated[Recipe, AsForm()]).json_schema(), Recipe.model_json_schema()):
        jsonschema.validate(sent := made.model_dump(mode="json"), schema)
        sent["sources"][0]["stars"] = -1
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(sent, schema)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stars": -1}, "sources.0.stars is -1"),
        ({"star": 1}, "unknown key star, the choices are .*stars"),
        ({"kind": "zzz"}, "unknown kind 'zzz', the choices are folder, .*album"),
        ({"kind": "broken"}, "package tiny-plugins, which can't be imported .*not_installed"),
        ({"kind": "misnamed"}, "lacks `kind: Literal"),
        ({"kind": "unfinished"}, "has no method rows"),
        ({"kind": "unrelated"}, "json:loads is no subclass of SourcePlugin"),
    ],
)
def test_a_bad_option_or_plugin_is_named(album, options, message):
    with pytest.raises(InputError, match=message):
        make_recipe(recipe(album | options))


def test_a_broken_plugin_breaks_only_the_recipes_that_use_it(data):
    folder = {"kind": "folder", "uri": data}
    assert make_recipe(recipe(folder)).sources[0].kind == "folder"
    with pytest.raises(InputError, match=r"outputs\.0: The format 'broken' comes from the package"):
        make_recipe(recipe(folder, "broken"))


def test_a_version_with_a_plugins_output_opens_without_the_plugin(album, store, installed, prefect_server):
    given = recipe(album, {"format": "hex", "upper": True})
    given["outputs"].append({"format": "webdataset"})
    given["audit"] = NO_AUDIT
    result = flows.run(given, store=store)
    sys.path.remove(installed)
    with pytest.raises(InputError, match="unknown kind 'album'"):
        make_recipe(given)
    version = open_version(result.uri)
    assert {path for path in version.files if path.startswith("hex/")} == {
        "hex/train-000000.jsonl",
        "hex/_info.json",
    }
    with open(version.file_uri("hex/train-000000.jsonl")) as file:
        written = {record["id"]: record["image"] for record in map(json.loads, file)}
    assert sorted(read_kept(version, written)) == sorted([jpeg(1), jpeg(3)])
    assert list(written.values()) == [image.hex().upper() for image in read_kept(version, written)]
