"""From a recipe's step to a function, its options and its cache key."""

import sys
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.errors import InputError
from shardmill.recipe.loading import read_recipe
from shardmill.recipe.steps import Step
from shardmill.steps.columns import own_column
from shardmill.steps.loading import keep_key, load_step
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


def test_a_batch_of_one_may_be_squeezed():
    for value in (np.ones((1, 1)).squeeze(), np.float32(1), 1.0):
        assert own_column("s", "x", value, 1).to_pylist() == [1]


TOOLS = """
def scaled(batch, factor): return factor
class Scorer:
    def __init__(self, factor): self.factor = factor
    def __call__(self, batch): return self.factor
def logged(function): return lambda batch: function(batch)
"""


@pytest.mark.parametrize(
    "made",
    [
        "functools.partial(scaled, factor={})",
        "Scorer({})",
        "Scorer({}).__call__",
        "logged(lambda batch: {})",
    ],
)
def test_an_edit_counts_where_a_step_is_made_of_other_code(tmp_path, made):
    (tmp_path / "scoring_tools.py").write_text(TOOLS)
    keys = set()
    for factor in (1, 2):
        start = "import functools, shardmill\nfrom scoring_tools import *\n"
        (tmp_path / "scoring.py").write_text(f"{start}score = shardmill.step({made.format(factor)})")
        step = load_step(Step(use="scoring:score", folder=str(tmp_path)))
        assert step.function(None) == factor
        keys.add(step.key)
    assert len(keys) == 2


def test_two_recipes_keep_their_own_modules_of_one_name(tmp_path):
    for name, factor in (("first", 1), ("second", 2)):
        written(tmp_path / name, factor=factor)
        (tmp_path / name / "scoring.py").rename(tmp_path / name / f"{name}_scoring.py")
    for name, factor in (("first", 1), ("second", 2), ("first", 1)):
        step = load_step(Step(use=f"{name}_scoring:score", folder=str(tmp_path / name)))
        assert step.function(None) == factor


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("raise SystemExit(2)", "imported .SystemExit"),
        ("@shardmill.step\nclass score: ...", r"step\(score\(\)\)"),
    ],
)
def test_a_module_that_exits_or_marks_a_class_is_an_error(tmp_path, source, expected):
    (tmp_path / "odd_scoring.py").write_text(f"import shardmill\n{source}")
    with pytest.raises(InputError, match=expected):
        load_step(Step(use="odd_scoring:score", folder=str(tmp_path)))


CELL = """
import functools, numpy as np, shardmill
LIMIT, WEIGHTS, WORDS, calls = 1, np.zeros(2000), {"a"}, []
@functools.cache
def helper(): return 1
class Model:
    def run(self): return helper()
model = Model()
@shardmill.step
def score(batch):
    calls.append(batch)
    return [model.run() + LIMIT + WEIGHTS.sum() for _ in WORDS]
"""


def test_in_a_notebook_later_cells_count_and_what_the_step_itself_changes_does_not(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
    step, keys = Step(use="__main__:score"), []
    edits = ("LIMIT = 2", "WEIGHTS[1000] = 1", "WORDS.add('b')", "def helper(): return 2", "model.side = 3")
    for cell in (CELL, CELL, *edits):
        exec(cell, vars(notebook))
        keys.append((loaded := load_step(step)).key)
        loaded.function(None)
        keep_key(step, loaded)
        assert load_step(step).key == loaded.key
    assert keys[0] == keys[1] and len(set(keys)) == 1 + len(edits)
