from hypothesis import given
from hypothesis import strategies as st

from shardmill.samples.changes import COMPARED_COLUMNS, compare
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
    return sample_table([row | {"id": id} for id, row in rows.items()]).select(COMPARED_COLUMNS)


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
