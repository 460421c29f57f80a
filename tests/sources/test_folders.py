import os
import shutil
import unicodedata

import pytest

from shardmill.errors import InputError
from shardmill.store import files
from support.sources import contents, jpeg, listed, rows, write_files


def folder(root, *names, **options):
    write_files(root, {name: name for name in names})
    return {"kind": "folder", "uri": root, **options}


def test_order_and_classes_are_those_of_image_folder(list_, data):
    from torchvision.datasets import ImageFolder

    names = [
        "b/z.jpg",
        "b/a/1.jpg",
        "b/a-b/1.png",
        "b/a/c/0.jpg",
        "a b/10.jpg",
        "a/9.JPG",
        "a/10.jpg",
        "B/1.jpg",
    ]
    listing = list_(folder(data, *names))
    theirs = ImageFolder(data)
    assert listing.classes == theirs.classes
    assert rows(listing, "uri", "label") == [(path, theirs.classes[index]) for path, index in theirs.samples]


def test_split_folders_in_any_case_become_splits(list_, data):
    listing = list_(
        folder(data, "TEST/cat/1.jpg", "Validation/dog/1.jpg", "train/cat/1.jpg", "train/dog/1.jpg")
    )
    assert rows(listing, "split", "label") == [
        ("train", "cat"),
        ("train", "dog"),
        ("val", "dog"),
        ("test", "cat"),
    ]
    assert "The val split has no image of 1 class: cat." in listing.notes


def test_train_among_vehicles_is_a_class(list_, data):
    assert list_(folder(data, "bus/1.jpg", "train/1.jpg")).classes == ["bus", "train"]


def test_a_flat_folder_is_unlabelled_unless_a_label_is_given(list_, data):
    listing = list_(folder(data, "2.jpg", "1.jpg"))
    assert (rows(listing, "key", "label", "split"), listing.classes) == (
        [("1.jpg", None, "train"), ("2.jpg", None, "train")],
        [],
    )
    assert "--set splits.val=0.1" in listing.notes[-1]
    assert rows(list_(folder(data, label="cat")), "label") == ["cat", "cat"]


def test_a_flat_val_beside_a_labelled_train_says_how_to_label_it(list_, data):
    listing = list_(folder(data, "train/cat/1.jpg", "val/1.jpg"))
    assert rows(listing, "split", "label") == [("train", "cat"), ("val", None)]
    assert any(f"{data}/val/<class>/" in note for note in listing.notes)


def test_litter_sidecars_and_empty_classes_are_passed_over(list_, data):
    litter = [".DS_Store", "cat/._1.jpg", "__MACOSX/cat/1.jpg", "cat/Thumbs.db", ".ipynb_checkpoints/1.jpg"]
    (data / "empty").mkdir()
    listing = list_(folder(data, "cat/1.HEIC", "cat/1.MOV", "cat/1.AAE", *litter))
    assert (rows(listing, "key"), listing.classes) == (["cat/1.HEIC"], ["cat"])
    assert "2 files" in listing.notes[0] and ".aae, .mov" in listing.notes[0]


def test_content_decides_where_the_name_does_not_say(list_, data):
    write_files(data, {"photo": jpeg(0), "tweet.jpg_large": jpeg(1), "LICENSE": "text", "v1.2": jpeg(2)})
    assert rows(list_(folder(data)), "key") == ["photo", "tweet.jpg_large", "v1.2"]


def test_odd_names_keep_their_bytes(list_, data):
    names = ["a/100% #1?.jpg", "a/line\nbreak.jpg", "a/日本.jpg", "a/x%20y.jpg", "a/[1]*.jpg"]
    assert sorted(contents(list_(folder(data, *names)))) == sorted(name.encode() for name in names)


def test_a_name_that_is_not_utf8_can_be_read(list_, data):
    try:
        (data / os.fsdecode(b"caf\xe9.jpg")).write_bytes(b"latin")
    except OSError:
        pytest.skip("this file system admits only UTF-8 names")
    listing = list_(folder(data))
    assert (rows(listing, "key"), contents(listing)) == (["caf\\xe9.jpg"], [b"latin"])


def test_both_spellings_of_an_accent_are_one_class(list_, data):
    sources = [
        folder(data / form, unicodedata.normalize(form, "café/1.jpg"), name=form) for form in ("NFC", "NFD")
    ]
    assert list_(*sources).classes == ["café"]


