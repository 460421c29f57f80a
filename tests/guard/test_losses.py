"""What counts as a loss, on tables alone."""

from dataclasses import replace

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill import guard
from shardmill.errors import InputError
from shardmill.recipe import Recipe
from shardmill.samples.schema import COLUMNS, conform
from shardmill.sources.splits import UNASSIGNED


def rows(prefix, count, **columns):
    return [
        {"id": f"{prefix}{n}", "source": f"/{prefix}/{n}.jpg", "sha256": f"{prefix}#{n}", "label": "a"}
        | columns
        for n in range(count)
    ]


def failing(some, reason="does not exist"):
    return [row | {"sha256": None, "status": "failed", "reason": reason} for row in some]


def snapshot(sources, avoid=(), boxed=(), options=(), **keys):
    """`sources` has the rows of each folder."""
    listed = [
        {"source_name": "folder", "position": n, "split": "train", "status": "kept"} | row
        for some in sources.values()
        for n, row in enumerate(some)
    ]
    listed += [
        {"source_name": "avoid/folder", "position": n, "status": "kept"} | row | {"split": "avoid"}
        for some in dict(avoid).values()
        for n, row in enumerate(some)
    ]
    folders = [{"kind": "folder", "uri": uri, **dict(options)} for uri in sources]
    audit = {"avoid": [{"kind": "folder", "uri": uri} for uri in dict(avoid)]} | keys.pop("audit", {})
    recipe = Recipe(name="a", sources=folders, audit=audit, **keys).model_dump(mode="json")
    counts = {f"folder ({uri.rsplit('/', 1)[-1]})": len(some) for uri, some in sources.items()}
    objects = pa.table({"id": pa.array([row["id"] for row in boxed], pa.string())})
    return guard.Snapshot(recipe, counts, conform(pa.Table.from_pylist(listed, COLUMNS), COLUMNS), objects)


TRAIN, VAL = rows("t", 100), rows("v", 5, split="val")


def said(before, now):
    return " ".join(guard.losses(before, now))


@given(st.integers(0, 100), st.sampled_from(["unlisted", "failed", "replaced"]), st.integers(0, 200))
def test_over_a_tenth_gone_is_a_loss_however_it_went_and_whatever_came(gone, how, added):
    instead = {
        "unlisted": [],
        "failed": failing(TRAIN[:gone]),
        "replaced": [row | {"sha256": f"other {row['id']}"} for row in TRAIN[:gone]],
    }[how]
    now = snapshot({"/a": [*instead, *TRAIN[gone:], *rows("new", added + 1)]})
    assert (f"lost {gone} of its 100" in said(snapshot({"/a": TRAIN}), now)) == (gone > 10)


@given(st.permutations(TRAIN), st.sampled_from(["duplicate", "unselected", "filtered"]))
def test_renaming_moving_and_curating_lose_nothing(shuffled, status):
    renamed = [row | {"id": f"now {row['id']}", "status": status} for row in shuffled]
    assert said(snapshot({"/a": TRAIN}), snapshot({"/elsewhere": renamed})) == ""


def test_the_message_says_why():
    now = snapshot({"/a": [*failing(TRAIN[:45]), *TRAIN[47:]]}, max_shrink=0.05)
    assert said(snapshot({"/a": TRAIN}), now) == (
        "The source /a lost 47 of its 100 usable images, more than max_shrink (5%): 2 are no longer listed, "
        "such as /t/45.jpg; 45 failed, such as /t/0.jpg (does not exist)."
    )


@pytest.mark.parametrize(
    ("val", "expected"),
    [
        ([], "The split val has none of its 5 images left: 5 are no longer listed"),
        (VAL[:3], "The split val lost 2 of its 5"),
        ([row | {"split": "train"} for row in VAL], "they are in other splits now"),
    ],
)
def test_a_small_split_is_judged_by_itself(val, expected):
    assert expected in said(snapshot({"/a": TRAIN + VAL}), snapshot({"/a": TRAIN + val}))


def test_a_twin_in_train_does_not_stand_in_for_a_lost_evaluation_image():
    val = [row | {"id": f"v{row['id']}", "split": "val"} for row in TRAIN[:5]]
    assert "val lost 3" in said(snapshot({"/a": TRAIN + val}), snapshot({"/a": TRAIN + val[:2]}))


@pytest.mark.parametrize("places", [("/a", "/b"), ("/a/images", "/b/images")])
def test_a_small_source_is_judged_by_itself_unless_it_left_the_recipe(places):
    first, second = places
    before = snapshot({first: TRAIN, second: rows("s", 5)})
    assert f"The source {second} lost 4" in said(before, snapshot({first: TRAIN, second: rows("s", 1)}))
    assert said(before, snapshot({first: TRAIN})) == said(before, snapshot({second: rows("s", 5)})) == ""


def test_what_the_recipe_asks_for_is_no_loss():
    whole, carved = snapshot({"/a": TRAIN}), [row | {"split": "val"} for row in TRAIN[:30]] + TRAIN[30:]
    with_val = snapshot({"/a": carved}, splits={"val": 0.3})
    assert said(whole, with_val) == said(with_val, whole) == ""
    assert said(snapshot({"/a": TRAIN + VAL}), snapshot({"/a": TRAIN}, options={"only": ["train"]})) == ""
    unread = [row | {"sha256": None, "status": "filtered"} for row in TRAIN[:90]]
    assert said(whole, snapshot({"/a": unread + TRAIN[90:]})) == ""
    urls = [row | {"source": f"https://example.org/{row['id']}"} for row in TRAIN]
    smaller = [row | {"sha256": f"small {row['id']}"} for row in urls]
    assert said(snapshot({"/a": urls}), snapshot({"/a": smaller}, download={"resize": 64})) == ""


