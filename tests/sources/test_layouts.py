"""Datasets as people have them come back whole, or are refused with the recipe line that settles it."""

import json
import re
from collections import Counter, defaultdict

import pytest
import yaml

from shardmill.errors import InputError
from shardmill.preflight.recipes import load_recipe
from shardmill.sources import recognise
from shardmill.sources.summary import describe
from shardmill.store.objects import Store
from support.layouts import MASK, PHOTO, Planting, Sample
from support.sources import coco_document, listed, rows, tar_bytes, voc_files, voc_xml, write_files

BOX = [("cat", (5, 5, 20, 20), False)]


@pytest.fixture
def read(data, store):
    """The listing of what is recognised in these files. A name alone is a photo."""

    def read(*photos, files=None, **recipe):
        write_files(data, dict.fromkeys(photos, PHOTO) | (files or {}))
        return listed(store, *recognise(str(data), Store(str(store))), **recipe)

    return read


def refusal(read, *photos, files=None):
    """The message, and the lists of sources that it offers."""
    with pytest.raises(InputError, match="no one clear reading") as caught:
        read(*photos, files=files)
    message = str(caught.value)
    return message, [yaml.safe_load(line) for line in re.findall(r"sources: (.*?)(?:; or |$)", message)]


def samples_of(listing):
    boxes = defaultdict(list)
    frames = dict(rows(listing, "id", "drawn_width"))
    for one in listing.objects.to_pylist():
        scale = (64, 48) * 2 if frames[one["id"]] == 1 else (1,) * 4
        boxes[one["id"]].append(
            (one["label"], *(round(a * b) for a, b in zip(one["bbox"], scale, strict=True)))
        )

    def ending(location):
        with open(location["uri"], "rb") as file:
            return file.read()[-11:]

    return Counter(
        Sample(
            ending(row),
            row["split"],
            row["label"],
            row["captions"] and " ".join(row["captions"]),
            tuple(boxes[row["id"]]),
            row.get("mask_file") and ending(row["mask_file"]),
        )
        for row in listing.samples.to_pylist()
        if row["status"] == "kept"
    )


@pytest.mark.parametrize("seed", range(40))
def test_a_planted_dataset_comes_back_whole(read, seed):
    plant = Planting(seed)
    assert samples_of(read(files=plant.files)) == Counter(plant.samples)


@pytest.mark.parametrize("seed", range(100, 120))
def test_stray_annotations_give_a_refusal_or_the_dataset_and_never_another(read, seed):
    plant = Planting(seed)
    photos = [path for path in plant.files if path.endswith(".jpg")]
    stem = plant.random.choice(photos).rpartition("/")[2].removesuffix(".jpg")
    strays = [
        {f"old/{stem}.xml": "<points/>"},
        {f"points/{stem}.mat": "x"},
        {"old.json": json.dumps({"files": {path: [1, 2, 3, 4] for path in photos}})},
    ]
    stray = plant.random.choice(strays)
    try:
        listing = read(files=plant.files | stray)
    except InputError as error:
        message = str(error)
    else:
        message = None
        assert samples_of(listing) == Counter(plant.samples)
    assert message is None or "no one clear reading" in message


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("train/cat eval/cat", [("train", "cat"), ("val", "cat")]),
        ("train/cat dev/cat eval/cat", [("train", "cat"), ("val", "cat"), ("eval", "cat")]),
        ("train/cat test1", [("train", "cat"), ("test", None)]),
        ("train/cat extra/cat unlabeled", [("train", "cat"), ("extra", "cat"), ("unlabeled", None)]),
        ("a/train/good a/test/bad b/train/good", [("test", "a"), ("train", "a"), ("train", "b")]),
        ("part1/train/cat part2/x/val/cat", [("train", "cat"), ("val", "cat")]),
        ("train/train/cat train/val/cat test/cat", [("train", "cat"), ("val", "cat"), ("test", "cat")]),
        ("trainA trainB testA", [("train", "A"), ("train", "B"), ("test", "A")]),
        (
            "cats_train cats_test dogs_train dogs_test",
            [(s, c) for s in ("train", "test") for c in ("cats", "dogs")],
        ),
        (
            "a/train/cat a/train/dog b/val/cat b/val/dog b/train/cat b/train/dog",
            [("train", "cat"), ("train", "dog")] * 2 + [("val", "cat"), ("val", "dog")],
        ),
        ("toys/train animals/cat", [("train", "animals"), ("train", "toys")]),
        ("train/bus train/train val/bus", [("train", "bus"), ("train", "train"), ("val", "bus")]),
        ("bus car extra train van", [("train", name) for name in ("bus", "car", "extra", "train", "van")]),
        ("00000 00001", [("train", "00000"), ("train", "00001")]),
        ("mask no_mask", [("train", "mask"), ("train", "no_mask")]),
    ],
)
def test_splits_and_classes_at_any_depth(read, folders, expected):
    assert rows(read(*(f"{folder}/1.jpg" for folder in folders.split())), "split", "label") == expected


