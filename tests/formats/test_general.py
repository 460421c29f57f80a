"""What every general format promises."""

import io
import json
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from shardmill.errors import DamagedError, InputError
from shardmill.formats import read_kept, writer_class
from shardmill.formats.base import Dataset
from shardmill.formats.index import read_index
from shardmill.formats.names import safe_names
from shardmill.images import decode
from shardmill.recipe.outputs import WebDatasetOutput
from support.pictures import encoded, picture
from support.versions import GENERAL_FORMATS, labelled, output, publish, sample_id, sample_table, vector_of

every_format = pytest.mark.parametrize("format", GENERAL_FORMATS)


def stored(version, count):
    return list(read_kept(version, map(sample_id, range(count))))


def with_exif(image, **tags):
    exif = Image.Exif()
    exif.update({{"orientation": 0x0112, "artist": 0x013B}[name]: value for name, value in tags.items()})
    return encoded(image, exif=exif, quality=95)


@every_format
def test_bytes_stay_as_they_came_whatever_their_size(tmp_path, format):
    sizes = [(8, 8), (900, 700), (64, 48), (300, 200), (1, 1)] * 6
    samples = [
        {"data": encoded(picture(n, size), "PNG" if n % 4 else "JPEG")} for n, size in enumerate(sizes)
    ]
    version = publish(tmp_path, samples, [output(format, shard_size="1MB")])
    assert stored(version, len(samples)) == [sample["data"] for sample in samples]


@every_format
def test_files_repeat_byte_for_byte(tmp_path, format):
    samples = [sample | {"captions": ["é"], "user.n": 1} for sample in labelled(40)]
    first, second = (publish(tmp_path / name, samples, [output(format, features=True)]) for name in "ab")
    assert first.files == second.files


@every_format
def test_the_index_points_at_each_vector(tmp_path, format):
    version = publish(tmp_path, labelled(30), [output(format, shard_size="30KB", features=True)])
    for row in read_index(version, format).to_pylist():
        whole = Path(version.uri, format, row["features_file"]).read_bytes()
        data = whole[row["features_offset"] :][: row["features_length"]]
        assert data == vector_of(row["id"]).tobytes()
        assert zlib.crc32(data) == row["features_crc32"]


@every_format
def test_oversampled_images_get_keys_of_their_own(tmp_path, format):
    samples = labelled(4)
    samples[1]["repeat"] = 3
    samples[2]["status"] = "duplicate"
    index = read_index(publish(tmp_path, samples, [output(format)]), format)
    assert sorted(index["id"].to_pylist()) == sorted(map(sample_id, [0, 1, 1, 1, 3]))
    assert len(index["key"].unique()) == 5


@every_format
def test_resize_shrinks_the_shorter_side_and_never_enlarges(tmp_path, format):
    samples = [{"data": encoded(picture(0, size))} for size in [(200, 100), (90, 120), (40, 30)]]
    version = publish(tmp_path, samples, [output(format, resize=45)])
    images = stored(version, 3)
    assert [decode(data).size for data in images] == [(90, 45), (45, 60), (40, 30)]
    assert images[2] == samples[2]["data"]


@pytest.mark.parametrize(("encode", "name"), [("jpg", "JPEG"), ("png", "PNG"), ("webp", "WEBP")])
def test_encode_converts_every_image(tmp_path, encode, name):
    samples = [{"data": encoded(picture(0), format)} for format in ("JPEG", "PNG", "BMP")]
    version = publish(tmp_path, samples, [output("webdataset", encode=encode)])
    assert [Image.open(io.BytesIO(data)).format for data in stored(version, 3)] == [name] * 3
    assert (
        f"{sample_id(0)}.{encode}".encode() in Path(version.uri, "webdataset/train-000000.tar").read_bytes()
    )


def test_strip_metadata_keeps_the_pixels(tmp_path):
    data = with_exif(picture(0), artist="somebody")
    (stripped,) = stored(publish(tmp_path, [{"data": data}], [output("lmdb", strip_metadata=True)]), 1)
    assert b"somebody" in data and b"somebody" not in stripped
    assert decode(stripped).tobytes() == decode(data).tobytes()


def test_a_stripped_bitmap_is_named_as_the_png_that_it_becomes(tmp_path):
    version = publish(
        tmp_path, [{"data": encoded(picture(0), "BMP")}], [output("folder", strip_metadata=True)]
    )
    record = json.loads(Path(version.uri, "folder/train-000000.jsonl").read_text())
    assert (record["format"], Path(record["file"]).suffix) == ("png", ".png")
    assert stored(version, 1)[0].startswith(b"\x89PNG")