@pytest.mark.parametrize("name", ["folder", "another"])
def test_other_data_does_not_take_over_a_dataset(name):
    cars = snapshot({"/cars/images": rows("car", 500, source_name=name)})
    assert "/pets/images; if it is another dataset" in said(snapshot({"/pets/images": TRAIN}), cars)


def test_annotations_that_vanish_are_a_loss_in_any_split():
    captioned = [row | {"captions": ["words"]} for row in TRAIN + VAL]
    before = snapshot({"/a": captioned}, boxed=captioned)
    for kind, change in (("labels", {"label": None}), ("captions", {"captions": []})):
        now = snapshot({"/a": [row | change for row in captioned]}, boxed=captioned)
        assert f"lost the {kind} of 105 of the 105" in said(before, now)
    assert "val lost the objects of 5" in said(before, snapshot({"/a": captioned}, boxed=TRAIN))
    assert said(before, snapshot({"/a": [row | {"label": "b"} for row in captioned]}, boxed=captioned)) == ""


def test_masks_that_vanish_are_a_loss_and_a_version_may_lack_their_column():
    plain = snapshot({"/a": TRAIN})
    plain = replace(plain, samples=plain.samples.select([n for n in COLUMNS.names if n != "mask_sha256"]))

    def masked(count):
        masks = pa.array(["m"] * count + [None] * (100 - count), pa.string())
        return replace(plain, samples=plain.samples.append_column("mask_sha256", masks))

    assert "lost the masks of 40 of the 100" in said(masked(100), masked(60))
    assert said(plain, masked(100)) == said(masked(100), masked(95)) == ""


def test_rows_that_cease_to_meet_the_same_condition_are_a_loss():
    free = {"where": "license = 'cc0'"}
    unread = [row | {"sha256": None, "status": "filtered", "reason": free["where"]} for row in TRAIN[:45]]
    now = snapshot({"/a": unread + TRAIN[45:]}, select=free)
    assert "45 failed or are left out" in said(snapshot({"/a": TRAIN}, select=free), now)
    assert said(snapshot({"/a": TRAIN}), now) == said(now, now) == ""


def test_images_that_the_source_no_longer_gives_a_split_are_lost():
    out = {"sha256": None, "status": "filtered", "split": UNASSIGNED, "reason": "has no split", "label": None}
    plain = [row | {"label": None} for row in TRAIN]
    now = snapshot({"/a": [row | out for row in plain[:30]] + plain[30:]})
    assert "lost 30 of its 100" in said(snapshot({"/a": plain}), now)


@pytest.mark.parametrize(("moved", "stops"), [(20, False), (90, True)])
def test_a_split_may_not_lose_most_of_its_size_to_another(moved, stops):
    now = snapshot({"/a": [row | {"split": "val"} for row in TRAIN[:moved]] + TRAIN[moved:] + VAL})
    assert said(snapshot({"/a": TRAIN + VAL}), now).startswith("The split train shrank from 100") == stops


def test_one_word_in_place_of_all_classes_is_a_loss_and_merging_some_is_not():
    def labelled(words):
        return snapshot({"/a": [row | {"label": words[n % len(words)]} for n, row in enumerate(TRAIN)]})

    assert "lost its 3 classes: every label is 'N/A'" in said(labelled("abc"), labelled(["N/A"]))
    assert said(labelled("abc"), labelled("abb")) == ""


def test_what_the_audit_avoids_is_guarded_too():
    before = snapshot({"/a": TRAIN}, avoid={"/x": rows("x", 9), "/y": rows("y", 4)})
    now = snapshot({"/a": TRAIN}, avoid={"/x": rows("x", 9), "/y": rows("y", 1)})
    assert "audit.avoid source /y lost 3 of its 4" in said(before, now)
    assert said(before, snapshot({"/a": TRAIN})) == ""


def test_a_version_without_its_table_is_compared_by_count():
    assert guard.losses_by_count({"folder (a)": 100}, snapshot({"/a": TRAIN[:95]})) == []
    assert guard.losses_by_count({"folder (a)": 100}, snapshot({"/a": failing(TRAIN[:20]) + TRAIN[20:]}))


@pytest.mark.parametrize(
    ("sources", "avoid", "expected"),
    [
        ({"/a": TRAIN, "/b": failing(VAL)}, {}, "The source /b: 5 of 5 images failed"),
        ({"/a": TRAIN}, {"/x": rows("x", 9), "/y": failing(rows("y", 2))}, "audit.avoid source /y: 2 of 2"),
        ({"/a": rows("f", 50, sha256=None, status="filtered") + failing(TRAIN[:3]) + VAL[:2]}, {}, "3 of 5"),
    ],
)
def test_max_failed_holds_for_each_source_among_what_was_tried(sources, avoid, expected):
    now = snapshot(sources, avoid)
    with pytest.raises(InputError, match=expected):
        guard.check_failures(now.samples, now.counts, Recipe(**now.recipe))
    guard.check_failures(now.samples, now.counts, Recipe(**now.recipe | {"max_failed": 1}))