def test_splits_in_the_names_of_all_files(read):
    assert rows(read("test_1.jpg", "train_1.jpg"), "split") == ["test", "train"]


def test_what_has_no_split_is_left_out_unless_the_source_names_one(read, list_, data):
    listing = read("train/cat/1.jpg", "val/cat/1.jpg", "spare/1.jpg", "cover.jpg", splits={"test": 0.01})
    assert rows(listing, "status", "reason")[2:] == [("filtered", "Its source assigns it to no split.")] * 2
    assert (
        describe(listing, ["folder"])
        == "a folder source: 4 images (1 train, 1 val, 2 left out), 1 class (cat)"
    )
    assert set(rows(list_({"kind": "folder", "uri": data, "split": "train"}), "status")) == {"kept"}


def test_a_table_without_a_split_column_follows_the_folders_of_its_paths(list_, data):
    write_files(data, {"t.csv": "path\ntrain/1.jpg\ntest/1.jpg", "train/1.jpg": "x", "test/1.jpg": "x"})
    assert rows(list_({"kind": "table", "uri": data / "t.csv"}), "split") == ["train", "test"]


def test_images_beside_those_of_a_table_are_counted(list_, data):
    write_files(data, {"t.csv": "path\n1.jpg", "1.jpg": "x", "2.jpg": "x"})
    note = f"Left out 1 image that no table or annotation file lists, such as {data}/2.jpg."
    assert note in list_({"kind": "table", "uri": data / "t.csv"}).notes


def test_a_table_of_some_images_labels_those(read):
    listing = read(*(f"images/a{n}.jpg" for n in range(4)), files={"t.csv": "image,target\na0,cat\na1,dog"})
    assert rows(listing, "label") == ["cat", "dog", None, None]


def test_test_among_classes_is_for_the_user_to_settle(read, list_):
    _, (as_class, as_split) = refusal(read, "cat/1.jpg", "dog/1.jpg", "test/1.jpg")
    assert list_(*as_class).classes == ["cat", "dog", "test"]
    assert sorted(rows(list_(*as_split), "split", "label"), key=str) == [
        ("test", None),
        ("train", "cat"),
        ("train", "dog"),
    ]


@pytest.mark.parametrize("other", ["test", "rps-test-set", "held_test"])
def test_a_test_set_beside_a_folder_of_classes_never_joins_train(read, list_, other):
    _, (_, as_splits) = refusal(read, *(f"{top}/{own}/1.jpg" for top in ("rps", other) for own in "ab"))
    assert set(rows(list_(*as_splits), "split", "label")) == {(s, c) for s in ("train", "test") for c in "ab"}


@pytest.mark.parametrize(
    "folders",
    [
        "beaker test_tube",
        "test_tube tube",
        "bullet bullet_train",
        "board dev_board",
        "extra_large large small",
        "train/crash train/crash_test val/crash val/crash_test",
        "bullet_train/front bullet_train/side bus/front bus/side",
        "covid_test/no covid_test/yes flu_test/no flu_test/yes",
    ],
)
def test_a_class_may_have_a_split_in_its_name(read, folders):
    listing = read(*(f"{folder}/1.jpg" for folder in folders.split()))
    classes = [folder.removeprefix("train/").removeprefix("val/").split("/")[0] for folder in folders.split()]
    assert rows(listing, "label") == classes


def test_a_folder_named_as_another_but_for_a_split_may_be_one(read):
    assert "pets_val may be a class or a split" in refusal(read, "pets/1.jpg", "pets_val/2.jpg")[0]


def test_two_kinds_of_annotation_stop_recognition_and_each_offer_lists(read, list_):
    files = {f"xml/000{n}.xml": voc_xml("", BOX) for n in (1, 2)} | {
        "coco.json": json.dumps(coco_document(2))
    }
    message, offers = refusal(read, "img/0001.jpg", "img/0002.jpg", files=files)
    assert "2 annotation files unused: xml/0001.xml, xml/0002.xml" in message
    assert [len(list_(*sources).objects) for sources in offers] == [3, 2]


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "Car 0.0 0 1.5 10 10 40 40 1 2 3"},
        {"a.json": '{"shapes": [{"label": "cat", "points": [[1, 2], [3, 4]]}]}'},
        {"points/a.mat": "x"},
        {"via.json": '{"a.jpg1": {"filename": "a.jpg"}, "b.jpg1": {"filename": "b.jpg"}}'},
        {"cvat.xml": '<annotations><image name="a.jpg"/><image name="b.jpg"/></annotations>'},
    ],
    ids=lambda files: next(iter(files)),
)
def test_annotations_that_nothing_reads_stop_recognition_but_not_a_named_kind(read, list_, files):
    message, (sources, *_) = refusal(read, "a.jpg", "b.jpg", files=files)
    listing = list_(*sources)
    assert next(iter(files)) in message
    assert rows(listing, "captions") == [None, None]
    assert "Skipped 1 file" in listing.notes[0]