def test_a_split_without_labels_has_a_folder_for_image_folder(tmp_path):
    bare = [{"data": encoded(picture(9)), "split": split} for split in ("train", "test")]
    folder = Path(publish(tmp_path, bare + labelled(1), [output("folder")]).uri, "folder")
    assert (folder / f"train/{sample_id(0)}.jpg").exists()
    assert (folder / f"test/unlabelled/{sample_id(1)}.jpg").exists()


def test_a_turned_photo_is_stored_upright(tmp_path):
    data = with_exif(picture(0, (64, 48)), orientation=6)
    shown = Image.open(io.BytesIO(stored(publish(tmp_path, [{"data": data}]), 1)[0]))
    assert shown.size == (48, 64)
    assert np.abs(np.asarray(shown, float) - np.asarray(decode(data))).mean() < 6


@every_format
def test_info_lists_each_splits_shards(tmp_path, format):
    samples = labelled(30) + labelled(4, split="../hold out", start=30)
    folder = Path(publish(tmp_path, samples, [output(format, shard_size="30KB")]).uri, format)
    splits = json.loads((folder / "_info.json").read_text())["splits"]
    assert {name: split["num_samples"] for name, split in splits.items()} == {"train": 30, "../hold out": 4}
    for split in splits.values():
        assert sum(split["shard_lengths"]) == split["num_samples"]
        assert set(split["filenames"]) <= {path.name for path in folder.iterdir()}


def test_shards_are_even_mixed_and_independent_of_table_order():
    data = encoded(picture(0))
    table = sample_table([{"data": data, "label": "ab"[number // 200]} for number in range(400)])
    writer = writer_class("webdataset")(WebDatasetOutput(shard_size="400KB"), Dataset("pets", ["a", "b"], []))
    parts = writer.plan(table)
    lengths = [len(part.rows) for part in parts]
    assert len(parts) > 3 and max(lengths) - min(lengths) <= 1
    assert all(0.3 < np.mean(part.rows < 200) < 0.7 for part in parts)
    backwards = writer.plan(table.take(np.arange(400)[::-1]))
    assert [list(399 - part.rows) for part in backwards] == [list(part.rows) for part in parts]


@pytest.mark.parametrize("format", ["webdataset", "hdf5", "lmdb", "huggingface"])
def test_shards_come_near_the_size_asked_for(tmp_path, format):
    version = publish(tmp_path, labelled(60, size=(320, 240)), [output(format, shard_size="300KB")])
    sizes = [file["bytes"] for path, file in version.files.items() if "/train-" in path]
    assert len(sizes) > 1 and all(180_000 < size < 400_000 for size in sizes)


def test_an_image_larger_than_a_shard_gets_one_to_itself(tmp_path):
    version = publish(tmp_path, labelled(3), [output("webdataset", shard_size=10)])
    assert len(read_index(version, "webdataset")["shard"].unique()) == 3


def test_read_kept_names_what_is_wrong(tmp_path):
    samples = labelled(3)
    version = publish(tmp_path, samples)
    with pytest.raises(InputError, match="keeps no sample nobody"):
        read_kept(version, ["nobody"])
    tar = Path(version.uri, "webdataset/train-000000.tar")
    tar.write_bytes(tar.read_bytes().replace(samples[1]["data"], bytes(len(samples[1]["data"]))))
    with pytest.raises(DamagedError, match=f"train-000000.tar is corrupt at sample {sample_id(1)}"):
        stored(version, 3)


def test_an_unknown_format_lists_the_known_ones():
    with pytest.raises(InputError, match="webdataset, hdf5"):
        writer_class("zip")


@given(
    st.lists(st.text("aAéÉe\u0301./\\ _:\0", max_size=4) | st.sampled_from(["CON", "é" * 300]), unique=True)
)
def test_safe_names_stay_inside_and_apart(names):
    safe = list(safe_names(names).values())
    assert len({unicodedata.normalize("NFC", name).casefold() for name in safe}) == len(names)
    for name in safe:
        assert name.strip(". ") == name != "CON" and 0 < len(name.encode()) < 255
        assert not set(name) & set("/\\:\0")


def test_a_safe_name_keeps_itself():
    assert safe_names(["a/b", "a_b", "red fox"]) | {"a/b": ""} == {
        "a/b": "",
        "a_b": "a_b",
        "red fox": "red fox",
    }
