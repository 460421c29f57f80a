"""What labelling tools export and public datasets ship, as a folder and as a zip of that folder."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.errors import InputError
from shardmill.sources import recognise
from shardmill.store.objects import Store
from support.layouts import MASK, PHOTO
from support.sources import coco_document, listed, rows, tar_bytes, voc_xml, write_files, zip_bytes

LINE = "0 0.5 0.5 0.25 0.25\n"


@pytest.fixture(params=["folder", "zip"])
def read(request, data, store):
    def read(photos, files=None):
        members = dict.fromkeys(photos, PHOTO) | (files or {})
        if request.param == "zip":
            wrapped = {f"export/{name}": content for name, content in members.items()}
            path = write_files(data, {"export.zip": zip_bytes(wrapped)}) / "export.zip"
        else:
            path = write_files(data, members)
        return listed(store, *recognise(str(path), Store(str(store))))

    return read


def masks_of(listing):
    return [
        (split, label, mask and mask["source"].rsplit("/", 1)[1])
        for split, label, mask in rows(listing, "split", "label", "mask_file")
    ]


def createml(name):
    box = {"x": 20, "y": 20, "width": 10, "height": 10}
    return {"image": name, "annotations": [{"label": "cat", "coordinates": box}]}


@pytest.mark.parametrize(
    "files",
    [
        {"createml.json": json.dumps([createml("a.jpg"), createml("b.jpg")])},
        {"keras.txt": "a.jpg 1,1,20,20,0 5,5,30,30,1\nb.jpg 2,2,9,9,1\n"},
        {"studio.csv": 'image,label\na.jpg,"[{""x"":1,""y"":1,""width"":5}]"\nb.jpg,\n'},
        {"train.csv": "ImageId,ClassId,EncodedPixels\na.jpg,1,1 3 10 5\nb.jpg,2,4 4\n"},
        {"a.json": json.dumps([createml("a.jpg")], indent=2), "b.json": "[]"},
        {"Annotation/a": voc_xml("a", []), "Annotation/b": voc_xml("b", [])},
    ],
    ids=min,
)
def test_boxes_in_a_form_that_is_not_read_stop_the_run(read, files):
    with pytest.raises(InputError, match=f"unused: (export/)?{min(files)}"):
        read(["a.jpg", "b.jpg"], files)


def test_an_image_without_a_suffix_is_no_annotation(read):
    assert rows(read(["cat/1", "dog/1.jpg"]), "label") == ["cat", "dog"]


@pytest.mark.parametrize(
    "table",
    [
        "filename,label,subset\na.jpg,cat,Train\nb.jpg,dog,test",
        "filename,class,xmin,ymin,xmax,ymax,set\na.jpg,cat,1,1,9,9,train\nb.jpg,dog,1,1,9,9,test",
        "filename,label,is_train\na.jpg,cat,1\nb.jpg,dog,0",
        "filename,label,is_test\na.jpg,cat,False\nb.jpg,dog,True",
    ],
)
def test_a_column_of_splits_counts_under_any_name(read, table):
    listing = read(["images/a.jpg", "images/b.jpg"], {"list.csv": table})
    assert rows(listing, "label", "split") == [("cat", "train"), ("dog", "test")]


def test_a_place_in_the_metadata_is_no_box(read):
    place = {"type": "Point", "coordinates": [1, 2], "x": 3}
    lines = [json.dumps({"file_name": f"{name}.jpg", "text": name, "place": place}) for name in "ab"]
    assert rows(read(["a.jpg", "b.jpg"], {"metadata.jsonl": "\n".join(lines)}), "captions") == [["a"], ["b"]]


def test_label_studio_choices_are_classes(read):
    table = "annotator,lead_time,choice,image\n1,2.5,cat,/upload/1/a.jpg\n1,3.5,dog,/upload/1/b.jpg"
    assert rows(read(["a.jpg", "b.jpg"], {"project.csv": table}), "label") == ["cat", "dog"]


def test_a_table_labels_the_flat_test_folder_beside_class_folders(read):
    table = "Width,ClassId,Path\n64,1,Test/c.jpg\n64,0,Test/d.jpg"
    listing = read(["Train/0/a.jpg", "Train/1/b.jpg", "Test/c.jpg", "Test/d.jpg"], {"Test.csv": table})
    assert rows(listing, "label") == ["0", "1", "1", "0"]


def test_cityscapes_gives_its_class_masks_and_no_city_as_a_class(read):
    stems = ["train/aachen/aachen_01", "train/bonn/bonn_01", "val/lindau/lindau_01"]
    kinds = ("color", "instanceIds", "labelIds")
    masks = {f"gtFine/{stem}_gtFine_{kind}.png": MASK for stem in stems for kind in kinds}
    assert masks_of(read([f"leftImg8bit/{stem}_leftImg8bit.png" for stem in stems], masks)) == [
        ("train", None, "aachen_01_gtFine_labelIds.png"),
        ("train", None, "bonn_01_gtFine_labelIds.png"),
        ("val", None, "lindau_01_gtFine_labelIds.png"),
    ]


def test_nnunet_folders_are_splits_and_masks(read):
    photos = ["imagesTr/case_1_0000.png", "imagesTr/case_2_0000.png", "imagesTs/case_3_0000.png"]
    listing = read(photos, {"labelsTr/case_1.png": MASK, "labelsTr/case_2.png": MASK})
    assert masks_of(listing) == [
        ("train", None, "case_1.png"),
        ("train", None, "case_2.png"),
        ("test", None, None),
    ]


def test_masks_that_pair_with_nothing_never_become_a_class(read):
    with pytest.raises(InputError, match="may be masks"):
        read(["images/left.jpg", "images/right.jpg"], {"manual/1.png": MASK, "manual/2.png": MASK})


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["Training Data/a", "Validation-Set/a", "Test Images/a"], ["train/a", "val/a", "test/a"]),
        (["empty", "mask", "no_mask"], ["train/empty", "train/mask", "train/no_mask"]),
    ],
)
def test_photos_that_share_their_names_are_no_masks(read, folders, expected):
    listing = read([f"{folder}/1.png" for folder in folders])
    assert list(map("/".join, rows(listing, "split", "label"))) == expected


def test_lists_whose_names_run_words_together_give_splits(read):
    files = {"TrainImages.txt": "cat/a.jpg\ndog/c.jpg", "TestImages.txt": "cat/b.jpg\ndog/d.jpg"}
    listing = read([f"Images/{name}.jpg" for name in ("cat/a", "cat/b", "dog/c", "dog/d")], files)
    assert rows(listing, "split") == ["train", "test", "train", "test"]


def test_dev_and_eval_files_stay_apart(read, data, store):
    files = {f"{name}.json": json.dumps(coco_document(1, at)) for at, name in enumerate(["dev", "eval"], 1)}
    assert rows(read(["0001.jpg", "0002.jpg"], files), "split") == ["val", "eval"]
    tars = write_files(data / "tars", {f"{n}-0.tar": tar_bytes({f"{n}.jpg": PHOTO}) for n in ("dev", "eval")})
    assert rows(listed(store, {"kind": "webdataset", "uri": tars}), "split") == ["val", "eval"]


def test_the_segmentation_lists_of_voc_place_what_the_main_lists_leave(read):
    lists = {"Main/train": "a", "Main/val": "b", "Segmentation/train": "b", "Segmentation/val": "c"}
    files = {f"ImageSets/{name}.txt": text for name, text in lists.items()}
    files |= {f"Annotations/{name}.xml": voc_xml(name, []) for name in "abc"}
    assert rows(read([f"JPEGImages/{name}.jpg" for name in "abc"], files), "split") == ["train", "val", "val"]


@pytest.mark.parametrize("description", ["", "classes=1\ntrain=data/train.txt\nvalid=data/val.txt"])
def test_darknet_lists_are_used(read, description):
    files = {f"data/obj/{name}.txt": LINE for name in "abcd"} | {"data/obj.names": "cat"}
    files |= {
        "data/train.txt": "data/obj/a.jpg\ndata/obj/b.jpg",
        "data/val.txt": "data/obj/c.jpg\ndata/obj/d.jpg",
    }
    files |= {"data/obj.data": description} if description else {}
    listing = read([f"data/obj/{name}.jpg" for name in "abcd"], files)
    assert (rows(listing, "split"), len(listing.objects)) == (["train", "train", "val", "val"], 4)


def test_the_caches_of_downloaders_and_trainers_stop_nothing(read):
    stems = ["00000/000000001", "00000/000000002"]
    np.savez(latents := io.BytesIO(), latents=np.zeros(3))
    pq.write_table(pa.table({"key": [stem[6:] for stem in stems]}), index := io.BytesIO())
    beside = {"txt": "a cat", "json": "{}", "npz": latents.getvalue()}
    files = {f"{stem}.{suffix}": content for stem in stems for suffix, content in beside.items()}
    listing = read([f"{stem}.jpg" for stem in stems], files | {"00000.parquet": index.getvalue()})
    assert rows(listing, "label", "captions") == [(None, ["a cat"])] * 2


def test_names_that_differ_after_a_dot_are_samples(read):
    listing = read(["cat.1.jpg", "cat.2.jpg"], {"cat.1.txt": "one", "cat.2.txt": "two"})
    assert rows(listing, "captions") == [["one"], ["two"]]
