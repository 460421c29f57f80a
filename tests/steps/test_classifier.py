"""What the classifier step refuses, and how it names its columns."""

import json
from types import SimpleNamespace

import pytest

from shardmill import Model
from shardmill.errors import InputError
from shardmill.recipe.steps import Step
from shardmill.steps import classifier
from shardmill.steps.loading import load_step
from support.pictures import picture
from support.towers import tiny_classifier

BATCH = SimpleNamespace(images=[picture(0), picture(1)])


def test_of_many_classes_only_those_named_get_a_column(tmp_path):
    classes = ["tabby, tabby cat", "crane, bird", "crane, machine", "3D render", *"abcdefgh"]
    model = Model(tiny_classifier(tmp_path, classes, problem_type="multi_label_classification"))
    assert list(classifier(BATCH, model)) == ["top_label", "top_score"]
    assert list(classifier(BATCH, model, "is", ["Tabby", "3d render"]))[2:] == [
        "is_tabby",
        "is_class_3d_render",
    ]
    assert sum(classifier(BATCH, model, labels=classes)[name][0] for name in "abcdefgh") > 1
    with pytest.raises(InputError, match=r"'crane' names no one class.*crane, bird; crane, machine"):
        classifier(BATCH, model, labels=["crane"])


def test_a_model_without_a_trained_head_is_refused(tmp_path):
    import transformers

    model = tiny_classifier(tmp_path, ["a", "b"])
    transformers.AutoModel.from_pretrained(model).save_pretrained(model)
    with pytest.raises(InputError, match="has no weights for classifier"):
        classifier(BATCH, Model(model))


def test_code_that_comes_with_a_model_is_never_run(tmp_path):
    model = tiny_classifier(tmp_path, ["a", "b"])
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    own = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Model"}
    config = json.loads((tmp_path / "config.json").read_text()) | {"model_type": "own", "auto_map": own}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="never run"):
        classifier(BATCH, Model(model))
    assert not (tmp_path / "ran").exists()


def test_a_model_is_checked_with_the_recipe_and_its_weights_are_in_the_key(tmp_path):
    step = Step(use="shardmill.steps:classifier", options={"model": "./own"}, folder=str(tmp_path))
    with pytest.raises(InputError, match="own' does not exist"):
        load_step(step)
    keys = []
    for seed in (0, 1, 0):
        tiny_classifier(tmp_path / "own", ["a", "b"], seed)
        keys.append(load_step(step).key)
    assert keys[0] == keys[2] != keys[1]
