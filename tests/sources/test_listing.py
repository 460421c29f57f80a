import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.errors import InputError
from shardmill.samples.schema import LISTED, OBJECTS, sample_ids
from shardmill.sources.splits import carve
from support.sources import coco_document, coco_source, rows, write_files


def folder(root, *names, **options):
    return {"kind": "folder", "uri": write_files(root, dict.fromkeys(names, "x")), **options}


def table(path, text, **options):
    path.write_text(text)
    return {"kind": "table", "uri": path, **options}


def test_the_usual_sources_need_no_name(list_, data):
    listing = list_(
        folder(data / "train", "cat/1.jpg", split="train"),
        folder(data / "val", "cat/1.jpg", split="Valid"),
        table(data / "train/more.csv", "path,label\ncat/1.jpg,ant\n"),
    )
    assert len(set(rows(listing, "id"))) == 3
    assert (listing.samples.schema, listing.objects.schema) == (LISTED, OBJECTS)
    assert rows(listing, "split") == ["train", "val", "train"]
    assert listing.counts == {"folder/train": 1, "folder/val": 1, "table": 1}
    assert listing.classes == ["ant", "cat"]


def test_two_samples_with_one_id_are_both_named(list_, data):
    one, other = folder(data / "a", "cat/0.jpg", "cat/1.jpg"), folder(data / "b", "cat/1.jpg")
    with pytest.raises(
        InputError, match=r"a/cat/1.jpg \(sources.0\) and .*b/cat/1.jpg \(sources.1\).*`name`"
    ):
        list_(one, other)
    assert len(set(rows(list_(one, other | {"name": "b"}), "id"))) == 3


@pytest.mark.parametrize(
    ("listed", "previous", "classes", "new"),
    [
        (None, [], ["a", "b", "c"], None),
        (["c", "unused", "a", "b"], [], ["c", "unused", "a", "b"], None),
        (["c", "b"], [], ["c", "b", "a"], "a"),
        (None, ["gone", "c", "b"], ["gone", "c", "b", "a"], "a"),
        (["c", "b"], ["c", "b", "a"], ["c", "b", "a"], None),
    ],
)
def test_a_class_keeps_its_index(list_, data, listed, previous, classes, new):
    listing = list_(folder(data, "b/1.jpg", "a/1.jpg", "c/1.jpg"), classes=listed, previous=previous)
    assert listing.classes == classes
    added = [note for note in listing.notes if "new class" in note]
    assert added == ([f"Added 1 new class at the end of the class list: {new}."] if new else [])


def test_a_list_that_would_renumber_is_refused(list_, data):
    with pytest.raises(InputError, match=r"'b' at index 0.*\(a, b\).*new name"):
        list_(folder(data, "a/1.jpg"), classes=["b", "a"], previous=["a", "b"])


def test_numbered_classes_come_before_sorted_ones(list_, data):
    listing = list_(folder(data / "f", "ant/1.jpg", "cat/1.jpg"), coco_source(data / "c"))
    assert listing.classes == ["dog", "cat", "ant"]


def test_the_recipe_names_classes_that_are_only_numbers(list_, data):
    source = table(data / "t.csv", "url,label\nhttp://h/1,10\nhttp://h/2,2\n")
    assert list_(source).classes == ["2", "10"]
    named = list_(source, classes=list("abcdefghijk"))
    assert (rows(named, "label"), named.classes) == (["k", "c"], list("abcdefghijk"))


def test_categories_of_two_sources_never_share_an_id(list_, data):
    other = coco_document(first_id=7)
    other["categories"][0]["name"] = "wolf"
    listing = list_(coco_source(data / "a"), coco_source(data / "b", other))
    assert [(record["id"], record["name"]) for record in listing.categories] == [
        (18, "dog"),
        (3, "cat"),
        (19, "wolf"),
    ]


def test_splits_are_spelled_one_way_and_a_bad_one_fails_its_row(list_, data):
    words = ["TRAIN", " Validation.", "restval", "", "../up", "avoid"]
    source = table(
        data / "t.csv", "url,split\n" + "".join(f"http://h/{word},{word}\n" for word in words), split="test"
    )
    listing = list_(source)
    assert rows(listing, "split", "status") == [
        *[(split, "kept") for split in ("train", "val", "train", "test")],
        *[("test", "failed")] * 2,
    ]
    assert rows(listing, "source_split")[2] == "restval"
    with pytest.raises(InputError, match="names the split 'a/b'"):
        list_(source | {"split": "a/b"})


def test_only_lists_some_of_a_sources_splits(list_, data):
    source = folder(data, "train/a/1.jpg", "test/b/1.jpg")
    assert rows(list_(source | {"only": ["test"]}), "key") == ["test/b/1.jpg"]
    with pytest.raises(InputError, match="no split val, only train, test"):
        list_(source | {"only": ["val"]})


def test_groups_stay_together_and_other_splits_stay_whole(list_, data):
    lines = "".join(f"http://h/{row},{row // 4},{'test' if row < 40 else 'train'}\n" for row in range(2040))
    listing = list_(
        table(data / "t.csv", "url,sku,split\n" + lines, columns={"group": "sku"}), splits={"valid": 0.2}
    )
    pairs = set(rows(listing, "group", "split"))
    assert len(pairs) == 510
    assert rows(listing, "split")[:40] == ["test"] * 40
    assert 70 < sum(split == "val" for _, split in pairs) < 130


@given(st.integers(1, 300), st.integers(0, 5), st.floats(0.05, 0.45), st.floats(0.05, 0.45))
def test_a_sample_never_moves_when_data_or_a_split_is_added(count, seed, val, test):
    def carved(count, shares):
        columns = {"id": sample_ids("s", map(str, range(count))), "group": pa.nulls(count, pa.string())}
        return carve(pa.table(columns | {"split": ["train"] * count}), shares, seed).to_pylist()

    both = carved(400, {"val": val, "test": test})
    assert set(both) == {"train", "val", "test"}
    assert carved(count, {"test": test, "val": val}) == both[:count]
    for name, share in (("val", val), ("test", test)):
        assert carved(400, {name: share}) == [split if split == name else "train" for split in both]


def test_avoided_sources_bring_only_their_images(list_, data):
    source = folder(data / "f", "cat/1.jpg")
    listing = list_(source, audit={"avoid": [source, source, coco_source(data / "c")]}, splits={"val": 0.01})
    assert rows(listing, "split", "label", "labels")[1:] == [("avoid", None, None)] * 5
    assert len(set(rows(listing, "id"))) == 6
    assert (listing.classes, len(listing.objects), listing.counts) == (["cat"], 0, {"folder": 1})


def test_a_column_of_two_types_becomes_text(list_, data):
    one = table(data / "a.jsonl", '{"url": "http://h/1", "size": 7}')
    other = table(data / "b.csv", "url,size\nhttp://h/2,large\n")
    assert rows(list_(one, other), "user.size") == ["7", "large"]


def test_classes_that_look_alike_are_pointed_out(list_, data):
    labels = ["dog", "DOG", "dog.", "cat", "\uff43at", "eel"]
    (data / "t.csv").write_text("\n".join(["path,label", *(f"a.jpg,{name}" for name in labels)]), "utf-8")
    listing = list_({"kind": "table", "uri": data / "t.csv"})
    (note,) = (note for note in listing.notes if "look alike" in note)
    assert note.endswith("'DOG' and 'dog' and 'dog.', 'cat' and '\uff43at'.") and len(listing.classes) == 6
