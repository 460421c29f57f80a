import json

import numpy as np
import pytest

from shardmill.compat.captioning import prepro_labels
from shardmill.errors import InputError
from shardmill.store import files
from support.pictures import picture
from support.research import datasets, layout, upload

IMAGE = {"split": "restval", "filename": "a.png", "imgid": 3, "sentences": [{"tokens": ["Café", "b", "b"]}]}


def write(folder, *images, encoding="utf-8"):
    (folder / "in.json").write_text(json.dumps({"images": images}, ensure_ascii=False), encoding)
    return folder / "in.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_no_image_is_needed(tmp_path, encoding):
    given = write(tmp_path, IMAGE, IMAGE | {"cocoid": 8, "filepath": "val"}, encoding=encoding)
    prepro_labels(given, tmp_path / "out.json", tmp_path / "out", max_length=2, word_count_threshold=0)
    assert json.loads((tmp_path / "out.json").read_text()) == {
        "ix_to_word": {"1": "Café", "2": "b"},
        "images": [
            {"split": "restval", "file_path": "a.png", "id": 3},
            {"split": "restval", "file_path": "val/a.png", "id": 8},
        ],
    }
    assert datasets(tmp_path / "out_label.h5")["labels"].tolist() == [[1, 2]] * 2


def test_images_root_adds_sizes_on_s3_too(tmp_path, bucket):
    write(tmp_path, IMAGE)
    picture(0, (30, 20)).save(tmp_path / "a.png")
    root = upload(tmp_path, f"{bucket}/data")
    prepro_labels(f"{root}/in.json", f"{root}/out.json", f"{root}/out", root)
    (image,) = json.loads(files.read_bytes(f"{root}/out.json"))["images"]
    assert (image["width"], image["height"]) == (30, 20)
    with pytest.raises(InputError, match=r"elsewhere/a\.png gives no size"):
        prepro_labels(f"{root}/in.json", f"{root}/out.json", f"{root}/out", f"{root}/elsewhere")


@pytest.mark.parametrize(
    "change",
    [
        {"sentences": []},
        {"sentences": [{"tokens": []}]},
        {"sentences": [{"raw": "a"}]},
        {"sentences": [{"tokens": "a b"}]},
        {"imgid": "x"},
        {"imgid": 3},
        {"filename": None},
    ],
)
def test_a_malformed_file_is_named_and_nothing_is_written(tmp_path, change):
    with pytest.raises(InputError, match=r"in\.json"):
        prepro_labels(
            write(tmp_path, IMAGE, IMAGE | {"imgid": 4} | change), tmp_path / "o.json", tmp_path / "o"
        )
    assert [path.name for path in tmp_path.iterdir()] == ["in.json"]


@pytest.mark.parametrize("name", ["toytalk", "toytalk_all"])
def test_golden_files(golden_dir, tmp_path, name):
    golden = golden_dir / "captioning"
    flags = (golden / "images", 6, 2) if name == "toytalk" else ("", 16, 0)
    prepro_labels(golden / "dataset_toy.json", tmp_path / "out.json", tmp_path / "out", *flags)
    assert (tmp_path / "out.json").read_text() == (golden / f"{name}.json").read_text()
    assert layout(tmp_path / "out_label.h5") == layout(golden / f"{name}_label.h5")
    np.testing.assert_equal(datasets(tmp_path / "out_label.h5"), datasets(golden / f"{name}_label.h5"))
