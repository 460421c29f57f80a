import pytest

from shardmill.errors import InputError
from shardmill.sources.files.disk import FolderTree
from shardmill.sources.readers.yolo_files import yolo_reading
from support.sources import rows, write_files, zip_bytes

DOG = "1 0.5 0.5 0.25 0.5\n"


def members(image, label):
    """Both splits use the same names, and only the first image of each has an object."""
    found = {image.format(split, n): "x" for split in ("train", "val") for n in range(2)}
    return found | {label.format("train", 0): DOG, label.format("val", 0): DOG, label.format("val", 1): ""}


USUAL = members("images/{}/{}.jpg", "labels/{}/{}.txt")
BY_SPLIT = members("{}/images/{}.png", "{}/labels/{}.txt")
YAML = "train: images/train\nval: images/val\nnames: [cat, dog]\n"
LISTS = {
    f"{split}.txt": f"/home/x/data/obj/{split}0.jpg\r\ndata\\obj\\{split}1.jpg" for split in ("train", "val")
}
LAYOUTS = {
    "moved": USUAL | {"data.yaml": f"path: ../datasets/pets\n{YAML}test:\n"},
    "another machine's paths": USUAL | {"pets.yml": YAML.replace(" images/", " C:\\pets\\images\\")},
    "roboflow": BY_SPLIT
    | {
        "data.yaml": "train: ../train/images\nval: ../val/images\ntest: ../test/images\n"
        "names: {1: dog, 0: cat}"
    },
    "description in a folder": USUAL | {"cfg/data.yaml": f"path: ..\n{YAML}"},
    "no description": BY_SPLIT | {"train/labels/classes.txt": "cat\ndog\n"},
    "other folder names": members("pics/{}/{}.jpg", "boxes/{}/{}.txt") | {"classes.txt": "cat\ndog"},
    "darknet": members("obj/{}{}.jpg", "obj/{}{}.txt")
    | LISTS
    | {"obj.names": "cat\ndog\n"}
    | {
        "obj.data": "classes = 2\ntrain = data/train.txt\nvalid = data/val.txt\n"
        "names = data/obj.names\neval=coco"
    },
    "lists alone": members("obj/{}{}.jpg", "obj/{}{}.txt") | LISTS | {"obj.names": "cat\ndog\n"},
}


@pytest.fixture
def yolo(list_, data):
    return lambda found, uri="": list_({"kind": "yolo", "uri": write_files(data, found) / uri})


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_dataset(yolo, layout, packed):
    inside = {f"pets/{name}": content for name, content in LAYOUTS[layout].items()}
    listing = yolo({"p.zip": zip_bytes(inside)}, "p.zip") if packed else yolo(inside, "pets")
    assert rows(listing, "status", "split", "labels") == [
        ("kept", split, labels) for split in ("train", "val") for labels in (["dog"], [])
    ]
    assert listing.classes == ["cat", "dog"]
    assert listing.objects["bbox"].to_pylist() == [[0.375, 0.25, 0.25, 0.5]] * 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_recognition_accounts_for_every_file(data, layout):
    keys = sorted(LAYOUTS[layout])
    _, used = yolo_reading(FolderTree(str(write_files(data, LAYOUTS[layout])), "/no/store"), keys)
    assert used == [key for key in keys if not key.endswith((".jpg", ".png"))]


def test_captions_beside_images_are_not_yolo(data):
    found = {"1.jpg": "x", "1.txt": "1 dog on 2 legs in 3 d"}
    assert yolo_reading(FolderTree(str(write_files(data, found)), "/no/store"), list(found)) is None


def test_a_description_may_lie_apart_and_ids_stay(yolo, data):
    inside = {f"sets/pets/{name}": content for name, content in USUAL.items()}
    absolute = YAML.replace(" images", f" {data}/sets/pets/images")
    found = {"a/1.yaml": f"path: ../sets/pets\n{YAML}", "a/2.yaml": absolute, "sets/pets/data.yaml": YAML}
    first, *others = (rows(yolo(inside | found, uri), "id", "split") for uri in found)
    assert len(first) == 4 and others == [first, first]


def test_polygons_keypoints_and_names_that_yaml_would_change(yolo):
    lines = "0 .1 .1 .5 .1 .5 .3\n1 .5 .5 .2 .2 .5 .5 2\n1 0,5 0,5 0,2 0,2 0,97\n"
    listing = yolo({"1.jpg": "x", "1.txt": lines, "data.yaml": "names: [no, 007]\nkpt_shape: [1, 3]"})
    polygon, pose, predicted = listing.objects.to_pylist()
    assert (polygon["label"], polygon["polygons"]) == ("no", [[0.1, 0.1, 0.5, 0.1, 0.5, 0.3]])
    assert polygon["bbox"] == pytest.approx([0.1, 0.1, 0.4, 0.2])
    assert (pose["label"], pose["keypoints"], pose["bbox"]) == ("007", [0.5, 0.5, 2], predicted["bbox"])


def test_what_cannot_be_used_is_recorded(yolo):
    bad = {"labels/train/0.txt": f"{DOG}7 .5 .5 .1 .1", "labels/train/1.txt": "0 32 24 10 10"}
    listing = yolo(USUAL | bad | {"labels/val/9.txt": DOG, "data.yaml": YAML})
    assert rows(listing, "status") == ["kept", "failed", "kept", "kept", "failed"]
    assert "not fractions" in rows(listing, "reason")[1] and "no image" in rows(listing, "reason")[4]
    assert "class numbers: 1, such as line 2 of" in listing.notes[0] and len(listing.objects) == 2


def test_lists_decide_the_splits(yolo):
    lists = {
        "train.txt": "images/train/0.jpg\nimages/train/1.jpg",
        "val.txt": "images/train/1.jpg\nval/7.jpg",
    }
    listing = yolo(USUAL | lists)
    found = {key: rest for key, *rest in rows(listing, "key", "split", "status")}
    assert found["images/train/0.jpg"] == ["train", "kept"] and found["images/train/1.jpg"] == ["val", "kept"]
    assert found["val/7.jpg"] == ["val", "failed"] and listing.classes == ["0", "1"]


def test_a_test_folder_that_the_description_leaves_out_is_still_test(yolo):
    listing = yolo(USUAL | {"data.yaml": YAML, "images/test/0.jpg": "x", "images/0.jpg": "x"})
    assert rows(listing, "split", "status")[:2] == [("unassigned", "filtered"), ("test", "kept")]


def test_validating_on_the_training_images_empties_neither(yolo):
    listing = yolo(USUAL | {"data.yaml": YAML.replace("images/val", "images/train")})
    assert rows(listing, "split", "status")[:2] == [("train", "kept")] * 2
    assert "are its train images" in listing.notes[0]


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (USUAL | {"data.yaml": "names: [cat"}, "data.yaml is not valid YAML"),
        (USUAL | {"data.yaml": "train: pics\nnames: [cat]"}, "holds none of the folders"),
        (USUAL | {"a.yaml": YAML, "b.yaml": "names: [owl]"}, "several YOLO descriptions"),
        (BY_SPLIT | {"train/classes.txt": "a\nb", "val/classes.txt": "b\na"}, "classes that differ"),
        ({"1.jpg": "x"}, "holds no label file"),
    ],
)
def test_a_dataset_that_cannot_be_read_says_why(yolo, found, message):
    with pytest.raises(InputError, match=message):
        yolo(found)
