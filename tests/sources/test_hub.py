"""Repositories on a mock of the Hugging Face hub, and copies of them on a disk."""

import json
from urllib.parse import quote

import pytest
import yaml

from shardmill.errors import InputError
from shardmill.store.locators import Locator, read_locators
from support.sources import contents, hub_parquet, rows, tar_bytes, write_files, zip_bytes
from support.web import Reply, serving

NAMES = ["cat", "dog"]
CONVERTED = "refs/convert/parquet"


def card(*configs):
    return f"---\n{yaml.safe_dump({'configs': list(configs)})}---\n# Pets\n"


def data_files(**paths):
    return [{"split": split, "path": path} for split, path in paths.items()]


def parquet(count):
    return hub_parquet([0] * count, NAMES, count)


@pytest.fixture
def hub(list_, monkeypatch):
    with serving() as site:
        monkeypatch.setenv("HF_ENDPOINT", site.url())
        monkeypatch.setenv("HF_TOKEN", "hf_test")

        def list_repository(main, converted=None, **options):
            for commit, (branch, members) in enumerate({"main": main, CONVERTED: converted}.items()):
                info = {
                    "id": "zoo/pets",
                    "sha": f"c{commit}",
                    "siblings": [{"rfilename": path} for path in members or ()],
                }
                absent = Reply(status=404, headers={"X-Error-Code": "RevisionNotFound"})
                page = f"/api/datasets/zoo/pets/revision/{quote(branch, safe='')}?blobs=true"
                site.pages[page] = json.dumps(info).encode() if members else absent
                for path, content in (members or {}).items():
                    body = content.encode() if isinstance(content, str) else content
                    site.pages[f"/datasets/zoo/pets/resolve/c{commit}/{quote(path)}"] = body
            return list_({"kind": "huggingface", "uri": "zoo/pets", **options})

        list_repository.site = site
        yield list_repository


def test_a_partial_conversion_is_never_taken_for_the_whole(hub):
    script = {"pets.py": "raise SystemExit", "teaser.png": "x"}
    converted = {"default/partial-train/0000.parquet": parquet(2), "default/test/0000.parquet": parquet(1)}
    for options in ({}, {"only": ["train"]}, {"revision": CONVERTED}):
        with pytest.raises(InputError, match=r"only the first 5 GB of train .* only: \[partial-train\]"):
            hub(script, converted, **options)
    assert rows(hub(script, converted, only=["test"]), "split") == ["test"]
    assert rows(hub(script, converted, only=["partial-train"]), "split") == ["partial-train"] * 2


def test_zips_are_read_themselves_where_their_conversion_is_partial(hub):
    main = {
        f"{split}.zip": zip_bytes({f"{name}/1.jpg": split for name in NAMES}) for split in ("train", "dev")
    }
    listing = hub(main, {"default/partial-train/0000.parquet": parquet(1)})
    assert sorted(rows(listing, "split", "label")) == [
        (split, name) for split in ("train", "val") for name in NAMES
    ]


def test_no_other_split_joins_train(list_, data):
    words = ["train", "dev", "eval", "extra", "unlabeled", "hard_cases"]
    write_files(
        data,
        {f"default/{word}/0000.parquet": parquet(1) for word in words} | {"default/x.parquet": parquet(1)},
    )
    listing = list_({"kind": "huggingface", "uri": data})
    found = {source.split("/")[-3]: split for source, split in rows(listing, "source", "split")}
    assert [found[word] for word in words] == ["train", "val", *words[2:]]
    assert rows(listing, "split").count("train") == 1


def test_the_cards_configurations_are_those_of_datasets(list_, data, tmp_path):
    import datasets

    members = {
        name: parquet(count)
        for count, name in enumerate(
            ["a/1.parquet", "a/b/2.parquet", "a/test.parquet", "c/train/3.parquet", "c/test/4.parquet"], 1
        )
    }
    configs = [
        {
            "config_name": "one",
            "default": True,
            "data_files": data_files(train=["a/**/[12].parquet"], hard="a/t*"),
        },
        {"config_name": "two", "data_dir": "c"},
        {"config_name": "three", "data_dir": "a", "data_files": "*.parquet"},
    ]
    write_files(data, members | {"README.md": card(*configs)})
    for config in (None, "two", "three"):
        theirs = datasets.load_dataset_builder(
            str(data), config, cache_dir=str(tmp_path / "hf")
        ).config.data_files
        listing = list_({"kind": "huggingface", "uri": data, "config": config})
        ours = {(source.rpartition("/")[0], split) for source, split in rows(listing, "source", "split")}
        assert ours == {(path, str(split)) for split in theirs for path in theirs[split]}
    with pytest.raises(InputError, match="configurations one, two, three"):
        list_({"kind": "huggingface", "uri": data, "config": "four"})


def test_a_column_of_masks(list_, data):
    write_files(
        data, {"set.parquet": hub_parquet([0, 1], NAMES, mask=[{"bytes": b"mask", "path": ""}, None])}
    )
    for _ in range(2):  # then from the cache
        first, second = rows(list_({"kind": "huggingface", "uri": data}), "mask_file")
        place = Locator(first["uri"], first["offset"], first["length"])
        assert (list(read_locators([place])), second) == ([b"mask"], None)


def test_an_image_folder_is_read_from_its_own_files(hub):
    main = {f"data/{split}/{name}/a test.jpg": split + name for split in ("train", "test") for name in NAMES}
    main |= {"README.md": "# Pets", ".gitattributes": ""}
    only = hub(main, only=["test"])
    assert contents(only) == [b"testcat", b"testdog"] and not any(
        "train" in path for path in hub.site.asked()
    )
    listing = hub(main)
    assert rows(listing, "split", "label") == [(split, name) for split in ("train", "test") for name in NAMES]
    assert rows(listing, "id")[2:] == rows(only, "id")
    assert {request.headers["Authorization"] for request in hub.site.requests} == {"Bearer hf_test"}


def test_an_image_folder_with_a_card_and_metadata(hub):
    main = {f"{folder}/{name}/1.jpg": "x" for folder in ("first", "second") for name in NAMES}
    main |= {"first/metadata.jsonl": '{"file_name": "cat/1.jpg", "text": "a cat"}', "figure.png": "x"}
    main["README.md"] = card(
        {"config_name": "default", "data_files": data_files(train="first/**", test="second/*/*.jpg")}
    )
    assert sorted(rows(hub(main), "split", "label", "captions")) == [
        ("test", "cat", None),
        ("test", "dog", None),
        ("train", "cat", ["a cat"]),
        ("train", "dog", None),
    ]


def test_tars_are_read_as_a_webdataset(hub):
    main = {
        f"{name}-0000.tar": tar_bytes({f"{name}.jpg": name, f"{name}.txt": "hi"})
        for name in ("pets-train", "pets-dev")
    }
    listing = hub(main | {"teaser.png": "x"})
    assert sorted(rows(listing, "key", "split", "captions")) == [
        ("pets-dev", "val", ["hi"]),
        ("pets-train", "train", ["hi"]),
    ]


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_dataset_says_what_it_needs(hub, status):
    with pytest.raises(
        InputError, match=r"zoo/pets is gated; accept its terms at .*/datasets/zoo/pets, .*HF_TOKEN"
    ):
        hub({"train.parquet": Reply(status=status, headers={"X-Error-Code": "GatedRepo"})})
