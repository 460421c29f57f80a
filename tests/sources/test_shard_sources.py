import hashlib
import json

import numpy as np
import pytest
from pycocotools import mask as rle

from shardmill.errors import InputError
from support.sources import contents, hub_parquet, jpeg, rows, tar_bytes, write_files
from support.versions import labelled, publish
from support.web import Reply, redirect, serving


def test_img2dataset_output(list_, data):
    members = {}
    for number in range(2):
        fields = {"url": f"https://h/{number}?token=hunter2", "caption": f"photo {number}", "similarity": 0.5}
        sample = {"jpg": jpeg(number), "json": json.dumps(fields), "txt": fields["caption"]}
        members |= {f"00000{number}.{suffix}": content for suffix, content in sample.items()}
    write_files(data, {"00000.tar": tar_bytes(members), "00000.parquet": "", "00000_stats.json": "{}"})
    listing = list_({"kind": "webdataset", "uri": data})
    assert rows(listing, "key", "captions", "label", "user.url", "user.similarity") == [
        (f"00000{number}", [f"photo {number}"], None, f"https://h/{number}?token=***", 0.5)
        for number in range(2)
    ]
    assert (contents(listing), set(rows(listing, "uri"))) == ([jpeg(0), jpeg(1)], {str(data / "00000.tar")})


def test_a_pattern_of_tars_with_class_numbers_and_faults(list_, data):
    first = {"a.cls": "2\n", "a.mask.png": "mask", "a.png": "A", "b.jpg": "B", "b.cls": "-1"}
    second = {
        "a.jpg": "C",
        "a.cls": "0",
        "c.txt": "alone",
        "d.jpg": "D",
        "d.cls": "cat",
        "e.jpg": "E",
        "e.json": "{",
    }
    write_files(data, {"val-08.tar": tar_bytes(first), "val-09.tar": tar_bytes(second)})
    listing = list_({"kind": "webdataset", "uri": f"{data}/val-{{08..09}}.tar"})
    assert listing.classes == ["0", "1", "2"]
    assert rows(listing, "label", "split")[:3] == [("2", "val"), (None, "val"), ("0", "val")]
    assert (contents(listing), rows(listing, "status")[3:]) == ([b"A", b"B", b"C"], ["failed"] * 3)
    assert len(set(rows(listing, "id"))) == 6
    for pattern, message in (("{08..10}", "val-10.tar does not exist"), ("{0..9999999999}", "limit of")):
        with pytest.raises(InputError, match=message):
            list_({"kind": "webdataset", "uri": f"{data}/val-{pattern}.tar"})


@pytest.mark.parametrize("kind", ["webdataset", "huggingface"])
def test_a_shardmill_dataset_is_a_source(list_, tmp_path, kind):
    samples = [sample | {"split": "val" if at % 3 else "train"} for at, sample in enumerate(labelled(9))]
    version = publish(tmp_path / "old", samples, outputs=[{"format": kind}])
    listing = list_({"kind": kind, "uri": version.uri.rsplit("/", 1)[0]})
    assert listing.classes == version.classes
    got = zip(contents(listing), rows(listing, "label"), rows(listing, "split"), strict=True)
    assert sorted(got) == sorted((sample["data"], sample["label"], sample["split"]) for sample in samples)


@pytest.mark.parametrize("kind", ["webdataset", "huggingface"])
def test_a_shardmill_dataset_keeps_its_objects_and_labels(list_, tmp_path, kind):
    mask = rle.encode(np.asfortranarray(np.eye(48, 64, dtype=np.uint8)))["counts"].decode()
    objects = [
        {"label": "cat", "bbox": [0, 0, 48, 48], "rle": mask, "iscrowd": True},
        {"label": "dog", "bbox": [1, 2, 3, 4], "polygons": [[1, 2, 4, 2, 4, 6]], "keypoints": [2, 3, 2]},
    ]
    samples = [*labelled(1), {"data": jpeg(9), "labels": ["cat", "dog"], "objects": objects}]
    listing = list_({"kind": kind, "uri": publish(tmp_path / "old", samples, [{"format": kind}]).uri})
    (owner,) = [id for id, labels in rows(listing, "id", "labels") if labels == ["cat", "dog"]]
    found = [{k: v for k, v in one.items() if v is not None} for one in listing.objects.to_pylist()]
    assert found == [one | {"id": owner} for one in objects]
    assert not {"user.width", "user.labels", "user.objects"} & set(listing.samples.column_names)


