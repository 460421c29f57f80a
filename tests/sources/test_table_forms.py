"""Tables with a row for each box or label, a column for each class, no header, or stray marks."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.errors import InputError
from shardmill.recipe.sources import TableColumns
from shardmill.sources.detect.kinds import recognise
from shardmill.sources.detect.table_layout import table_reading
from shardmill.sources.files.disk import FolderTree
from shardmill.sources.tables.parsing import parse_table
from support.sources import rows, write_files

IMAGES = {name: name for name in ("a.jpg", "b.jpg", "c.jpg")}


@pytest.fixture
def table(list_, data):
    def list_table(content, previous=(), **options):
        write_files(data, IMAGES | {"t.csv": content})
        return list_({"kind": "table", "uri": data / "t.csv", **options}, previous=previous)

    return list_table


def boxes(listing):
    keys = dict(rows(listing, "id", "key"))
    return [(keys[one["id"]], one["label"], one["bbox"]) for one in listing.objects.to_pylist()]


BOXES = [("a.jpg", "car", [10, 4, 20, 8]), ("a.jpg", "bus", [30, 20, 10, 6]), ("b.jpg", "car", [2, 2, 4, 4])]
BOX_FORMS = {
    "corners": ("filename,class,xmin,ymin,xmax,ymax\n", "{key},{label},{x},{y},{right},{bottom}\n"),
    "sides in pairs": ("path,XMin,XMax,YMin,YMax,LabelName\n", "{key},{x},{right},{y},{bottom},{label}\n"),
    "size": ("image;x;y;w;h;label\n", "{key};{x},0;{y},0;{w};{h};{label}\n"),
    "prefixed": (
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,width,height\n",
        "{label},{x},{y},{w},{h},{key},64,48\n",
    ),
    "centre": ("path,x_center,y_center,width,height,label\n", "{key},{cx},{cy},{w},{h},{label}\n"),
    "one column": ("path,bbox,category\n", '{key},"[{x}, {y}, {w}, {h}]",{label}\n'),
    "no header": ("", "{key},{x},{y},{w},{h},{label}\n"),
    "json": ("", '{{"path": "{key}", "bbox": [{x}, {y}, {w}, {h}], "label": "{label}"}}\n'),
}


@pytest.mark.parametrize("form", BOX_FORMS)
def test_a_row_for_each_box(table, form):
    text, line = BOX_FORMS[form]
    for key, label, (x, y, w, h) in (BOXES[0], BOXES[2], BOXES[1]):
        sides = {"right": x + w, "bottom": y + h, "cx": x + w / 2, "cy": y + h / 2}
        text += line.format(key=key, label=label, x=x, y=y, w=w, h=h, **sides)
    listing = table(text)
    assert boxes(listing) == BOXES
    assert rows(listing, "label", "labels") == [(None, ["car", "bus"]), ("car", ["car"])]
    assert rows(listing, "id") == rows(table("path\na.jpg\nb.jpg"), "id")


def test_boxes_that_could_be_read_two_ways_are_refused_until_the_recipe_says(table):
    text = "a.jpg,1,2,30,40,car\na.jpg,3,4,30,40,bus\nb.jpg,,,,,\n"
    with pytest.raises(InputError, match="box_format: xyxy"):
        table(text)
    listing = table(text, box_format="xyxy")
    assert boxes(listing) == [("a.jpg", "car", [1, 2, 29, 38]), ("a.jpg", "bus", [3, 4, 27, 36])]
    assert rows(listing, "labels") == [["car", "bus"], []]


def test_a_bad_box_is_counted_and_an_image_with_no_good_one_fails(table):
    text = "path,x1,y1,x2,y2,by\na.jpg,9,9,1,1,me\na.jpg,.1,.2,.3,.4,you\nb.jpg,1,?,2,2,me\n"
    listing = table(text.replace("9,9", "1,1.2"))
    assert rows(listing, "reason", "user.by") == [
        (None, ["me", "you"]),
        ("none of its boxes can be used", ["me"]),
    ]
    assert boxes(listing) == [("a.jpg", "object", pytest.approx([0.1, 0.2, 0.2, 0.2]))]
    assert rows(listing, "drawn_width")[0] == 1 and ": 2, in a.jpg, b.jpg" in listing.notes[0]


def test_a_row_for_each_label(table):
    listing = table("path,label,split\na.jpg,sea,train\nb.jpg,sea,train\na.jpg,sky,train\na.jpg,sea,val\n")
    assert rows(listing, "key", "labels", "split") == [
        ("a.jpg", ["sea", "sky"], "train"),
        ("b.jpg", ["sea"], "train"),
        ("a.jpg", ["sea"], "val"),
    ]


def test_one_slip_does_not_make_a_table_multi_label(table):
    listing = table("url,label\n" + "".join(f"http://h/{n % 40},{n // 40}\n" for n in range(41)))
    assert set(rows(listing, "labels")) == {None} and len(listing.samples) == 41


def test_a_column_for_each_class(table):
    listing = table("filename, dog, cat, owl\na.jpg, 0, 1, 0\nb.jpg, 1.0, 0, 0\nc.jpg, 0, 0, 0\n")
    assert (rows(listing, "label"), listing.classes) == (["cat", "dog", None], ["dog", "cat", "owl"])
    assert rows(table("path,sea,sky\na.jpg,1,1\nb.jpg,-1,1\n"), "labels") == [["sea", "sky"], ["sky"]]
    assert rows(table("path,age,x,y\na.jpg,30,1,0\nb.jpg,41,0,1\n"), "label") == ["x", "y"]


def test_one_odd_row_does_not_cost_the_others_their_classes(table):
    listing = table("path,cat,dog\na.jpg,1,0\nb.jpg,0,1\nc.jpg,1,0\nTotal,2,1\n")
    assert rows(listing, "label") == ["cat", "dog", "cat", None]
    assert rows(listing, "reason")[3] == "a class's cell is not 0 or 1"


def test_a_number_that_could_be_read_two_ways_is_never_guessed(table):
    text = 'path,width,height,x,y,w,h\na.jpg,2.640,1.480,"1,300.5",1,2,3\na.jpg,2.640,1.480,"1,300",1,2,3\n'
    listing = table(text)
    assert boxes(listing) == [("a.jpg", "object", [1300.5, 1, 2, 3])] and "left out" in listing.notes[0]
    assert rows(listing, "drawn_width") == [None]


def test_flags_beside_other_columns_are_classes_only_if_named(table):
    text = "path,caption,nsfw,blurry\na.jpg,one,1,1\nb.jpg,two,0,1\n"
    assert table(text).classes == []
    assert rows(table(text, columns={"classes": ["Blurry"]}), "label") == ["blurry"] * 2


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg,key\nb.jpg,tabby cat\n",
        "My photos\nkey;a.jpg\ntabby cat;b.jpg\n",
        "a.jpg key\nb.jpg tabby cat\n",
        "# made by hand\na.jpg\tkey\t0.5\nb.jpg\ttabby cat\t0.25\n",
    ],
)
def test_no_header(table, text):
    assert rows(table(text), "key", "label") == [("a.jpg", "key"), ("b.jpg", "tabby cat")]


def test_no_header_with_captions_or_with_names_from_the_recipe(table):
    listing = table("a bus, at night\thttp://h/1\tval\nthe sea in a storm\thttp://h/2\ttrain\n")
    assert rows(listing, "captions", "split") == [
        (["a bus, at night"], "val"),
        (["the sea in a storm"], "train"),
    ]
    listing = table("a,red,cat\nb,tan,dog\n", header=["path", "colour", "label"])
    assert rows(listing, "status", "label", "user.colour") == [("kept", "cat", "red"), ("kept", "dog", "tan")]


@given(
    st.lists(
        st.sampled_from(["a bus", '"cut off', '8 x 10"', 'a "b" c', '"a" b', '"']), min_size=1, max_size=8
    ),
    st.sampled_from("\t,;"),
    st.sampled_from(["{}.jpg", "http://h/{}", "id{}"]),
    st.booleans(),
)
def test_a_stray_quote_mark_never_swallows_rows(captions, delimiter, name, caption_first):
    lines = [("path", "caption"), *((name.format(n), text) for n, text in enumerate(captions))]
    text = "".join(delimiter.join(cells[:: -1 if caption_first else 1]) + "\n" for cells in lines)
    found = parse_table(text.encode(), "t", TableColumns())
    assert list(zip(found["path"].to_pylist(), found["caption"].to_pylist(), strict=True)) == lines[1:]


def test_a_no_break_space_makes_no_new_class_and_moves_no_old_one(table):
    text = "path,label\na.jpg,sea\xa0lion\nb.jpg,\u200bsea lion\xa0\nc.jpg,cat\n"
    assert rows(table(text), "label") == ["sea lion", "sea lion", "cat"]
    assert table(text, previous=["sea\xa0lion", "cat"]).classes == ["sea lion", "cat"]
    both = ["sea\xa0lion", "sea lion", "cat"]
    assert table(text, previous=both).classes == both


@pytest.mark.parametrize("masks", ["Mask Path", "masks", "_gt.png"])
def test_masks(table, data, masks):
    write_files(data, dict.fromkeys(["masks/a.png", "masks/b.png", "a_gt.png", "b_gt.png"], "mask"))
    listing = table("path,mask_path\na.jpg,masks/a.png\nb.jpg,masks/b.png\nc.jpg,masks/c.png", masks=masks)
    expected = [f"{data}/{stem}_gt.png" if "_gt" in masks else f"{data}/masks/{stem}.png" for stem in "ab"]
    assert [mask["uri"] for mask in rows(listing, "mask_file")[:2]] == expected
    assert rows(listing, "reason")[2].endswith("is missing")


def test_splits_come_from_the_names_of_tables_or_of_their_images_folders(list_, data, table):
    tables = {"t/train.csv": "path\n../a.jpg", "t/dev.csv": "path\n../b.jpg", "t/submission.csv": "path\nc"}
    listing = list_({"kind": "table", "uri": write_files(data, IMAGES | tables) / "t"})
    assert rows(listing, "key", "split") == [("../b.jpg", "val"), ("../a.jpg", "train")]
    write_files(data, {"train/1.jpg": "x", "test/1.jpg": "y", "bus/1.jpg": "z"})
    assert rows(table("path\ntrain/1.jpg\ntest/1.jpg"), "split") == ["train", "test"]
    assert rows(table("path\ntrain/1.jpg\nbus/1.jpg"), "split") == ["train", "train"]


def reading(data, tables, images):
    tree = FolderTree(str(write_files(data, tables | dict.fromkeys(images, "x"))), "/no/store")
    return table_reading(tree, sorted(tables), images)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("id_code,grade\n0,1\n1,0\n2,1\n", {"columns": {"path": "id_code", "label": "grade"}}),
        ("target,age,pic\n1,9,0\n0,9,1\n1,8,2\n", {"columns": {"path": "pic", "label": "target"}}),
        ("0,cat\n1,dog\n2,cat\n", {"header": ["path", "column_2"], "columns": {"label": "column_2"}}),
        (
            "Id,Target\n0,16 0\n1,7\n2,0\n",
            {"columns": {"path": "Id", "label": "Target"}, "label_separator": " "},
        ),
    ],
)
def test_a_competition(data, text, options):
    images = [f"{folder}_images/{number}.png" for folder in ("test", "train") for number in range(3)]
    sources, used, count = reading(data, {"train.csv": text, "sample_submission.csv": text}, images)
    assert sources == [
        {"kind": "table", "uri": "train.csv", "root": "train_images", "split": "train"} | options,
        {"kind": "folder", "uri": "test_images", "split": "test"},
    ]
    assert (used, count) == (["train.csv", "sample_submission.csv"], 6)


def test_a_test_table_gets_no_labels_of_its_own(list_, data):
    images = dict.fromkeys((f"images/{name}.jpg" for name in ("a", "b", "c", "d")), "x")
    train = {"train.csv": "image,age,target\na,3,cat\nb,4,dog\n"}
    tests = {"test.csv": "image,age\nc,3\nd,3\n", "sample_submission.csv": "image,label\nc,cat\nd,cat\n"}
    for name, text in [*tests.items(), ("test.txt", "image_id\nc\nd\n")]:
        listing = list_(*recognise(str(write_files(data / name[:-2], images | train | {name: text}))))
        assert rows(listing, "split", "label") == [("train", "cat"), ("train", "dog"), *[("test", None)] * 2]


def test_a_column_of_masks_is_recognised(data):
    images = [f"{folder}/{number}.png" for folder in ("img", "seg") for number in range(2)]
    sources, _, count = reading(
        data, {"t.csv": "image,mask\nimg/0.png,seg/0.png\nimg/1.png,seg/1.png"}, images
    )
    assert (sources, count) == ([{"kind": "table", "uri": "t.csv", "root": "", "masks": "mask"}], 4)


def test_a_list_of_credits_is_no_annotation(data):
    credits = "\n".join(json.dumps({"file": name, "author": "Ann", "licence": "cc0"}) for name in IMAGES)
    assert reading(data, {"credits.jsonl": credits}, list(IMAGES)) is None


def test_objects_in_a_form_that_is_not_read_are_no_captions(data):
    records = [
        {"image": name, "annotations": [{"label": "a big cat", "x": n}]} for n, name in enumerate(IMAGES)
    ]
    assert reading(data, {"train.json": json.dumps(records)}, list(IMAGES)) is None
