import pytest
from pydantic import BaseModel

from shardmill.errors import InputError
from shardmill.recipe import Recipe
from shardmill.recipe.loading import make_recipe, read_recipe

SMALLEST = {"name": "a", "sources": [{"kind": "folder", "uri": "/photos"}]}
TEXT = """\
name: shop
sources:
  - {kind: folder, uri: photos}
classes: [007, no, 1.50, café]
select:
outputs:
  - {format: webdataset, shard_size: 2MB}
"""


def bomb(level):
    """Each line repeats the one before it ten times."""
    lines = [f"a{n}: &a{n} " + level.format(", ".join([f"*a{n - 1}"] * 10)) for n in range(1, 7)]
    return "\n".join(["a0: &a0 {a: b}", *lines])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "r.yaml").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    recipe = read_recipe(str(tmp_path / "r.yaml"))
    assert recipe.classes == ["007", "no", "1.50", "café"]
    assert recipe.sources[0].uri == str(tmp_path / "photos")
    assert recipe.outputs[0].shard_size == 2_000_000
    assert make_recipe(recipe.model_dump()) == recipe


def test_the_store_is_the_flag_then_the_recipe_then_the_variable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert make_recipe(SMALLEST).store == str(tmp_path / "shardmill-store")
    monkeypatch.setenv("SHARDMILL_STORE", "s3://variable/")
    assert make_recipe(SMALLEST).store == "s3://variable"
    assert make_recipe(SMALLEST | {"store": "s3://recipe"}).store == "s3://recipe"
    assert make_recipe(SMALLEST | {"store": "s3://recipe"}, store="s3://flag").store == "s3://flag"


def test_overrides_reach_nested_keys_and_lists(tmp_path, monkeypatch):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/r.yaml").write_text(TEXT)
    monkeypatch.chdir(tmp_path)
    overrides = [
        "select.per_class=7",
        "select.apply_to=[train, val]",
        "outputs.1.format=lmdb",
        "classes=null",
    ]
    recipe = read_recipe("recipes/r.yaml", [*overrides, "audit.decisions=mine #1.csv"])
    assert (recipe.select.per_class, recipe.select.apply_to, recipe.classes) == (7, ["train", "val"], None)
    assert [output.format for output in recipe.outputs] == ["webdataset", "lmdb"]
    assert recipe.audit.decisions == str(tmp_path / "mine #1.csv")
    assert make_recipe(SMALLEST | {"splits": {"val": 0.1}}, ["splits.val=null"]).splits == {}
    typed = read_recipe("recipes/r.yaml", ["sources=[{kind: folder, uri: here}]"])
    assert typed.sources[0].uri == str(tmp_path / "here")
    assert make_recipe(SMALLEST, ["outputs.0.resize=64"]).outputs[0].resize == 64


def test_a_model_is_a_path_only_if_one_exists(tmp_path):
    (tmp_path / "weights.pt").touch()
    origin = str(tmp_path / "r.yaml")
    for given_model, expected in [
        ("timm/resnet18", "timm/resnet18"),
        ("weights.pt", f"{tmp_path}/weights.pt"),
    ]:
        assert (
            make_recipe(SMALLEST | {"embed": {"model": given_model}}, origin=origin).embed.model == expected
        )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("selct.per_class=1", r"unknown key selct, did you mean select\?"),
        ("select.perclass=1", r"unknown key select.perclass, did you mean per_class\?"),
        ("sources.0.splt=val", r"unknown key sources.0.splt, did you mean split\?"),
        ("embed.features.colum=x", r"unknown key embed.features.colum, did you mean column\?$"),
        ("sources.0.kind=foldr", r"sources.0 has the unknown kind 'foldr', did you mean folder\?"),
        ("outputs.0.format=tfrecord", "the choices are webdataset, hdf5"),
        ("sources.0.kind=coco", "sources.0.annotations is required"),
        ("select.per_class=many", "select.per_class is 'many', but .* integer"),
        ("select={per_class: 1, total: 2}", "select: give only one of"),
        ("audit.labels=delete", "audit.labels is 'delete', but .*'drop', 'flag' or 'ignore'"),
        ("outputs.0.shard_size=big", "outputs.0.shard_size: .*such as 256MB"),
        ("splits={val: 0.6, test: 0.5}", "add up to less than 1"),
        ("name=../up", "name is '../up'"),
        ("sources.5.uri=x", "from 0 to 1"),
        ("select.per_class", "needs the form dotted.key=value"),
        pytest.param("a." * 2000 + "a=1", "needs the form", id="deep key"),
        pytest.param(f"sources.{'9' * 5000}=x", "from 0 to 1", id="long place"),
        pytest.param(f"download.max_bytes={'9' * 400}MB", "is not a size", id="long size"),
        pytest.param("x" * 5000 + "=1", "unknown key xxx", id="long key"),
        ("download.timeout=inf", "download.timeout is 'inf', but .* finite"),
        ("store=~\0", "store: a path can't hold a NUL"),
        ('classes=["\\ud800"]', r"'\\ud800' is not valid text"),
        ("classes=[&a [*a]]", "an alias inside itself"),
    ],
)
def test_a_mistake_is_named_in_one_line(override, message):
    with pytest.raises(InputError, match=message) as raised:
        make_recipe(SMALLEST, [override])
    assert "\n" not in str(raised.value) and len(str(raised.value)) < 1000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a recipe"),
        ("name: a\nname: b\n", "name is given twice"),
        ("name: a\nsources:\n\t- x\n", "line 3"),
        ("name: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("\nname:\xa0a\nsources: []\n", "line 2 has a no-break space"),
        ("name: !!int ''", "not valid YAML"),
        pytest.param(bomb("[{}]"), "aliases repeat too much", id="aliases"),
        pytest.param(bomb("{{<<: [{}]}}"), "aliases repeat too much", id="merges"),
    ],
)
def test_a_file_that_is_no_recipe_is_named(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"r\.yaml.*{message}"):
        read_recipe(str(tmp_path / "r.yaml"))


def test_aliases_and_merges_spare_typing(tmp_path):
    (tmp_path / "r.yaml").write_text("name: a\nsources: [&a {kind: folder, uri: /a}, {<<: *a, split: val}]")
    assert [(one.uri, one.split) for one in read_recipe(str(tmp_path / "r.yaml")).sources] == [
        ("/a", None),
        ("/a", "val"),
    ]


def test_every_option_has_help_and_a_name_that_prefect_can_pass():
    schema = Recipe.model_json_schema()
    for model in [schema, *schema["$defs"].values()]:
        for name, field in model.get("properties", {}).items():
            assert name != "keys" and not hasattr(BaseModel, name)
            assert {"description", "$ref", "const"} & set(field), f"{model['title']}.{name}"
