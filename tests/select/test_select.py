from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from threadpoolctl import threadpool_limits

from shardmill.errors import InputError
from shardmill.images.thumbnails import make_thumbnails
from shardmill.recipe.select import Select
from shardmill.select import quotas, select
from support.curation import table

STRATEGIES = ["first", "random", "representative"]
UNEVEN = list("a" * 40 + "b" * 16 + "c" * 4)


def selected(options, features=None, **columns):
    count = len(features) if features is not None else len(next(iter(columns.values())))
    features = np.random.default_rng(0).normal(size=(count, 8)) if features is None else features
    return select(table(count, **columns), features, [], Select(**options))


def written(selection):
    return np.repeat(np.arange(len(selection.samples)), selection.samples["repeat"].to_numpy()).tolist()


def modes(sizes):
    rng = np.random.default_rng(0)
    mode = np.repeat(np.arange(len(sizes)), sizes)
    return np.eye(16)[mode] + rng.normal(0, 0.03, (len(mode), 16)), mode


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"per_class": 10}, [10, 10, 4]),
        ({"per_class": 10, "short": "oversample"}, [10, 10, 10]),
        ({"total": 25}, [11, 10, 4]),
        ({"total": 30, "short": "oversample"}, [10, 10, 10]),
        ({"total": 100}, [40, 16, 4]),
        ({"fraction": 0.25}, [10, 4, 1]),
        ({"fraction": 0.25, "short": "oversample"}, [10, 4, 1]),
    ],
)
def test_each_size_gives_its_counts(strategy, options, counts):
    found = selected(options | {"strategy": strategy}, label=UNEVEN)
    assert list(Counter(UNEVEN[row] for row in written(found)).values()) == counts
    for row in found.samples.to_pylist():
        assert (row["status"], row["reason"] is None) == (
            ("kept", True) if row["repeat"] else ("unselected", False)
        )


def test_oversampling_repeats_evenly():
    found = selected({"per_class": 10, "short": "oversample"}, label=UNEVEN)
    assert sorted(found.samples["repeat"].to_pylist()[-4:]) == [2, 2, 3, 3]


def test_a_short_class_is_named_in_a_note_or_an_error():
    assert "c (4)" in selected({"per_class": 10}, label=UNEVEN).notes[0]
    with pytest.raises(InputError, match=r"c \(4\).*select.short"):
        selected({"per_class": 10, "short": "error"}, label=UNEVEN)


def test_with_no_size_all_stay_and_uneven_classes_get_their_setting():
    found = selected({}, label=UNEVEN)
    assert written(found) == list(range(60))
    assert found.notes[0].endswith("--set select.per_class=4")
    assert selected({}, label=list("abab")).notes == []


def test_first_skips_what_the_audit_dropped_and_other_splits_stay_whole():
    columns = {"label": ["a"] * 6, "status": ["leak"] + ["kept"] * 5, "split": ["train"] * 4 + ["test"] * 2}
    options = {"per_class": 1, "strategy": "first"}
    assert written(selected(options, **columns)) == [1, 4, 5]
    assert written(selected(options | {"apply_to": ["train", "test"]}, **columns)) == [1, 4]
    assert "'tets'" in selected(options | {"apply_to": ["tets"]}, **columns).notes[0]


def test_a_random_draw_follows_its_seed_and_one_more_sample_displaces_one_at_most():
    def draw(count, seed):
        return set(
            written(selected({"per_class": 20, "strategy": "random", "seed": seed}, label=["a"] * count))
        )

    assert len(draw(200, 0) & draw(200, 1)) < 10
    assert len(draw(200, 0) - draw(201, 0)) <= 1


def test_representatives_cover_their_class_and_pass_over_flagged_samples():
    features, mode = modes([30, 30, 30, 90])
    label = np.where(mode < 3, "a", "b")
    label[-3:] = "a"
    flags = [["lookalike"]] * 177 + [["mislabeled"]] * 3
    picks = written(selected({"per_class": 9}, features, label=label, flags=flags))
    assert np.bincount(mode[picks]).tolist() == [3, 3, 3, 9]
    assert max(picks) < 177


@pytest.mark.parametrize("features", [modes([500, 300, 100])[0], np.ones((900, 4))], ids=["modes", "equal"])
def test_a_large_choice_is_exact_and_the_same_on_any_threads(features):
    found = []
    for threads in (1, 3):
        with threadpool_limits(threads):
            found.append(written(selected({"per_class": 450}, features, label=["a"] * 900)))
    assert found[0] == found[1]
    assert len(set(found[0])) == 450


def test_unlabelled_data_is_balanced_by_cluster():
    features, mode = modes([400, 40, 40])
    assert np.bincount(mode[written(selected({"total": 60}, features))])[1:].min() >= 12
    by_three = selected({"per_class": 20, "clusters": 3, "strategy": "random"}, features)
    assert np.bincount(mode[written(by_three)]).tolist() == [20, 20, 20]
    assert written(selected({"total": 5, "strategy": "first"}, features)) == [0, 1, 2, 3, 4]


