import pickle
import shutil

import h5py
import numpy as np
import pytest
import torch

from shardmill.compat.icgan import class_weights, get_dataloader, get_dataset_hdf5
from shardmill.errors import InputError
from support.research import datasets, upload

LABELS = np.array([0] * 9 + [1] * 2 + [3])
COUNT, K = len(LABELS), 3
XY, FEATS = "toy4_xy.hdf5", "toy4_feats_classification_resnet50.hdf5"
NNS = "toy4_feats_classification_resnet50_nn_k3.hdf5"

rng = np.random.default_rng(0)
IMAGES = rng.integers(256, size=(COUNT, 3, 4, 4), dtype=np.uint8)
VECTORS = rng.normal(size=(2, COUNT, 5))
UNITS = VECTORS / np.linalg.norm(VECTORS, axis=2, keepdims=True)
DISTANCES = np.linalg.norm(UNITS[0, :, None] - UNITS[0], axis=2)
NEIGHBORS, RADII = np.argsort(DISTANCES)[:, 1 : K + 1], np.sort(DISTANCES)[:, K]
CONTENTS = {
    XY: {"imgs": IMAGES, "labels": LABELS},
    FEATS: {"feats": VECTORS[0], "feats_hflip": VECTORS[1]},
    NNS: {"sample_nns": NEIGHBORS, "sample_nns_radius": RADII},
}


def write(path, arrays):
    with h5py.File(path, "w") as file:
        file.update({name: array for name, array in arrays.items() if array is not None})


@pytest.fixture
def folder(tmp_path):
    np.random.seed(0)
    for name, arrays in CONTENTS.items():
        write(tmp_path / name, arrays)
    return tmp_path


def toy(folder, **changes):
    return get_dataset_hdf5(4, folder, **{"which_dataset": "toy", "instance_cond": True, "k_nn": K} | changes)


def row_of(image):
    (row,) = np.flatnonzero(np.isclose(IMAGES / 127.5 - 1, image, atol=1e-6).all((1, 2, 3)))
    return row


def side_and_row_of(feature):
    (found,) = np.argwhere(np.isclose(UNITS, np.asarray(feature), atol=1e-6).all(2))
    return tuple(found)


@pytest.mark.parametrize(("preload", "dtype"), [(False, np.float64), (True, torch.float32)])
def test_an_instance_comes_with_any_neighbours_image(folder, preload, dtype):
    dataset = toy(folder, load_in_mem_feats=preload)
    shown = set()
    for image, label, feature, radius in (dataset[5] for _ in range(30)):
        shown.add(row_of(image))
        assert (label, side_and_row_of(feature), radius) == (LABELS[row_of(image)], (0, 5), RADII[5])
        assert (image.dtype, type(label), feature.dtype, type(radius)) == (
            torch.float32,
            int,
            dtype,
            np.float64,
        )
    assert shown == set(NEIGHBORS[5])


def test_nnclass_balance_reverses_the_roles(folder):
    dataset = toy(folder, which_nn_balance="nnclass_balance")
    instances = set()
    for image, label, feature, radius in (dataset[11] for _ in range(30)):
        instances.add(row := side_and_row_of(feature)[1])
        assert (row_of(image), label, radius) == (11, 3, RADII[row])
    assert instances == set(NEIGHBORS[11])


@pytest.mark.parametrize("preload", [False, True])
def test_feature_augmentation_flips_half_the_time_preloaded_or_not(folder, preload):
    dataset = toy(folder, feature_augmentation=True, load_in_mem_feats=preload)
    assert 70 < sum(side_and_row_of(dataset[0][2])[0] for _ in range(200)) < 130


def test_items_hold_only_what_is_asked_for(folder):
    assert len(toy(folder, class_cond=False)[0]) == 3
    image, label = toy(folder, instance_cond=False, batch_size=8)[9]
    assert (row_of(image), label) == (9, 1)
    dataset = toy(folder, instance_cond=False, class_cond=False, augment=True)
    assert {dataset[9].numpy().tobytes() for _ in range(20)} == {
        i.numpy().tobytes() for i in (image, image.flip(2))
    }


def test_compute_nns_needs_no_neighbours_file(folder):
    (folder / NNS).unlink()
    dataset = toy(folder, compute_nns=True, load_in_mem_feats=True, ddp=False)
    assert np.array_equal(dataset.sample_nns, NEIGHBORS)
    np.testing.assert_allclose(dataset.kth_values, np.sort(DISTANCES)[:, : K + 1], atol=1e-6)
    with pytest.raises(InputError, match="from 1 to 11"):
        toy(folder, compute_nns=True, k_nn=COUNT)


@pytest.mark.parametrize(
    ("changes", "stem"),
    [
        ({"which_dataset": "imagenet", "longtail": True}, "ILSVRC4longtail"),
        ({"which_dataset": "imagenet_lt"}, "ILSVRC4longtail"),
        ({"which_dataset": "imagenet_lt", "longtail": False, "split": "val"}, "ILSVRC4_val"),
        ({"which_dataset": "coco", "split": "val", "test_part": True}, "COCO4_val_test"),
    ],
)
def test_options_choose_the_files(folder, changes, stem):
    shutil.move(folder / XY, folder / f"{stem}_xy.hdf5")
    assert np.array_equal(toy(folder, instance_cond=False, **changes).labels, LABELS)


