"""What the audit must not lose: evaluation samples, annotations, and most of a split."""

import pyarrow as pa
import pytest

from shardmill.audit import audit, check_losses, count_losses
from shardmill.errors import InputError
from shardmill.recipe.audit import Audit
from shardmill.samples import schema
from support.copies import PHOTO, STRANGERS, audited, smaller, statuses
from support.curation import pictured, table


@pytest.mark.parametrize(
    ("options", "carved", "status"),
    [
        ({}, [], "kept"),
        ({}, ["val"], "duplicate"),
        ({"apply_to": ["val"]}, [], "duplicate"),
        ({"apply_to": ["train"]}, ["val"], "kept"),
    ],
)
def test_drop_acts_only_in_apply_to(options, carved, status):
    rows = audited([STRANGERS[0], PHOTO, PHOTO], options, carved=carved, split=["train", "val", "val"])
    assert statuses(rows) == ["kept", "kept", status]
    assert (rows[2]["flags"], rows[2]["duplicate_of"]) == (["duplicate"], rows[1]["id"])


def test_a_leak_leaves_the_copy_that_evaluates():
    splits = ["train", "val", "test"]
    rows = audited([PHOTO] * 3, carved=["val"], split=splits)
    assert statuses(rows) == ["leak", "leak", "kept"]
    assert [row["duplicate_of"] for row in rows[:2]] == [rows[2]["id"]] * 2
    assert statuses(audited([PHOTO] * 3, {"apply_to": splits}, split=splits)) == ["leak", "leak", "kept"]
    assert statuses(audited([PHOTO] * 3, {"apply_to": []}, split=splits)) == ["kept"] * 3


@pytest.mark.parametrize(
    ("split", "carved", "expected"),
    [
        ("unlabeled", [], ["kept", "kept"]),
        ("val", ["val"], ["kept", "leak"]),
        ("train", [], ["kept", "duplicate"]),
        ("test", [], ["leak", "kept"]),
    ],
)
def test_only_an_evaluation_split_costs_a_labelled_image_its_place(split, carved, expected):
    rows = audited([smaller(PHOTO), PHOTO], carved=carved, split=["train", split], label=["a", None])
    assert statuses(rows) == expected
    assert bool(rows[0]["flags"]) == (split == "test")


def test_a_misspelt_split_is_named():
    (note,) = audit(table(2), None, Audit(apply_to=["trian"])).notes
    assert "'trian'" in note


def test_the_copy_that_stays_gets_every_caption_once_with_its_tokens():
    small = smaller(PHOTO)
    columns = {
        "captions": [["one"], None, ["one", "two"], ["three"]],
        "tokens": [[["1"]], None, [["1"], ["2"]], None],
    }
    rows = audited([small, PHOTO, small, small], **columns)
    assert statuses(rows) == ["duplicate", "kept", "duplicate", "duplicate"]
    assert (rows[1]["captions"], rows[1]["tokens"]) == (["one", "two", "three"], [["1"], ["2"], None])
    for unmerged in (
        audited([small, PHOTO], {"duplicates": "flag"}, captions=[["one"], None]),
        audited([small, PHOTO], captions=[["one"], None], split=["train", "test"]),
    ):
        assert unmerged[1]["captions"] is None


LEFT, RIGHT = (10, 10, 20, 20), (40, 30, 20, 20)


@pytest.mark.parametrize(
    ("large", "small", "expected"),
    [
        ([], [LEFT], ["duplicate", "kept"]),
        ([LEFT], [LEFT], ["kept", "duplicate"]),
        ([LEFT], [LEFT, RIGHT], ["duplicate", "kept"]),
        ([LEFT], [RIGHT], ["kept", "kept"]),
    ],
)
def test_a_copy_goes_only_for_one_that_has_its_objects(large, small, expected):
    ids = table(2)["id"].to_pylist()
    marked = [(ids[0], [2.0 * value for value in box]) for box in large] + [(ids[1], box) for box in small]
    objects = pa.Table.from_pylist([{"id": id, "label": "cat", "bbox": box} for id, box in marked])
    rows = audited([PHOTO, smaller(PHOTO)], objects=schema.conform(objects, schema.OBJECTS))
    assert statuses(rows) == expected
    assert ("other objects" in (rows[0]["reason"] or "")) == (expected == ["kept", "kept"])


def losses(pictures, **columns):
    samples, evidence = pictured(pictures, **columns)
    return count_losses(samples, audit(samples, evidence, Audit()).samples)


def test_dropping_most_of_a_split_names_the_check_and_the_settings():
    found = losses([PHOTO, smaller(PHOTO), PHOTO.resize((120, 90))])
    with pytest.raises(InputError, match=r"2 of the 3 .* train .*audit.duplicates=flag.*max_dropped=1"):
        check_losses(found, 0.5)
    check_losses(found, 0.7)


def test_identical_files_are_no_loss_unless_they_empty_a_split():
    check_losses(losses([PHOTO] * 9), 0)
    check_losses(losses([*STRANGERS[:4], *STRANGERS[:3]], split=["train"] * 4 + ["test"] * 3), 0)
    with pytest.raises(InputError, match=r"train empty .*audit.leaks=flag"):
        check_losses(losses([PHOTO] * 2, split=["train", "test"]), 1)
