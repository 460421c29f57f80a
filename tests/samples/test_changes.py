import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.samples.changes import compare
from shardmill.samples.schema import OBJECTS, from_published, published_table
from support.reports import sample_table

ROWS = st.dictionaries(
    st.sampled_from("abcdef"),
    st.fixed_dictionaries(
        {
            "status": st.sampled_from(["kept", "kept", "duplicate"]),
            "label": st.sampled_from(["cat", "dog", None]),
            "split": st.sampled_from(["train", "val"]),
            "sha256": st.sampled_from(["1", "2"]),
        }
    ),
)


def table(rows):
    return sample_table([row | {"id": id} for id, row in rows.items()])


@given(ROWS, ROWS)
def test_changes_agree_with_a_comparison_by_hand(old, new):
    was, now = ({id for id, row in rows.items() if row["status"] == "kept"} for rows in (old, new))
    changes = compare(table(old), table(new))

    def found(rows, column):
        return dict(zip(rows["id"].to_pylist(), rows[column].to_pylist(), strict=True))

    assert found(changes.added, "old_status") == {id: old.get(id, {}).get("status") for id in now - was}
    assert found(changes.removed, "status") == {id: new.get(id, {}).get("status") for id in was - now}
    for rows, name in ((changes.relabeled, "label"), (changes.moved, "split"), (changes.changed, "sha256")):
        differing = [id for id in was & now if old[id][name] != new[id][name]]
        assert found(rows, f"old_{name}") == {id: old[id][name] for id in differing}
        assert found(rows, name) == {id: new[id][name] for id in differing}


def test_a_change_among_several_labels_is_a_relabelling():
    old, new = (table({"a": {"label": None, "labels": labels}}) for labels in (["cat"], ["cat", "dog"]))
    (row,) = compare(old, new).relabeled.to_pylist()
    assert (row["old_label"], row["label"]) == ("cat", "cat, dog")


def test_captions_change_by_their_text_and_order():
    old = sample_table([{"captions": ["a", "b"]}] * 3 + [{"captions": None}] * 2)
    new = sample_table([{"captions": one} for one in (["a", "b"], ["b", "a"], ["ab"], [], ["c"])])
    assert compare(old, new).captions["id"].to_pylist() == ["s1", "s2", "s4"]


def test_objects_change_by_what_they_are_and_not_by_their_ids_or_order():
    def objects(*rows):
        box = {"label": "cat", "bbox": [0, 0, 4, 4], "polygons": [[1, 2], [3, 4]]}
        return pa.Table.from_pylist([box | {"object_id": n} | row for n, row in enumerate(rows)], OBJECTS)

    same = [{"id": "s0"}, {"id": "s0", "label": "dog"}]
    old = objects(*same, {"id": "s1"}, {"id": "s2"}, {"id": "s3"})
    new = objects({"id": "s1", "bbox": [0, 0, 4, 5]}, {"id": "s2", "polygons": [[1, 2, 3, 4]]}, *same[::-1])
    samples = sample_table([{}] * 5)
    found = compare(samples, samples, (old, new)).objects
    assert found.select(["id", "objects"]).to_pydict() == {"id": ["s1", "s2", "s3"], "objects": [1, 1, 0]}
    assert len(compare(samples, samples, (None, new)).objects) == 3


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ([1.5, float("nan"), None], [1.5, float("nan"), 0.0], (None, "0")),
        (["1", "2", "3"], [1, 2, 4], ("3", "4")),
        ([[1], None, [2]], [[1], None, [2, 3]], ("[2]", "[2, 3]")),
        ([{"a": 1}, None, {"a": 1}], [{"a": 1}, None, {"a": 2}], ('{"a": 1}', '{"a": 2}')),
        ([None, None, None], [None, None, True], (None, "true")),
    ],
)
def test_a_changed_value_is_named_with_its_column(old, new, said):
    old, new = (sample_table([{"user.x": value} for value in values]) for values in (old, new))
    (row,) = compare(old, new).columns.to_pylist()
    assert (row["id"], row["column"], row["old_value"], row["value"]) == ("s2", "x", *said)


def test_a_users_cluster_column_of_the_first_release_is_the_same_column_today():
    today = published_table(sample_table([{"user.cluster": "a", "cluster": 3}, {"user.cluster": "b"}]))
    first = today.drop_columns(["decision", "cluster", "user_cluster"]).append_column("cluster", [["a", "c"]])
    assert (today["user_cluster"].to_pylist(), today["cluster"].to_pylist()) == (["a", "b"], [3, None])
    (row,) = compare(from_published(first), from_published(today)).columns.to_pylist()
    assert (row["column"], row["old_value"], row["value"]) == ("user_cluster", "c", "b")