@pytest.mark.parametrize("preload", [False, True])
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (XY, {"imgs": IMAGES[1:]}),
        (XY, {"imgs": IMAGES / 255}),
        (XY, {"labels": None}),
        (FEATS, {"feats": VECTORS[0, 1:]}),
        (FEATS, {"feats": VECTORS[0] * np.arange(COUNT)[:, None], "feats_hflip": VECTORS[1] * np.nan}),
        (FEATS, {"feats_hflip": None}),
        (NNS, {"sample_nns": NEIGHBORS - 1}),
        (NNS, {"sample_nns_radius": RADII[1:]}),
    ],
)
def test_a_malformed_file_is_named(folder, name, changes, preload):
    write(folder / name, CONTENTS[name] | changes)
    with pytest.raises(InputError, match=name):
        toy(folder, feature_augmentation=True, load_in_mem_feats=preload)[0]


@pytest.mark.parametrize("name", CONTENTS)
def test_a_cut_off_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(InputError, match=f"{name} is not a valid HDF5 file"):
        toy(folder)
    (folder / name).unlink()
    with pytest.raises(InputError, match=f"{name} does not exist; `shardmill icgan"):
        toy(folder)


@pytest.mark.parametrize("changes", [{"which_nn_balance": "other"}, {"kmeans_subsampled": 10}])
def test_options_that_would_change_the_data_are_never_ignored(folder, changes):
    with pytest.raises(InputError, match=next(iter(changes))):
        toy(folder, **changes)


def test_s3_and_workers(folder, bucket):
    dataset = pickle.loads(pickle.dumps(toy(upload(folder, f"{bucket}/toy"))))
    dataset[0]
    ((images, labels, features, radii),) = get_dataloader(dataset, COUNT, num_workers=1, shuffle=False)
    assert all(row_of(image) in NEIGHBORS[row] for row, image in enumerate(images))
    assert labels.dtype == torch.int64 and np.allclose(features, UNITS[0]) and np.array_equal(radii, RADII)


def test_the_generator_gets_labels_and_features_that_belong_together(folder):
    dataset = toy(folder)
    labels, features = dataset.sample_conditioning_instance_balance(20, weights=np.arange(COUNT) == 11)
    assert {side_and_row_of(feature) for feature in features} == {(0, 11)}
    assert set(labels.tolist()) == set(LABELS[NEIGHBORS[11]])
    labels, features = dataset.sample_conditioning_nnclass_balance(20, weights=[0, 0, 0, 2], num_classes=4)
    assert labels.tolist() == [3] * 20 and features.dtype == torch.float32
    assert {side_and_row_of(feature)[1] for feature in features} == set(NEIGHBORS[11])


@pytest.mark.parametrize(
    ("arguments", "shares"),
    [
        ((), [1, 1, 0, 1]),
        ((1,), [9, 2, 0, 1]),
        ((2,), [3, 2**0.5, 0, 1]),
        ((0.5, [1, 2, 3, 4]), [1, 4, 0, 16]),
    ],
)
def test_class_probabilities(arguments, shares):
    weights = class_weights(LABELS, *arguments)
    np.testing.assert_allclose(np.bincount(LABELS, weights), np.divide(shares, sum(shares)))
    assert len(set(weights[:9].tolist())) == 1


@pytest.mark.parametrize("changes", [{}, {"world_size": 1}, {"use_checkpointable_sampler": True}])
def test_balancing_draws_every_class_as_often(folder, changes):
    torch.manual_seed(0)
    sampler = get_dataloader(toy(folder), num_workers=0, use_balanced_sampler=True, **changes).sampler
    drawn = []
    for epoch in range(200):
        if changes:
            sampler.set_epoch(epoch)
        drawn.append(list(sampler))
    drawn = np.array(drawn)
    assert drawn.shape == (200, COUNT)
    np.testing.assert_allclose(
        np.bincount(LABELS[drawn].ravel()) / drawn.size, [1 / 3, 1 / 3, 0, 1 / 3], atol=0.04
    )


def test_a_checkpointable_order_resumes_and_is_shared_among_ranks(folder):
    def sampler(**changes):
        return get_dataloader(toy(folder), num_workers=0, use_checkpointable_sampler=True, **changes).sampler

    running, generator = sampler(), torch.Generator().manual_seed(0)
    epochs = [list(running) for _ in range(3)]
    assert epochs == [torch.randperm(COUNT, generator=generator).tolist() for _ in range(3)]
    running.set_epoch(1)
    assert list(running) == epochs[1]
    assert list(sampler(start_epoch=2, world_size=3, rank=1)) == epochs[2][1::3]


def test_ranks_share_out_balanced_draws_that_the_epoch_seeds(folder):
    sampler = get_dataloader(toy(folder), 1, 0, use_balanced_sampler=True, world_size=5, rank=2).sampler
    sampler.set_epoch(7)
    draws = torch.multinomial(class_weights(LABELS), COUNT, True, generator=torch.Generator().manual_seed(7))
    assert list(sampler) == list(sampler) == draws[[2, 7, 0]].tolist()


def test_golden_neighbours(golden_dir):
    given = {"which_dataset": "toy", "instance_cond": True, "k_nn": 20}
    dataset = get_dataset_hdf5(16, golden_dir / "ic_gan", compute_nns=True, **given)
    expected = datasets(golden_dir / "ic_gan/toy16_feats_classification_resnet50_nn_k20.hdf5")
    assert np.array_equal(dataset.sample_nns, expected["sample_nns"])
    np.testing.assert_allclose(dataset.kth_values[:, 20], expected["sample_nns_radius"], atol=1e-6, rtol=0)
    assert get_dataset_hdf5(16, golden_dir / "ic_gan", **given)[3][3] == expected["sample_nns_radius"][3]
