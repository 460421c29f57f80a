import numpy as np
import pytest

from shardmill.audit import audit
from shardmill.recipe.audit import Audit
from support.curation import evidence, table


def blobs(sizes, width=24, spread=0.35):
    rng = np.random.default_rng(0)
    truth = np.repeat(np.arange(len(sizes)), sizes)
    return rng.normal(size=(len(sizes), width))[truth] + rng.normal(0, spread, (len(truth), width)), truth


def judged(features, labels, options=None, **columns):
    samples = table(len(labels), label=[None if label < 0 else str(label) for label in labels], **columns)
    options = Audit(**{"duplicates": "ignore", "leaks": "ignore", **(options or {})})
    return audit(samples, evidence(samples, features), options)


def flagged(findings, flag):
    return [row for row, flags in enumerate(findings.samples["flags"].to_pylist()) if flag in flags]


@pytest.mark.parametrize("sizes", [[20, 20], [300, 300], [400, 120, 40, 15, 8]])
@pytest.mark.parametrize(("action", "status"), [("flag", "kept"), ("drop", "mislabeled")])
def test_wrong_labels_are_found_and_the_right_ones_suggested(sizes, action, status):
    features, truth = blobs(sizes)
    labels, wrong = truth.copy(), [0, len(truth) - 1]
    labels[wrong] = truth[wrong[::-1]]
    found = judged(features, labels, {"labels": action})
    assert flagged(found, "mislabeled") == wrong
    assert found.samples["suggested_label"].to_pylist() == list(map(str, truth))
    assert found.samples["status"].take(wrong).to_pylist() == [status] * 2
    assert found.samples["reason"][0].as_py() == f"Labelled '{truth[-1]}', but looks like '0'."


def test_features_that_say_nothing_of_the_labels_accuse_nobody():
    features, truth = blobs([300, 100, 30], spread=1000)
    assert flagged(judged(features, truth), "mislabeled") == []


def test_many_small_classes_are_judged():
    features, truth = blobs([6] * 300, width=48)
    labels = truth.copy()
    labels[::100] = (truth[::100] + 7) % 300
    assert flagged(judged(features, labels), "mislabeled") == list(range(0, len(labels), 100))


def test_a_class_too_small_to_judge_is_named_and_gets_no_score():
    found = judged(*blobs([30, 30, 3]))
    assert found.samples["label_score"].is_null().to_pylist() == [False] * 60 + [True] * 3
    assert found.notes[0].endswith("too small to judge labels: 2.")


def test_an_unlabelled_sample_gets_a_suggestion_and_no_score():
    features, truth = blobs([30, 30])
    last = judged(features, np.append(truth[:-1], -1)).samples.to_pylist()[-1]
    assert (last["suggested_label"], last["label_score"], last["flags"]) == ("1", None, [])


def test_copies_do_not_vote_for_each_other():
    features, truth = blobs([20, 20])
    found = judged(features, np.array([1] * 30 + list(truth[1:])), image=[0] * 30 + list(range(1, 40)))
    assert flagged(found, "mislabeled") == list(range(30))


def test_evaluation_labels_are_judged_but_do_not_move_training_scores():
    features, truth = blobs([40, 40])
    split = ["train", "test"] * 40
    changed = truth.copy()
    changed[1] = 1
    before, after = (judged(features, labels, split=split) for labels in (truth, changed))
    assert flagged(after, "mislabeled") == [1]
    assert before.samples["label_score"].to_pylist()[::2] == after.samples["label_score"].to_pylist()[::2]


def test_equal_vectors_flag_nothing():
    found = judged(np.ones((40, 3)), np.arange(40) % 2)
    assert found.samples["flags"].to_pylist() == [[]] * 40
