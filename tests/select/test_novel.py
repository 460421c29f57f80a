import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.recipe.select import Select
from shardmill.select import novel, select
from support.curation import nearest, table

# Labelled cats and dogs, then a pool: the same two, a kind that nobody labelled, and strays.
SIZES = {"cat": 30, "dog": 30, "more cats": 80, "more dogs": 80, "owl": 20, "stray": 4}
KIND = np.repeat(list(SIZES), list(SIZES.values()))
LABELLED = np.isin(KIND, ["cat", "dog"])


def picks(total=10, split=None, labelled=LABELLED, **options):
    centres = np.eye(32)[np.r_[np.repeat([0, 1, 0, 1, 2], list(SIZES.values())[:5]), 3:7]]
    features = centres + np.random.default_rng(0).normal(0, 0.06, centres.shape)
    samples = table(
        len(KIND),
        label=np.where(labelled, KIND, None),
        split=["train"] * len(KIND) if split is None else split,
        flags=[["outlier"] * (kind == "stray") for kind in KIND.tolist()],
    )
    every = np.arange(len(KIND))
    graph = nearest(features, every, every, 20, True)
    found = select(samples, features, [], Select(strategy="novel", total=total, **options), None, graph)
    return found.samples["repeat"].to_numpy() > 0


@pytest.mark.parametrize("pool", ["train", "unlabeled", "pool"])
def test_it_picks_the_unseen_kind_and_the_labelled_samples_stay(pool):
    kept = picks(split=np.where(LABELLED, "train", pool))
    assert kept[LABELLED].all()
    assert KIND[kept & ~LABELLED].tolist() == ["owl"] * 10


@pytest.mark.parametrize("name", ["test", "test2017", "holdout", "dev"])
def test_an_unlabelled_evaluation_split_is_no_pool(name):
    kept = picks(split=np.where(LABELLED, "train", name))
    assert kept[~LABELLED].all()
    assert kept[LABELLED].sum() == 10


def test_evaluation_labels_shape_nothing():
    split = np.where(KIND == "owl", "val", "train")
    assert (picks(split=split, labelled=LABELLED | (KIND == "owl")) == picks(split=split)).all()


def test_without_any_labels_it_covers_every_kind():
    kinds = {kind[-3:] for kind in np.char.rstrip(KIND[picks(3, labelled=False)], "s")}
    assert kinds == {"cat", "dog", "owl"}


def test_a_heap_of_like_junk_and_near_outliers_are_passed_over():
    kind = np.repeat(["cat", "owl", "noise", "odd"], [120, 40, 40, 3])
    spread = np.where(kind == "noise", 0.05, 0.1)[:, None]
    features = np.eye(32)[np.r_[np.repeat([0, 1, 2], [120, 40, 40]), 3:6]]
    features += np.random.default_rng(0).normal(0, spread, features.shape)
    every = np.arange(len(kind))
    samples = table(len(kind), label=np.where(every < 60, kind, None), outlier_score=0.4 * (kind == "odd"))
    graph = nearest(features, every, every, 20, True)
    found = select(samples, features, [], Select(strategy="novel", total=41), None, graph).samples
    picked = kind[60:][found["repeat"].to_numpy()[60:] > 0].tolist()
    assert (picked.count("owl"), picked.count("noise")) == (40, 1)


def test_junk_comes_last():
    assert "stray" not in KIND[picks(180)]
    assert KIND[picks(182)].tolist().count("stray") == 2


@given(st.integers(0, 99), st.integers(2, 60), st.integers(1, 9), st.data())
def test_contenders_give_the_picks_of_plain_k_centre(seed, size, contenders, data):
    rng, count = np.random.default_rng(seed), data.draw(st.integers(1, size))
    # Eighths multiply exactly, and tie often.
    vectors = rng.choice([-0.5, 0.5], (size, 4)).astype(np.float32)
    distance, weight = rng.integers(0, 9, (2, size)).astype(np.float32) / 8
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(novel, "_CONTENDERS", contenders)
        found = novel.farthest_first(vectors, distance, weight, count)
    assert len(set(found)) == count
    for step, pick in enumerate(found):
        assert (distance * weight)[pick] == np.delete(distance * weight, found[:step]).max()
        distance = np.minimum(distance, 1 - vectors @ vectors[pick])