def test_pictures_in_pairs_are_not_two_classes(read):
    message, _ = refusal(read, "images/1.jpg", "images/2.jpg", "depth/1.jpg", "depth/2.jpg")
    assert "depth/1.jpg, depth/2.jpg may be masks" in message


def test_masks_with_an_unknown_ending_are_no_samples(read, list_):
    masks = {f"eye_{n}L_1stHO.png": MASK for n in range(3)}
    _, (_, sources) = refusal(read, *(f"eye_{n}L.jpg" for n in range(3)), files=masks)
    assert [bool(mask) for mask in rows(list_(*sources), "mask_file")] == [True] * 3


def test_a_stray_picture_does_not_turn_masks_into_samples(read):
    stems = [f"{label}/{n}" for label in ("crack", "fray") for n in range(4)]
    listing = read("cover.png", *(f"{stem}.jpg" for stem in stems), files={f"{s}.png": MASK for s in stems})
    assert [bool(mask) for mask in rows(listing, "mask_file")] == [True] * 8


def test_masks_of_only_some_folders(read):
    masks = {f"{thing}/ground_truth/bent/0_mask.png": MASK for thing in "ab"}
    listing = read(
        *(f"{thing}/{kind}/0.png" for thing in "ab" for kind in ("train/good", "test/bent")), files=masks
    )
    assert [(split, bool(mask)) for split, mask in rows(listing, "split", "mask_file")] == [
        ("test", True),
        ("train", False),
    ] * 2


def test_numbered_folders_with_captions_are_no_classes(read):
    files = {
        "000/1.txt": "one\r\n",
        "001/2.json": '{"caption": "two", "url": "http://h/2"}',
        "000/1.json": "{",
    }
    listing = read("000/1.jpg", "001/2.jpg", files=files)
    assert rows(listing, "label", "captions", "user.url") == [
        (None, ["one"], None),
        (None, ["two"], "http://h/2"),
    ]
    assert any("not valid JSON: 1" in note for note in listing.notes)


def test_an_edited_caption_is_read_again(read):
    read("1.jpg", files={"1.txt": "old"})
    assert rows(read(files={"1.txt": "newer"}), "captions") == [["newer"]]


def test_lists_give_class_folders_their_splits(read):
    files = {"meta/train.txt": "cat/a1\ndog/a2\n", "meta/test.txt": "cat/a3\ndog/a4\n"}
    listing = read(
        "images/cat/a1.jpg", "images/dog/a2.jpg", "images/cat/a3.jpg", "images/dog/a4.jpg", files=files
    )
    assert rows(listing, "split", "label") == [
        ("train", "cat"),
        ("test", "cat"),
        ("train", "dog"),
        ("test", "dog"),
    ]


def test_a_table_that_contradicts_the_class_folders_stops_recognition(read):
    message, _ = refusal(
        read, "cat/1.jpg", "dog/2.jpg", files={"t.csv": "path,label\ncat/1.jpg,cat\ndog/2.jpg,cat"}
    )
    assert "t.csv and the class folders give some images different labels" in message


def test_an_empty_class_folder_is_named(read, data):
    (data / "train/dog").mkdir(parents=True)
    listing = read("train/cat/1.jpg", "val/cat/1.jpg", files={"val/fox/clip.mp4": "x"})
    assert any(note.endswith("hold no image: train/dog, val/fox.") for note in listing.notes)


def test_voc_leaves_out_what_no_list_names_and_keeps_its_masks(read):
    files = {
        "Annotations/d.xml": voc_xml("d.jpg", [("fox", (1, 1, 9, 9), False)]),
        "ImageSets/Main/trainval.txt": "a\nb\nc",
    }
    files |= {"SegmentationClass/a.png": MASK, "SegmentationObject/a.png": MASK}
    listing = read("JPEGImages/d.jpg", files=voc_files() | files)
    assert rows(listing, "split", "status")[1:] == [
        ("val", "kept"),
        ("train", "kept"),
        ("unassigned", "filtered"),
    ]
    assert (listing.classes, [bool(mask) for mask in rows(listing, "mask_file")]) == (
        ["cat", "dog"],
        [True, False, False, False],
    )


