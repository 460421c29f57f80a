import io
import json
from collections import Counter

import lmdb
import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lmdbdict import lmdbdict
from torchvision.transforms import functional

from shardmill.compat.captioning import HybridLoader
from shardmill.errors import InputError
from shardmill.formats.captioning import write_store
from shardmill.formats.captioning_labels import caption_tokens, write_labels
from shardmill.samples.schema import LISTED, conform
from support.models import TINY_DIM, tiny_model
from support.pictures import encoded, picture
from support.research import contents, datasets, plain_network, write_output

LABELS_ONLY = {"format": "captioning", "features": "none", "word_count_threshold": 0}
SIZES = [(97, 64), (70, 130), (64, 64)]


def samples(*changes):
    return [
        {"data": encoded(picture(number, SIZES[number % 3]), "PNG"), "captions": ["A dog"]} | change
        for number, change in enumerate(changes)
    ]


def read(folder):
    return json.loads((folder / "toy.json").read_text()), datasets(folder / "toy_label.h5")


words = st.lists(st.sampled_from(["a", "b", "café", "UNK", "A", "x y"]), min_size=1, max_size=5)


@given(st.lists(st.lists(words, min_size=1, max_size=3), min_size=1, max_size=4), st.integers(0, 3))
def test_labels_spell_the_captions_in_a_vocabulary_of_first_appearance(tmp_path_factory, images, threshold):
    folder = tmp_path_factory.mktemp("labels")
    table = conform(pa.table({"tokens": images}), LISTED)
    write_labels(table, np.arange(len(images)), folder / "toy.json", folder / "toy_label.h5", 3, threshold)
    info, found = read(folder)

    counts = Counter(word for captions in images for caption in captions for word in caption)
    frequent = [word for word, count in counts.items() if count > threshold]
    vocabulary = dict.fromkeys(frequent + ["UNK"] * (len(frequent) < len(counts)))
    assert info["ix_to_word"] == {str(number): word for number, word in enumerate(vocabulary, 1)}
    assert {array.dtype for array in found.values()} == {np.dtype(np.uint32)}
    for captions, start, end in zip(images, found["label_start_ix"], found["label_end_ix"], strict=True):
        for caption, row in zip(captions, range(start - 1, end), strict=True):
            spelled = [info["ix_to_word"].get(str(number)) for number in found["labels"][row]]
            assert spelled == ([word if word in frequent else "UNK" for word in caption] + [None] * 3)[:3]
            assert found["label_length"][row] == min(len(caption), 3)


def test_captions_without_tokens_are_tokenised(tmp_path):
    given = samples({"captions": [" The dog's café, well-lit! "]}, {"tokens": [["Kept."]]})
    info, _ = read(write_output(tmp_path / "out", given, LABELS_ONLY))
    assert list(info["ix_to_word"].values()) == ["the", "dogs", "café", "well", "lit", "Kept."]


def test_images_keep_their_ids_and_splits_and_repeats_share_an_id(tmp_path):
    given = samples(
        {"source_id": 9, "source_split": "restval", "key": "a/b.png"},
        {"source_id": 4, "source_split": "restval", "split": "val"},
        {"status": "duplicate"},
        {"captions": ["rare"], "repeat": 2},
    )
    info, found = read(write_output(tmp_path / "out", given, LABELS_ONLY | {"word_count_threshold": 1}))
    assert info["images"][0] == {
        "split": "restval",
        "file_path": "a/b.png",
        "id": 9,
        "width": 97,
        "height": 64,
    }
    assert [(image["id"], image["split"]) for image in info["images"][1:]] == [
        (4, "val"),
        *[(10, "train")] * 2,
    ]
    assert found["labels"][:, :2].tolist() == [[1, 2], [1, 2], [3, 0], [3, 0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"captions": None}, r"1\.jpg has no caption"),
        ({"tokens": []}, r"1\.jpg has no caption"),
        ({"tokens": [["a"], []]}, r"1\.jpg has an empty caption"),
        ({"captions": ["..."]}, r"1\.jpg has an empty caption"),
        ({"source_id": 5}, r"0\.jpg and 1\.jpg both have the id 5"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_before_writing(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        write_output(tmp_path / "out", samples({"source_id": 5}, change), LABELS_ONLY)
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(("kind", "ending"), [("dir", ""), ("lmdb", ".lmdb"), ("h5", ".h5")])
def test_features_are_a_plain_forward_pass_and_the_bytes_repeat(tmp_path, model, kind, ending):
    given = samples({"source_id": 7}, {"source_id": 3, "repeat": 2}, {"source_id": 50})
    output = {"format": "captioning", "model": model, "att_size": 2, "features": kind}
    folder = write_output(tmp_path / "one", given, output)
    assert contents(folder) == contents(write_output(tmp_path / "two", given, output))
    assert {path.name for path in folder.iterdir()} == {
        "toy.json",
        "toy_label.h5",
        f"toy_fc{ending}",
        f"toy_att{ending}",
    }

    network = plain_network(model)
    for number, key in enumerate(["7", "3", "50"]):
        pixels = functional.to_tensor(picture(number, SIZES[number]))
        grid = network.forward_features(
            functional.normalize(pixels, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])[None]
        )[0]
        att = HybridLoader(folder / f"toy_att{ending}", ".npz").get(key)
        assert att.shape == (2, 2, TINY_DIM) and att.dtype == np.float32
        np.testing.assert_allclose(
            att, torch.nn.functional.adaptive_avg_pool2d(grid, 2).permute(1, 2, 0), atol=1e-5
        )
        np.testing.assert_allclose(
            HybridLoader(folder / f"toy_fc{ending}", ".npy").get(key), grid.mean((1, 2)), atol=1e-5
        )


def test_lmdbdict_and_numpy_read_a_store(tmp_path):
    arrays = np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    write_store(tmp_path / "att", "lmdb", ".npz", ["20", "3"], arrays)
    store = lmdbdict(str(tmp_path / "att.lmdb"))
    assert set(store.keys()) == {"20", "3"}
    assert np.array_equal(np.load(io.BytesIO(store["3"]))["feat"], arrays[1])


@pytest.mark.parametrize(("name", "ext"), [("toy_fc", ".npy"), ("toy_att", ".npz")])
def test_golden_lmdb(golden_dir, tmp_path, name, ext):
    source = HybridLoader(golden_dir / "captioning" / name, ext)
    keys = [path.stem for path in (golden_dir / "captioning" / name).iterdir()]
    write_store(tmp_path / name, "lmdb", ext, keys, map(source.get, keys))
    found = []
    for folder in (golden_dir / "captioning", tmp_path):
        copy = tmp_path / f"{len(found)}.lmdb"
        copy.write_bytes((folder / f"{name}.lmdb").read_bytes())
        with lmdb.open(str(copy), subdir=False, lock=False) as database, database.begin() as transaction:
            entries = dict(transaction.cursor())
        del entries[b"__keys__"]
        found.append((entries, set(lmdbdict(str(copy)).keys())))
    assert found[0] == found[1]


def test_a_caption_without_tokens_is_split_beside_those_that_have_them():
    table = conform(pa.table({"captions": [["One", "Two dogs"]], "tokens": [[["1"], None]]}), LISTED)
    assert caption_tokens(table).to_pylist() == [[["1"], ["two", "dogs"]]]