def test_links_are_followed_and_loops_are_not(list_, data, tmp_path):
    source = folder(data, "cat/1.jpg")
    write_files(tmp_path, {"elsewhere/1.jpg": "x", "sibling/1.jpg": "x"})
    links = {
        "dog": tmp_path / "elsewhere",
        "cat/up": "..",
        "cat/above": "../..",
        "cat/self": "self",
        "again": "cat",
    }
    for name, target in (links | {"cat/gone.jpg": "nowhere", "dog/back": data}).items():
        (data / name).symlink_to(target)
    assert rows(list_(source), "key", "reason") == [
        ("cat/1.jpg", None),
        ("cat/gone.jpg", "the file is missing"),
        ("dog/1.jpg", None),
    ]


def test_the_store_is_never_entered(data):
    source = folder(data, "cat/1.jpg", "out/datasets/x/1.jpg", "old/datasets/x/1.jpg", "old/cache/done")
    assert rows(listed(data / "out", source), "key") == ["cat/1.jpg"]


@pytest.mark.parametrize(("name", "message"), [("nowhere", "does not exist"), ("", "holds no images")])
def test_a_missing_or_empty_folder_is_named(list_, data, name, message):
    with pytest.raises(InputError, match=f"{data / name} {message}"):
        list_({"kind": "folder", "uri": data / name})


def test_ids_survive_a_move_and_only_a_changed_file_gets_a_new_stamp(list_, data, tmp_path):
    before = list_(folder(data, "a/1.jpg", "a/2.jpg"))
    (data / "a/2.jpg").write_text("changed")
    os.utime(data / "a/2.jpg", (1, 1))
    after = list_(folder(data))
    assert [old == new for old, new in zip(rows(before, "stamp"), rows(after, "stamp"), strict=True)] == [
        True,
        False,
    ]
    shutil.move(data, tmp_path / "moved")
    assert rows(list_(folder(tmp_path / "moved", "a/0.jpg")), "id")[1:] == rows(before, "id")


def test_a_prefix_on_s3_lists_as_the_folder_does(data, bucket):
    source = folder(data, "train/cat/1.jpg", "train/dog/a b.jpg", "val/cat/1.jpg", "train/.DS_Store")
    fs, path = files.filesystem(f"{bucket}/photos")
    fs.put(str(data), path, recursive=True)
    fs.pipe({f"{path}/out/x/1.jpg": b"x", f"{path}-other/cat/1.jpg": b"x"})
    here, there = (
        listed(f"{bucket}/photos/out", source | {"uri": uri}) for uri in (data, f"{bucket}/photos")
    )
    assert rows(there, "id", "split", "label", "length") == rows(here, "id", "split", "label", "length")
    assert contents(there) == contents(here)
    fs.pipe(f"{path}/val/cat/1.jpg", b"val/cat/X.jpg")
    again = listed(f"{bucket}/photos/out", source | {"uri": f"{bucket}/photos"})
    assert len(set(rows(again, "stamp")) - set(rows(there, "stamp"))) == 1
    with pytest.raises(InputError, match="does not exist"):
        listed(data, source | {"uri": f"{bucket}/nowhere"})


@pytest.mark.parametrize(
    "layout",
    [
        "{Split}ing/{label}",
        "seg_{split}/{label}",
        "{split}/{split}/{label}",
        "{split}/images/{label}",
        "data/data/{split}/{label}",
        "{label}/{split}",
    ],
)
def test_splits_as_people_pack_them_never_become_classes(list_, data, layout):
    pairs = [(split, label) for split in ("test", "train") for label in ("cat", "dog")]
    names = [layout.format(split=split, Split=split.title(), label=label) for split, label in pairs]
    listing = list_(folder(data, *(f"{name}/1.jpg" for name in names)))
    assert sorted(rows(listing, "split", "label")) == pairs


def test_classes_that_only_mention_a_split_stay_classes(list_, data):
    names = ["freight_train", "test_tube", "train_station"]
    assert list_(folder(data, *(f"{name}/1.jpg" for name in names))).classes == names


def test_a_val_of_images_alone_is_unlabelled(list_, data):
    listing = list_(folder(data, "train/cat/images/1.jpg", "val/images/1.jpg"))
    assert rows(listing, "split", "label") == [("train", "cat"), ("val", None)]