def test_per_class_without_labels_says_what_to_use():
    with pytest.raises(InputError, match=r"select\.total"):
        selected({"per_class": 2}, modes([10])[0])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_pictures_with_several_labels_are_balanced_by_their_rarest(strategy):
    labels = [["person"]] * 30 + [["person", "dog"]] * 10 + [["kite", "person"]] * 3

    def counts(**options):
        rows = written(selected(options | {"strategy": strategy}, labels=labels))
        return Counter(name for row in rows for name in labels[row])

    assert counts(per_class=5) == {"kite": 3, "dog": 5, "person": 8}
    assert counts(per_class=5, short="oversample") == {"kite": 5, "dog": 5, "person": 10}
    assert counts(total=9) == {"kite": 3, "dog": 3, "person": 9}


def test_each_filter_drops_its_own_kind():
    cells = np.random.default_rng(0).integers(0, 255, (12, 16, 3), np.uint8)
    sharp = Image.fromarray(cells).resize((400, 300), Image.Resampling.NEAREST)
    blurred, blank = sharp.filter(ImageFilter.GaussianBlur(8)), Image.new("RGB", (400, 300), "teal")
    pictures = [sharp, sharp.resize((1, 1)), sharp.resize((400, 90)), blurred, blank]
    measures = [make_thumbnails(picture) for picture in pictures]
    columns = {name: [getattr(one, name) for one in pictures] for name in ("width", "height")}
    columns |= {name: [getattr(one, name) for one in measures] for name in ("sharpness", "contrast")}
    found = selected({"filters": {"min_side": 90, "max_aspect": 4, "blurry": True, "blank": True}}, **columns)
    assert found.samples["status"].to_pylist() == ["kept"] + ["filtered"] * 4
    reasons = [reason.split(":")[0] for reason in found.samples["reason"].to_pylist()[1:]]
    assert reasons == ["Too small", "Too narrow", "Blurry", "Blank"]
    assert written(selected({}, **columns)) == [0, 1, 2, 3, 4]


@settings(deadline=None)
@given(st.lists(st.integers(0, 50), min_size=1, max_size=8).filter(sum), st.floats(0, 1))
def test_quotas_add_up_and_fit(sizes, share):
    sizes = np.array(sizes)
    total = round(share * sizes.sum())
    even, proportional = quotas.even(sizes, total), quotas.proportional(sizes, total)
    for found in (even, proportional):
        assert found.sum() == total
        assert ((found >= 0) & (found <= sizes)).all()
    assert (even[even < sizes] >= even.max() - 1).all()
    if total >= np.count_nonzero(sizes):
        assert proportional[sizes > 0].all()


@pytest.mark.parametrize(
    ("options", "columns", "says"),
    [
        ({"total": 5}, {"label": list("aabb")}, "only 4 samples"),
        ({"total": 5}, {"split": ["train"] * 4}, "only 4 samples"),
        ({"per_class": 4, "clusters": 2}, {"split": ["train"] * 6}, "these clusters have fewer than 4"),
        ({"per_class": 1}, {"status": ["leak"] * 2}, "No sample of train"),
    ],
)
def test_every_kind_of_shortfall_is_a_note_or_an_error(options, columns, says):
    assert says in selected(options, **columns).notes[0]
    with pytest.raises(InputError, match=says):
        selected(options | {"short": "error"}, **columns)


def test_a_class_that_no_sample_has_needs_no_quota():
    options, samples = Select(per_class=1, short="error", strategy="random"), table(2, label=["a", "b"])
    assert written(select(samples, None, ["pets", "a", "b"], options)) == [0, 1]
    with pytest.raises(InputError, match=r"b \(0\)"):
        select(table(2, label=["a", "b"], status=["kept", "leak"]), None, ["a", "b"], options)


def test_unlabelled_samples_fill_their_share_of_a_total():
    labels = ["a"] * 4 + ["b"] * 4 + [None] * 20
    found = selected({"total": 12, "short": "error"}, label=labels)
    assert Counter(labels[row] for row in written(found)) == {"a": 4, "b": 4, None: 4}


def test_clusters_beside_labels_are_said_to_do_nothing():
    assert "select.clusters" in selected({"total": 6, "clusters": 2}, label=UNEVEN).notes[0]


@pytest.mark.parametrize(("size", "each"), [(80, 30), (1200, 10), (400, 200)])
def test_a_class_keeps_the_same_whatever_the_others_hold(size, each):
    features = np.random.default_rng(0).normal(size=(3 * size, 16))
    label = np.repeat(list("abc"), size)
    alone = written(selected({"per_class": each}, features[:size], label=label[:size]))
    assert written(selected({"per_class": each}, features, label=label))[:each] == alone
    assert np.linalg.norm(features[alone].mean(0) - features[:size].mean(0)) < 0.6 * (16 / each) ** 0.5


