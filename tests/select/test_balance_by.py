from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.errors import InputError
from shardmill.recipe.select import Select
from shardmill.samples.schema import with_columns
from shardmill.select import named_columns, select
from shardmill.select.concepts import rarest_concepts
from support.curation import table

SITES = ["a.org"] * 40 + ["b.org"] * 16 + ["c.org"] * 4


def selected(options, **columns):
    count = len(next(iter(columns.values())))
    ours = {name: columns.pop(name) for name in ("label", "captions", "source") if name in columns}
    samples = with_columns(table(count, **ours), {f"user.{name}": one for name, one in columns.items()})
    return select(samples, np.random.default_rng(0).normal(size=(count, 8)), [], Select(**options))


def counts(selection, values):
    return Counter(
        value for value, n in zip(values, selection.samples["repeat"].to_pylist(), strict=True) if n
    )


@pytest.mark.parametrize("strategy", ["representative", "random", "first", "novel"])
@pytest.mark.parametrize(
    ("size", "expected"),
    [({"per_class": 10}, [10, 10, 4]), ({"total": 24}, [10, 10, 4]), ({"fraction": 0.2}, [4, 4, 4])],
)
def test_a_column_takes_the_place_of_the_classes(strategy, size, expected):
    found = selected(size | {"balance_by": "site", "strategy": strategy}, site=SITES, label=["x", "y"] * 30)
    assert list(counts(found, SITES).values()) == expected
    assert "balanced by site" in "".join(found.samples["reason"].drop_null().to_pylist())


def test_top_ranks_within_each_group():
    options = {"total": 3, "balance_by": "site", "strategy": "top", "by": "score"}
    found = selected(options, site=SITES, score=np.arange(60.0))
    assert list(counts(found, range(60))) == [39, 55, 59]


def test_an_expression_finds_the_site_in_a_url():
    urls = [f"https://{site}/{number}.jpg" for number, site in enumerate(SITES)]
    found = selected({"per_class": 3, "balance_by": "split_part(source, '/', 3)"}, source=urls)
    assert set(counts(found, SITES).values()) == {3}


def test_two_columns_balance_together():
    labels = ["x", "y"] * 30
    found = selected({"per_class": 2, "balance_by": "(label, site)"}, site=SITES, label=labels)
    assert list(counts(found, zip(labels, SITES, strict=True)).values()) == [2] * 6


@pytest.mark.parametrize("name", ["group", "my site", 'a "b"', "a-b"])
def test_a_name_needs_no_quotes(name):
    samples = with_columns(table(60), {name if name == "group" else f"user.{name}": SITES})
    found = select(samples, None, [], Select(per_class=1, balance_by=name, strategy="first"))
    assert sum(counts(found, SITES).values()) == 3


def test_blanks_share_one_group_and_spaces_make_no_other():
    sites = ["a", " a", "a\u00a0", "a", "", None, " ", None]
    found = selected({"per_class": 1, "balance_by": "site", "strategy": "first"}, site=sites)
    assert list(counts(found, range(8))) == [0, 4]


@pytest.mark.parametrize("form", [pa.array, lambda scores: pa.array(map(str, scores))])
def test_scores_are_balanced_over_their_range(form):
    scores = np.r_[np.linspace(0, 0.09, 200), np.linspace(0.92, 1, 5)]
    found = selected({"total": 10, "balance_by": "watermark"}, watermark=form(scores))
    assert counts(found, scores > 0.5) == {False: 5, True: 5}


def test_a_list_counts_for_each_of_its_values():
    tags = [["sky"]] * 20 + [["sky", "kite"]] * 2 + [[]] * 5
    found = selected({"per_class": 3, "balance_by": "tags"}, tags=tags)
    assert counts(found, map(tuple, tags)) == {("sky",): 1, ("sky", "kite"): 2, (): 3}


def test_clusters_stand_in_for_classes_in_a_labelled_split():
    mode = np.repeat([0, 1, 2], [200, 20, 20])
    features = np.eye(16)[mode] + np.random.default_rng(0).normal(0, 0.03, (240, 16))
    found = select(table(240, label=["x"] * 240), features, [], Select(total=30, balance_by="cluster"))
    assert counts(found, mode) == counts(found, found.samples["cluster"].to_pylist()) == {0: 10, 1: 10, 2: 10}


@pytest.mark.parametrize(
    ("column", "message"),
    [("sight", "select.balance_by names the column 'sight'.*site"), ("site +", "select.balance_by is")],
)
def test_a_wrong_column_is_found_before_any_work(column, message):
    with pytest.raises(InputError, match=message):
        named_columns(with_columns(table(60), {"user.site": SITES}), Select(total=3, balance_by=column))


@pytest.mark.parametrize("column", ["captions", "site"])
def test_a_column_without_values_is_refused(column):
    with pytest.raises(InputError, match="no sample of train has a value"):
        selected({"total": 3, "balance_by": column}, site=[""] * 9)


def test_it_needs_a_size():
    with pytest.raises(ValueError, match="balance_by needs one of per_class, total and fraction"):
        Select(balance_by="site")


@pytest.mark.parametrize("size", [{"per_class": 10}, {"total": 24}])
@pytest.mark.parametrize(
    "texts",
    [
        ("A photo of a dog, IMG_{}.jpg", "A photo of a CAT no. {}", "a photo of an axolotl", "A kiwi."),
        ("一只狗的照片{}", "一只猫的照片", "一只蝾螈的照片", "熊"),
    ],
)
def test_frequent_words_are_capped_and_rare_ones_survive(size, texts):
    kinds = np.repeat(range(4), [300, 100, 3, 1])
    captions = [[texts[kind].format(number)] for number, kind in enumerate(kinds)]
    found = selected(size | {"balance_by": "captions"}, captions=captions)
    assert counts(found, kinds) == {0: 10, 1: 10, 2: 3, 3: 1}
    assert not found.notes


def test_a_phrase_is_a_concept_of_its_own():
    texts = ["hot sun"] * 8 + ["big dog"] * 8 + ["hot dog"] * 4 + ["a view of the hills"] * 200
    found = rarest_concepts(pa.array([[text] for text in texts]))
    assert found.names[found.label[16]] == "hot dog"


@given(st.lists(st.none() | st.lists(st.none() | st.text("ab 1.é犬", max_size=8), max_size=3), min_size=1))
def test_a_samples_concept_does_not_depend_on_the_order_of_the_rows(captions):
    def concepts(lists):
        found = rarest_concepts(pa.array(lists, pa.list_(pa.string())))
        return [[*found.names, None][label] for label in found.rarest()]

    found = concepts(captions)
    assert found == concepts(captions[::-1])[::-1]
    for concept, texts in zip(found, captions, strict=True):
        assert concept is None or concept.split()[0] in " ".join(filter(None, texts))


@pytest.mark.parametrize("column", ["site", "captions"])
def test_with_more_groups_than_picks_the_alphabet_decides_nothing(column):
    words = [first + second for first in "abcdefghij" for second in "abcdefghij"]
    columns = {"site": words, "captions": [[word] for word in words]}
    one, other = (
        list(counts(selected({"total": 20, "balance_by": column, "seed": seed}, **columns), words))
        for seed in (0, 1)
    )
    assert len(one) == 20 and len({word[0] for word in one}) > 5 and one != other


def test_clusters_are_not_silently_passed_over():
    found = selected({"total": 9, "clusters": 3, "balance_by": "site"}, site=SITES)
    assert found.notes == ["select.clusters does nothing beside select.balance_by."]
