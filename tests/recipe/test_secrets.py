"""References in place of URLs that hold a password or a signature."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.errors import InputError
from shardmill.recipe.loading import make_recipe
from shardmill.recipe.secrets import PREFIX, exported, resolved

SIGNED = "https://example.com/a.zip?X-Amz-Signature=hunter2"


@pytest.fixture(autouse=True)
def _no_variables_are_left():
    yield
    for name in [name for name in os.environ if name.startswith(PREFIX)]:
        del os.environ[name]


def recipe_of(*uris, name="photos", **keys):
    return make_recipe({"name": name, "sources": [{"kind": "folder", "uri": uri} for uri in uris], **keys})


@given(
    name=st.sampled_from(["a-b", "a_b", "A.b"]),
    secret=st.from_regex(r"hunter[0-9a-z%+=]{1,8}", fullmatch=True),
    form=st.sampled_from(["https://me:{}@example.com/a.zip", "https://example.com/a.zip?v=1&sig={}"]),
)
def test_an_exported_recipe_holds_no_secret_and_resolves_to_itself(name, secret, form):
    url = form.format(secret)
    recipe = recipe_of("s3://bucket/plain", url, name=name, embed={"features": {"uri": url}})
    hidden = exported(recipe)
    assert "hunter" not in hidden.model_dump_json()
    assert hidden.sources[0].uri == "s3://bucket/plain"
    assert resolved(make_recipe(hidden.model_dump(mode="json"))) == recipe


@pytest.mark.parametrize(
    ("variable", "value", "problem"),
    [
        ("SHARDMILL_SECRET_A", "", "SHARDMILL_SECRET_A is not set"),
        ("SHARDMILL_SECRET_A", "hunter2", "SHARDMILL_SECRET_A holds no URL"),
        ("OTHER_URL", SIGNED, "starts with SHARDMILL_SECRET_"),
    ],
)
def test_a_bad_reference_names_its_key_and_never_its_value(variable, value, problem, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=f"sources.0.uri: .*{problem}") as refusal:
        resolved(recipe_of(f"env://{variable}"))
    assert "hunter2" not in str(refusal.value)


def test_a_gpu_run_needs_only_its_own_variables(monkeypatch):
    monkeypatch.setenv("SHARDMILL_SECRET_VECTORS", f"{SIGNED}\n")  # as `kubectl --from-file` leaves it
    recipe = recipe_of("env://SHARDMILL_SECRET_UNSET", embed={"features": "env://SHARDMILL_SECRET_VECTORS"})
    assert resolved(recipe, only=["embed"]).embed.features == SIGNED
