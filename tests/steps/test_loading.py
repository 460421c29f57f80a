"""From a recipe's step to a function, its options and its cache key."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.errors import InputError
from shardmill.recipe.loading import read_recipe
from shardmill.recipe.steps import Step
from shardmill.steps.columns import own_column
from shardmill.steps.loading import load_step
from shardmill.steps.options import typed_options

MODULE = """
import shardmill
def unmarked(batch): ...
@shardmill.step
def score(batch, side=64, weights=None):
    from scoring_rules import FACTOR
    return FACTOR * {}
"""


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def written(folder, number=1, factor=1):
    folder.mkdir(exist_ok=True)
    (folder / "scoring.py").write_text(MODULE.format(number))
    (folder / "scoring_rules.py").write_text(f"FACTOR = {factor}")
    return Step(use="scoring:score", folder=str(folder))


def test_an_edit_of_the_module_or_of_one_beside_it_is_loaded_and_changes_the_key(tmp_path):
    seen = []
    for folder, number, factor in (("a", 1, 1), ("a", 2, 1), ("a", 2, 30), ("b", 5, 70), ("b", 1, 1)):
        step = load_step(written(tmp_path / folder, number, factor))
        assert step.function(None) == number * factor
        seen.append(step.key)
    assert len(set(seen)) == 4 and seen[0] == seen[-1]


def test_options_and_the_files_that_they_name_are_in_the_key(tmp_path):
    step, weights = written(tmp_path), tmp_path / "weights"
    keys = {load_step(step.model_copy(update={"options": {"side": side}})).key for side in (1, 2)}
    for content in "ab":
        weights.write_text(content)
        keys.add(load_step(step.model_copy(update={"options": {"weights": str(weights)}})).key)
    assert len(keys) == 4


def test_a_recipe_file_finds_the_module_beside_it_and_types_the_options(tmp_path):
    written(tmp_path)
    (tmp_path / "r.yaml").write_text(
        "name: a\nsources: [{kind: folder, uri: x}]\nsteps: [{use: 'scoring:score', options: {side: 32}}]"
    )
    assert load_step(read_recipe(str(tmp_path / "r.yaml")).steps[0]).options == {"side": 32}


@pytest.mark.parametrize(
    ("use", "options", "expected"),
    [
        ("scoring:unmarked", {}, "not marked with @shardmill.step; the steps of scoring are: score"),
        ("os:system", {}, "not marked"),
        ("scoring:absent", {}, "is not there"),
        ("absent:score", {}, "there is no module absent"),
        ("scoring:score", {"size": 1}, "its options are: side, weights"),
        ("scoring:score", {"side": "wide"}, "can't take 'wide' for side"),
        ("broken:score", {}, "can't be imported .ModuleNotFoundError: No module named 'not_installed'"),
        ("json:score", {}, "a library has the name json"),
    ],
)
def test_a_wrong_step_says_what_is_wrong(tmp_path, use, options, expected):
    written(tmp_path)
    for name in ("broken", "json"):
        (tmp_path / f"{name}.py").write_text("import not_installed")
    with pytest.raises(InputError, match=expected):
        load_step(Step(use=use, options=options, folder=str(tmp_path)))


@given(st.integers(), st.floats(allow_nan=False, allow_infinity=False), st.booleans())
def test_options_as_text_become_what_the_function_expects(count, share, flag):
    def function(batch, a=1, b: float = 0, c=False, d="", e=None, **others): ...

    values = {"a": count, "b": share, "c": flag, "d": str(count), "e": [count, "007"], "f": share}
    texts = {key: str(value) for key, value in values.items()} | {"e": [str(count), "007"]}
    assert typed_options("s", function, texts) == typed_options("s", function, values) == values


def test_columns_come_as_lists_and_arrays_of_any_library():
    import pandas as pd
    import torch

    for values in ([1, 2], np.array([1, 2], np.float16), pd.Series([1, 2]), list(torch.tensor([1, 2]))):
        assert own_column("s", "x", values, 2).to_pylist() == [1, 2]
    assert own_column("s", "x", torch.eye(2).bfloat16(), 2).to_pylist() == [[1, 0], [0, 1]]
    for name, values in (("x", [1]), ("label", [1, 2]), ("x", "ab"), ("x", [1, "a"]), ("x", 0.5)):
        with pytest.raises(InputError, match=r"^s gives"):
            own_column("s", name, values, 2)
