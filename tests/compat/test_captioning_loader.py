import copy
import io
import json
import os
import pickle
import re
import shutil
import threading
from types import SimpleNamespace

import h5py
import lmdb
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardmill.compat.captioning import DataLoader, Dataset, HybridLoader, MySampler
from shardmill.errors import InputError
from shardmill.formats.captioning import write_store
from support.research import upload

SPLITS = ["train", "val", "train", "restval", "val", "test", "val", "train", "val", "train"]
KEYS = [str(100 + ix) for ix in range(len(SPLITS))]
CAPTIONS = [2, 5, 9, 1, 5, 5, 5, 7, 5, 5]
WIDTH = 6

rng = np.random.default_rng(0)
ATT = [rng.normal(size=(2 + ix % 3, WIDTH)).astype(np.float32) for ix in range(len(KEYS))]
FC = rng.normal(size=(len(KEYS), WIDTH)).astype(np.float32)
BOXES = [
    np.array([[0, 0, 4, 5], [2, 0, 10, 10], [4, 5, 8, 10], [1, 1, 2, 2]], np.float32)[: len(a)] for a in ATT
]


class Payload:
    """Makes a folder if it is ever unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captions")
    images = [
        {"id": int(key), "split": split, "file_path": f"{key}.jpg", "width": 10, "height": 20}
        for key, split in zip(KEYS, SPLITS, strict=True)
    ]
    (folder / "toy.json").write_text(json.dumps({"ix_to_word": {"1": "a", "2": "b"}, "images": images}))
    # A caption's first word is its number, and every other one is two words long.
    labels = np.array([[1 + row, 1, row % 2, row % 2] for row in range(sum(CAPTIONS))], np.uint32)
    with h5py.File(folder / "toy_label.h5", "w") as file:
        file["labels"], file["label_end_ix"] = labels, np.cumsum(CAPTIONS, dtype=np.uint32)
        file["label_start_ix"] = file["label_end_ix"][:] - np.uint32(CAPTIONS) + 1
    for name, ext, arrays in (("fc", ".npy", FC), ("att", ".npz", ATT), ("box", ".npy", BOXES)):
        for kind in ("dir", "lmdb", "h5"):
            write_store(folder / name, kind, ext, KEYS, arrays)
        torch.save(dict(zip(KEYS, arrays, strict=True)), folder / f"{name}.pth")
    return folder


@pytest.fixture
def own(toy, tmp_path):
    return shutil.copytree(toy, tmp_path / "own")


def options(folder, ending="", **changes):
    stores = {f"input_{name}_dir": f"{folder}/{name}{ending}" for name in ("fc", "att", "box")}
    labels = {"input_json": f"{folder}/toy.json", "input_label_h5": f"{folder}/toy_label.h5"}
    return SimpleNamespace(**stores | labels | {"batch_size": 3, "seq_per_img": 5} | changes)


def plain(batch):
    values = {key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()}
    return values | {"gts": [np.asarray(captions).tolist() for captions in batch["gts"]]}


def places(batch):
    return [info["ix"] for info in batch["infos"]]


def test_a_batch_is_padded_and_masked(toy):
    loader = DataLoader(options(toy))
    batch = loader.get_batch("val")
    assert (loader.vocab_size, loader.seq_length, loader.get_vocab()) == (2, 4, {"1": "a", "2": "b"})
    assert batch["infos"][0] == {"ix": 1, "id": 101, "file_path": "101.jpg"}
    assert np.array_equal(batch["fc_feats"], FC[[1, 4, 6]])
    assert np.array_equal(batch["att_feats"][2], np.vstack([ATT[6], np.zeros((1, WIDTH))]))
    assert batch["att_masks"].tolist() == [[1, 1, 1], [1, 1, 1], [1, 1, 0]]
    assert batch["labels"][0, :2].tolist() == [[0, 3, 1, 0, 0, 0], [0, 4, 1, 1, 1, 0]]
    assert batch["masks"][0, :2].tolist() == [[1, 1, 1, 1, 0, 0], [1] * 6]
    assert batch["gts"][0].dtype == np.uint32 and batch["gts"][0][:, 0].tolist() == [3, 4, 5, 6, 7]
    assert loader.get_batch("val")["att_masks"] is None


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("ending", [".lmdb", ".h5", ".pth"])
def test_every_store_gives_the_same_batches(toy, ending, in_memory):
    loaders = [
        DataLoader(options(toy, end, use_box=1, seed=1, data_in_memory=in_memory)) for end in ("", ending)
    ]
    for _ in range(4):
        assert plain(loaders[0].get_batch("train")) == plain(loaders[1].get_batch("train"))


def test_every_store_is_read_from_s3(toy, bucket):
    upload(toy, f"{bucket}/toy")
    expected = plain(DataLoader(options(toy, use_box=1)).get_batch("val"))
    for ending in ("", ".lmdb", ".h5", ".pth"):
        opt = options(f"{bucket}/toy", ending, use_box=1, num_workers=0)
        assert plain(DataLoader(opt).get_batch("val")) == expected


def test_in_memory_reads_once_and_hands_out_copies(own):
    store = HybridLoader(own / "fc", ".npy", in_memory=True)
    store.get("100")[:] = 0
    shutil.rmtree(own / "fc")
    assert np.array_equal(store.get("100"), FC[0])
    with pytest.raises(KeyError, match=r"101\.npy does not exist"):
        store.get("101")


def test_an_lmdb_directory_is_read_and_nothing_in_it_is_unpickled(tmp_path):
    np.savez(file := io.BytesIO(), z=np.asfortranarray(ATT[0]))
    with lmdb.open(str(tmp_path / "att.lmdb")) as database, database.begin(write=True) as transaction:
        transaction.put(b"7", file.getvalue())
        transaction.put(b"__keys__", pickle.dumps(Payload(tmp_path / "ran")))
    assert np.array_equal(HybridLoader(tmp_path / "att.lmdb", ".npz").get("7"), ATT[0])
    assert not (tmp_path / "ran").exists()


def test_files_that_hold_code_are_refused(tmp_path):
    torch.save({"1": Payload(tmp_path / "ran")}, tmp_path / "fc.pth")
    np.save(tmp_path / "1.npy", np.array([Payload(tmp_path / "ran")]))
    for path, name in ((tmp_path / "fc.pth", "fc.pth"), (tmp_path, "1.npy")):
        with pytest.raises(InputError, match=name):
            HybridLoader(path, ".npy").get("1")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("keep", [0, 0.5])
@pytest.mark.parametrize(
    "name", ["fc/101.npy", "att/101.npz", "fc.lmdb", "att.h5", "att.pth", "toy.json", "toy_label.h5"]
)
def test_a_cut_off_file_is_named(own, name, keep):
    data = (own / name).read_bytes()
    (own / name).write_bytes(data[: int(len(data) * keep)])
    ending = os.path.splitext(name)[1] if re.match(r"(fc|att)\.", name) else ""
    with pytest.raises(InputError, match=name):
        DataLoader(options(own, ending)).get_batch("val")


@given(st.data())
def test_a_changed_byte_of_an_npz_never_gives_other_values(toy, tmp_path_factory, data):
    content = bytearray((toy / "att/100.npz").read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    folder = tmp_path_factory.mktemp("changed")
    (folder / "100.npz").write_bytes(content)
    try:
        assert np.array_equal(HybridLoader(folder, ".npz").get("100"), ATT[0])
    except InputError as error:
        assert "100.npz" in str(error)


def test_files_that_disagree_are_named(own):
    np.save(own / "box/101.npy", BOXES[0])
    with pytest.raises(InputError, match=r"box/101\.npy has shape"):
        DataLoader(options(own, use_box=1)).get_batch("val")
    np.savez(own / "att/104.npz", feat=np.ones((2, WIDTH + 1)))
    with pytest.raises(InputError, match=r"104\.npz gives 7 columns"):
        DataLoader(options(own)).get_batch("val")
    (own / "toy.json").write_text('{"images": [{"id": 1}]}')
    with pytest.raises(InputError, match=r"toy_label\.h5 has captions for 10 images"):
        Dataset(options(own))


def test_boxes_are_appended_and_rows_sorted_by_area_stably(toy):
    _, att, *_ = Dataset(options(toy, use_box=1))[2, 1, False]
    assert np.array_equal(att[:, :WIDTH], ATT[2][[1, 0, 2, 3]])
    np.testing.assert_allclose(att[0, WIDTH:], [0.2, 0, 1, 0.5, 0.4], rtol=1e-6)


def test_a_zero_row_normalises_to_zero(own):
    np.savez(own / "att/100.npz", feat=np.float32([[0, 0], [3, 4]]))
    np.save(own / "box/100.npy", np.float32([[0, 0, 0, 0], [0, 0, 0, 0]]))
    _, att, *_ = Dataset(options(own, use_box=1, norm_att_feat=1, norm_box_feat=1))[0, 1, False]
    np.testing.assert_allclose(att, [[0] * 7, [0.6, 0.8, 0, 0, 0, 0, 0]])


@pytest.mark.parametrize("changes", [{}, {"use_box": 1}, {"use_att": False}])
def test_a_missing_fc_is_the_mean_of_att_whatever_else_is_on(own, changes):
    (own / "fc/104.npy").unlink()
    batch = DataLoader(options(own, **changes)).get_batch("val")
    np.testing.assert_allclose(batch["fc_feats"], [FC[1], ATT[4].mean(0), FC[6]], atol=1e-6)


def test_disabled_features_and_labels_have_no_size(toy):
    opt = options(toy, ".absent.lmdb", use_fc=False, use_att=False, input_label_h5="none")
    batch = DataLoader(opt).get_batch("val")
    assert (batch["fc_feats"].shape, batch["att_feats"].shape, batch["att_masks"]) == (
        (3, 0),
        (3, 0, 0),
        None,
    )
    assert batch["labels"].tolist() == [[[0, 0, 0]] * 5] * 3
    assert batch["gts"] == [[], [], []]


def test_splits(own):
    assert Dataset(options(own)).split_ix["train"] == [0, 2, 3, 7, 9]
    assert Dataset(options(own, train_only=1)).split_ix["train"] == [0, 2, 7, 9]
    (own / "toy.json").write_text('{"images": [{"id": 100}]}')
    assert Dataset(options(own, input_label_h5="none")).split_ix == {"train": [0], "val": [0], "test": [0]}
    (own / "toy.json").write_text('{"images": [{"id": 100, "split": "test"}]}')
    with pytest.raises(InputError, match="no images in the split 'train'"):
        DataLoader(options(own, input_label_h5="none")).get_batch("train")


def test_captions_are_any_contiguous_run_or_draws_with_replacement(toy):
    dataset = Dataset(options(toy))
    runs = {tuple(dataset.get_captions(2, 5)[:, 0]) for _ in range(300)}
    assert runs == {tuple(range(first, first + 5)) for first in range(8, 13)}
    assert len({tuple(dataset.get_captions(0, 3)[:, 0]) for _ in range(300)}) == 2**3


def test_training_covers_each_epoch_once_in_a_new_order(toy):
    loader = DataLoader(options(toy, seed=0))
    batches = [loader.get_batch("train") for _ in range(10)]
    epochs = np.reshape([places(batch) for batch in batches], (6, 5))
    assert (np.sort(epochs) == [0, 2, 3, 7, 9]).all() and len(np.unique(epochs, axis=0)) > 3
    bounds = [(batch["bounds"]["it_pos_now"], batch["bounds"]["wrapped"]) for batch in batches[:6]]
    assert bounds == [(3, False), (1, True), (4, False), (2, True), (5, False), (3, True)]


@pytest.mark.parametrize(("size", "sizes"), [(3, [3, 1, 3, 1]), (2, [2, 2, 2, 2]), (9, [4, 4, 4, 4])])
def test_evaluation_ends_short_and_restarts(toy, size, sizes):
    loader = DataLoader(options(toy, batch_size=size))
    batches = [loader.get_batch("val") for _ in range(5)]
    assert [len(places(batch)) for batch in batches[:4]] == sizes
    assert not any(batch["bounds"]["wrapped"] for batch in batches)
    loader.reset_iterator("val")
    assert places(loader.get_batch("val")) == [1, 4, 6, 8][:size]


@given(st.lists(st.sampled_from(["train", "val"]), max_size=9), st.integers(1, 7), st.integers(0, 3))
def test_a_resume_is_exact_with_any_number_of_threads(toy, steps, size, threads):
    loader = DataLoader(options(toy, ".lmdb", batch_size=size))
    for split in steps:
        loader.get_batch(split)
    resumed = DataLoader(options(toy, ".lmdb", batch_size=size, num_workers=threads))
    resumed.get_batch("train")
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    resumed.load_state_dict(None)
    for split in ["train", "val"] * 3:
        assert plain(resumed.get_batch(split)) == plain(loader.get_batch(split))


def test_the_originals_states_load(toy):
    loader = DataLoader(options(toy))
    state = {split: {"index_list": ix, "iter_counter": -1} for split, ix in loader.dataset.split_ix.items()}
    state["train"] = {"index_list": [9, 7, 3, 2, 0], "iter_counter": 1}
    loader.load_state_dict(state)
    assert places(loader.get_batch("train")) == [7, 3, 2]
    assert places(loader.get_batch("val")) == [1, 4, 6]
    state["train"]["iter_counter"] = -2
    loader.load_state_dict(state)
    assert loader.get_batch("train")["bounds"] == {"it_pos_now": 1, "it_max": 5, "wrapped": True}

    before = copy.deepcopy(loader.state_dict())
    state["test"]["index_list"] = [4]
    with pytest.raises(InputError, match="not of this split"):
        loader.load_state_dict(state)
    assert loader.state_dict() == before


def test_the_order_is_fixed_for_good():
    sampler = MySampler(range(6), shuffle=True, wrap=True, seed=1)
    assert [next(sampler)[0] for _ in range(12)] == [1, 0, 3, 5, 4, 2, 4, 1, 0, 5, 2, 3]


def test_a_broken_state_is_refused(toy):
    loader = DataLoader(options(toy))
    whole = loader.state_dict()
    changes = [{name: value} for name in whole["val"] for value in (None, "x", float("inf"), [[]])]
    for state in ("", [], {"train": 3}, *(whole | {"val": whole["val"] | change} for change in changes)):
        with pytest.raises(InputError, match="saved state"):
            loader.load_state_dict(state)
        assert loader.state_dict() == whole


def test_a_state_is_plain_and_the_callers_own(toy):
    sampler = MySampler(np.arange(3), shuffle=False, wrap=False)
    sampler.state_dict()["index_list"].clear()
    assert json.dumps(sampler.state_dict()["index_list"]) == "[0, 1, 2]"
    assert places(DataLoader(options(toy, num_workers=None)).get_batch("val")) == [1, 4, 6]


def test_nothing_starts_before_the_first_batch(toy):
    before = set(threading.enumerate())
    loader = DataLoader(options(toy, ".absent.lmdb"))
    assert set(threading.enumerate()) <= before
    with pytest.raises(InputError, match=r"att\.absent\.lmdb does not exist"):
        loader.get_batch("train")


@pytest.mark.parametrize("ending", [".lmdb", ".h5"])
def test_the_dataset_serves_pytorchs_workers_after_its_stores_are_open(toy, ending):
    dataset = Dataset(options(toy, ending))
    dataset[0, 1, False]
    loader = torch.utils.data.DataLoader(
        pickle.loads(pickle.dumps(dataset)),
        4,
        sampler=MySampler(dataset.split_ix["val"], shuffle=False, wrap=False),
        num_workers=1,
        collate_fn=lambda items: dataset.collate_func(items, "val"),
        multiprocessing_context="fork",
    )
    (batch,) = loader
    assert np.array_equal(batch["fc_feats"], FC[[1, 4, 6, 8]])


def golden_options(golden_dir, ending="", **changes):
    folder = golden_dir / "captioning"
    given = {f"input_{name}_dir": f"{folder}/toy_{name}{ending}" for name in ("fc", "att", "box")}
    given |= {"input_json": folder / "toytalk.json", "input_label_h5": folder / "toytalk_label.h5"}
    return options(folder, **given | changes)


def check_golden(golden_dir, name, batch, atol=0.0):
    expected = dict(np.load(golden_dir / f"captioning/{name}.npz"))
    arrays = {key: value.numpy() for key, value in batch.items() if torch.is_tensor(value)}
    arrays |= {f"gts_{place}": captions for place, captions in enumerate(batch["gts"])}
    assert arrays.keys() == expected.keys()
    for key, array in arrays.items():
        np.testing.assert_allclose(array, expected[key], rtol=0, atol=atol, strict=True)
    facts = json.loads((golden_dir / "captioning/batches.json").read_text())[name]
    assert (batch["bounds"], batch["infos"]) == (facts["bounds"], facts["infos"])


def test_golden_batches_from_lmdb(golden_dir):
    loader = DataLoader(golden_options(golden_dir, ".lmdb"))
    for name in ("batch_val_0", "batch_val_1", "batch_test_0"):
        check_golden(golden_dir, name, loader.get_batch(name.split("_")[1]))
    facts = json.loads((golden_dir / "captioning/batches.json").read_text())
    assert loader.dataset.split_ix == facts["split_ix"]
    assert [loader.get_batch("train")["bounds"] for _ in range(5)] == facts["train_bounds"]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("box", {"use_box": 1, "norm_att_feat": 1}),
        ("boxnorm", {"use_box": 1, "norm_box_feat": 1}),
        ("nofc", {"input_fc_dir": "absent"}),
    ],
)
def test_golden_batches_from_directories(golden_dir, name, changes):
    dataset = Dataset(golden_options(golden_dir, **changes))
    items = [dataset[ix, place, False] for place, ix in enumerate(dataset.split_ix["val"][:3], 1)]
    check_golden(golden_dir, f"batch_val_0_{name}", dataset.collate_func(items, "val"), atol=1e-6)