def test_class_folders_label_the_images_that_have_no_xml(read):
    listing = read(
        "Data/cat/1.jpg", "Data/cat/2.jpg", "Data/dog/3.jpg", files={"Boxes/cat/1.xml": voc_xml("1", BOX)}
    )
    assert (rows(listing, "label"), len(listing.objects)) == (["cat", "cat", "dog"], 1)


def test_coco_without_boxes_labels_whole_pictures_and_counts_the_rest(read):
    document = coco_document(2)
    document["annotations"] = [
        {"image_id": 1, "category_id": 3},
        {"image_id": 2, "category_id": 18, "bbox": []},
    ]
    listing = read("0001.jpg", "0002.jpg", "0003.jpg", files={"a.json": json.dumps(document)})
    assert (rows(listing, "label"), len(listing.objects)) == (["cat", "dog"], 0)
    assert any(note.startswith("Left out 1 image") and "0003.jpg" in note for note in listing.notes)


def test_coco_never_takes_one_of_two_images_of_a_name(list_, data):
    document = coco_document(2)
    for image in document["images"]:
        image["file_name"] = f"/upload/{image['file_name']}"
    write_files(
        data,
        dict.fromkeys(["a/0001.jpg", "b/0001.jpg", "b/0002.jpg"], "x") | {"c.json": json.dumps(document)},
    )
    assert rows(list_({"kind": "coco", "uri": data, "annotations": data / "c.json"}), "status") == [
        "failed",
        "kept",
    ]


def test_a_tar_with_two_pictures_a_sample_counts_the_second(read):
    listing = read(files={"0.tar": tar_bytes({"s.left.png": "l", "s.right.png": "r", "s.cls": "1"})})
    assert rows(listing, "label") == ["1"]
    assert "Left out 1 member" in listing.notes[0]


def test_a_tar_keeps_the_masks_of_its_samples(read):
    listing = read(
        files={"0.tar": tar_bytes({"a.mask.png": "mask", "a.png": "a", "a.cls": "0", "b.png": "b"})}
    )
    assert [mask and mask["length"] for mask in rows(listing, "mask_file")] == [4, None]
    assert rows(listing, "length") == [1, 1]


def test_a_yolo_description_is_no_recipe(data):
    write_files(data, {"data.yaml": "train: images\nnames: [cat]", "images/1.jpg": PHOTO})
    assert [source.kind for source in load_recipe(data / "data.yaml", store=data / "store").sources] == [
        "yolo"
    ]


@pytest.mark.parametrize(
    "photos",
    [["a/0001.jpg", "b/0001.jpg"], ["other.jpg"], ["0001.jpg", "b.jpg", "c.jpg", "d.jpg"]],
    ids=["twice", "none", "few"],
)
def test_a_coco_file_that_fits_badly_stops_recognition(read, photos):
    assert "c.json" in refusal(read, *photos, files={"c.json": json.dumps(coco_document(1))})[0]


def test_folders_beside_a_coco_dataset_are_splits_or_left_out(read):
    photos = "train/0001.jpg", "train/0002.jpg", "test/9.jpg", "spare/8.jpg"
    listing = read(*photos, files={"train.json": json.dumps(coco_document(2))})
    assert rows(listing, "split", "status")[1:] == [
        ("train", "kept"),
        ("unassigned", "filtered"),
        ("test", "kept"),
    ]


def test_voc_with_masks_alone(read):
    files = {f"Segmentation{kind}/{stem}.png": MASK for kind in ("Class", "Object") for stem in "ab"}
    files |= {"ImageSets/Segmentation/train.txt": "a", "ImageSets/Segmentation/val.txt": "b"}
    listing = read("JPEGImages/a.jpg", "JPEGImages/b.jpg", files=files)
    assert [(split, mask["uri"].split("/")[-2]) for split, mask in rows(listing, "split", "mask_file")] == [
        ("train", "SegmentationClass"),
        ("val", "SegmentationClass"),
    ]


def test_a_name_that_only_starts_as_paperwork_does_is_an_annotation(read):
    files = {
        "license_plates.csv": "file,label\na.jpg,x\nb.jpg,y",
        "image_credits.csv": "file,label\na.jpg,Ann\nb.jpg,Bo",
    }
    assert rows(read("a.jpg", "b.jpg", files=files), "label") == ["x", "y"]


def test_several_rows_about_an_image_all_count(read):
    files = {"metadata.csv": "file_name,text,by\ncat/1.jpg,one,a\ncat/1.jpg,two,b\ndog/2.jpg,three,a"}
    listing = read("cat/1.jpg", "dog/2.jpg", files=files)
    assert rows(listing, "label", "captions", "user.by") == [
        ("cat", ["one", "two"], ["a", "b"]),
        ("dog", ["three"], ["a"]),
    ]