NAMES = ["zebra", "ant", "unused"]
PARQUET = {
    "data/train-00000-of-00002.parquet": hub_parquet([1, 0], NAMES, 0, photographer=["a", "b"]),
    "data/train-00001-of-00002.parquet": hub_parquet([-1, 7], NAMES, 1, photographer=["c", "d"]),
    "data/validation-00000-of-00001.parquet": hub_parquet([0], NAMES, 2, photographer=["e"]),
}


def test_hugging_face_files_keep_class_order_and_row_numbers(list_, data):
    listing = list_({"kind": "huggingface", "uri": write_files(data, PARQUET)})
    assert listing.classes == NAMES
    assert rows(listing, "split", "position", "user.row", "label", "user.photographer", "status") == [
        ("train", 0, 0, "ant", "a", "kept"),
        ("train", 1, 1, "zebra", "b", "kept"),
        ("train", 2, 2, None, "c", "kept"),
        ("train", 3, 3, None, "d", "failed"),
        ("val", 0, 0, "zebra", "e", "kept"),
    ]
    assert contents(listing) == [jpeg(seed) for seed in ([0, 0], [0, 1], [1, 0], [2, 0])]


def test_what_the_datasets_package_writes(list_, data):
    import datasets

    features = datasets.Features(
        {
            "img": datasets.Image(),
            "tags": datasets.Sequence(datasets.ClassLabel(names=NAMES)),
            "text": datasets.Value("string"),
        }
    )
    columns = {"img": [{"bytes": jpeg(0), "path": None}, None], "tags": [[1, 0], []], "text": ["one", "two"]}
    datasets.Dataset.from_dict(columns, features).to_parquet(data / "set.parquet")
    listing = list_({"kind": "huggingface", "uri": data / "set.parquet", "split": "test"})
    assert rows(listing, "split", "labels", "captions", "status") == [
        ("test", ["ant", "zebra"], ["one"], "kept"),
        ("test", None, ["two"], "failed"),
    ]


def test_one_of_several_configurations_must_be_named(list_, data):
    write_files(
        data, {f"{name}/train/0000.parquet": hub_parquet([0] * len(name), NAMES) for name in ("a", "bb")}
    )
    with pytest.raises(InputError, match="configurations a, bb; name one as config"):
        list_({"kind": "huggingface", "uri": data})
    assert len(list_({"kind": "huggingface", "uri": data, "config": "bb"}).samples) == 2


def test_a_name_on_the_hub(list_, monkeypatch):
    def info(commit, members):
        siblings = [
            {
                "rfilename": path,
                "lfs": {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 1},
            }
            for path, data in members.items()
        ]
        return json.dumps({"id": "zoo/animals", "sha": commit, "siblings": siblings}).encode()

    pages = {
        "/api/datasets/zoo/animals/revision/main?blobs=true": info("c1", {"images.zip": b""}),
        "/api/datasets/zoo/animals/revision/refs%2Fconvert%2Fparquet?blobs=true": info("c2", PARQUET),
        "/api/datasets/zoo/typo/revision/main?blobs=true": Reply(
            status=404, headers={"X-Error-Code": "RepoNotFound"}
        ),
    }
    for path, content in PARQUET.items():
        pages |= {
            f"/datasets/zoo/animals/resolve/c2/{path}": redirect(f"/cdn/{path}"),
            f"/cdn/{path}": content,
        }
    with serving(pages) as site:
        monkeypatch.setenv("HF_ENDPOINT", site.url())
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        for uri in ("zoo/animals", "hf://datasets/zoo/animals"):
            listing = list_({"kind": "huggingface", "uri": uri, "only": ["validation"]})
            assert (contents(listing), listing.classes) == ([jpeg([2, 0])], NAMES)
        with pytest.raises(InputError, match="zoo/typo is neither a path nor a dataset"):
            list_({"kind": "huggingface", "uri": "zoo/typo"})
    (download,) = (request for request in site.requests if "/resolve/" in request.path)
    assert download.headers["Authorization"] == "Bearer hf_test"