def test_losing_a_pick_moves_few_others():
    features = np.random.default_rng(0).normal(size=(70, 64))
    before = written(selected({"per_class": 30}, features, label=["a"] * 70))
    moved = []
    for lost in before[:10]:
        status = np.where(np.arange(70) == lost, "failed", "kept")
        after = written(selected({"per_class": 30}, features, label=["a"] * 70, status=status))
        moved.append(len(set(after) - set(before)))
    assert np.mean(moved) <= 4


def test_without_labels_every_seed_favours_rare_kinds_and_sees_the_same_clusters():
    features, mode = modes([900, 50, 50])
    for seed in range(4):
        found = selected({"total": 60, "seed": seed}, features)
        assert 34 <= np.count_nonzero(mode[written(found)]) <= 46
        cluster = found.samples["cluster"].to_pylist()
        assert len(set(cluster)) == len(set(zip(cluster, mode, strict=True))) == 3
    assert np.bincount(mode[written(selected({"fraction": 0.1}, features))])[0] in range(86, 95)
    assert selected({"total": 6}, label=UNEVEN).samples["cluster"].null_count == 60


@pytest.mark.parametrize("count", [1, 2, 5, 40])
@pytest.mark.parametrize("scale", [0, 1e-30, 1e30])
def test_awkward_vectors_still_fill_the_total(count, scale):
    features = np.random.default_rng(0).normal(size=(count, 3)) * scale
    assert len(written(selected({"total": 3}, features))) == min(3, count)


def test_where_acts_on_every_split_before_balancing_and_gives_its_reason():
    columns = {"user.licence": ["cc0", "nc", "cc0", "cc0", "cc0", ""], "split": ["train"] * 4 + ["test"] * 2}
    columns["user.score"] = ["9", "50", "10", "11", "100", "100"]
    options = {"where": "licence = 'cc0' AND score > 9.5 AND width = 64", "total": 1, "strategy": "first"}
    found = selected(options, **columns).samples
    assert found["status"].to_pylist() == ["filtered", "filtered", "kept", "unselected", "kept", "filtered"]
    assert found["reason"].to_pylist()[:2] == ["score > 9.5", "licence = 'cc0'"]


@pytest.mark.parametrize("options", [{"where": "scor > 1"}, {"strategy": "top", "by": "scor", "total": 1}])
def test_a_wrong_column_lists_the_right_ones(options):
    with pytest.raises(InputError, match=r"'scor'.*score, user_cluster"):
        selected(options, **{"user.score": [1, 2], "user.cluster": [1, 2]})


@pytest.mark.parametrize("scores", [["9", "", "10", "N/A", "-1", "2"], [9, None, 10, np.nan, -1, 2]])
@pytest.mark.parametrize(
    ("size", "rows"),
    [({"total": 2}, [0, 2]), ({"fraction": 0.67}, [0, 2, 4, 5]), ({"per_class": 1}, [2, 5])],
)
def test_top_keeps_the_highest_scores(scores, size, rows):
    found = selected(
        {"strategy": "top", "by": "score"} | size, label=list("aaabbb"), **{"user.score": scores}
    )
    assert written(found) == rows
    assert any("no sample of these classes" in note for note in found.notes) == (rows == [0, 2])


@pytest.mark.parametrize("scores", [["good", "bad"], ["", ""], [[1], [2]]])
def test_top_refuses_a_column_without_numbers(scores):
    with pytest.raises(InputError, match="'score'"):
        selected({"strategy": "top", "by": "score", "total": 1}, **{"user.score": scores})


@pytest.mark.parametrize(
    ("options", "columns", "says"),
    [
        (
            {"where": "width > 10"},
            {"width": [64, 5]},
            r"test would.*select.where \(width > 10\) leaves out 1",
        ),
        (
            {"where": "height > 1"},
            {"status": ["kept", "filtered"], "reason": [None, "height > 1"]},
            "test would",
        ),
        ({"filters": {"min_side": 99}}, {"width": [64, 64]}, "train would.*select.filters"),
        ({}, {"status": ["kept", "filtered"], "decision": [None, "drop"]}, "test would.*audit.decisions"),
    ],
)
def test_a_setting_that_would_empty_a_split_stops_the_run(options, columns, says):
    with pytest.raises(InputError, match=says):
        selected(options, split=["train", "test"], **columns)


def test_without_an_audit_or_features_data_to_avoid_is_still_left_out():
    found = select(table(3, split=["train", "avoid", "train"]), None, [], Select(total=1, strategy="first"))
    assert found.samples["status"].to_pylist() == ["kept", "filtered", "unselected"]
