import json
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import transforms
from torchvision.datasets import ImageFolder

from shardmill.compat.efficientvit import (
    DataProvider,
    ImageNetDataProvider,
    parse_image_size,
    random_drop_data,
)
from shardmill.errors import InputError
from shardmill.store import files
from support.pictures import image_folder, picture
from support.versions import publish


class Numbers:
    """An item is its number, then the size that its transform was built for."""

    def __init__(self, count, transform):
        self.samples, self.targets, self.transform = list(range(count)), np.arange(count), transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index], torch.tensor(self.transform)


class NumberProvider(DataProvider):
    def __init__(self, count, batch_size=4, valid_size=None, n_worker=0, image_size=8, **options):
        self.count = count
        super().__init__(batch_size, None, valid_size, n_worker, image_size, **options)

    def build_train_transform(self, image_size=None):
        return image_size or self.active_image_size

    build_valid_transform = build_train_transform

    def build_datasets(self):
        train, test = (Numbers(self.count, self.active_image_size) for _ in range(2))
        return *self.sample_val_dataset(train, self.active_image_size), test


def numbers(loader):
    return [batch[0].tolist() for batch in loader]


def sizes(loader):
    return [batch[1].unique(dim=0).tolist()[0] for batch in loader]


def provider(folder, **options):
    plain = {"n_worker": 0, "image_size": 16, "train_batch_size": 4, "test_batch_size": 4}
    return ImageNetDataProvider(folder, **plain | options)


@pytest.fixture
def folder(tmp_path):
    image_folder(tmp_path / "photos/train", {"b": 4, "a-b": 2, "a": 3, "a/sub": 2, "a/sub-1": 1})
    image_folder(tmp_path / "photos/val", {"a": 2, "a-b": 1, "b": 2}, seed=1)
    return tmp_path / "photos"


def golden_cases(golden_dir, name):
    return json.loads((golden_dir / "efficientvit" / name).read_text())["cases"]


def test_golden_splits(golden_dir):
    for case in golden_cases(golden_dir, "splits.json"):
        made = NumberProvider(case["n"], valid_size=case["valid_size"], train_ratio=case["train_ratio"])
        assert made.train.dataset.samples == case["train"]
        assert (None if made.valid is made.test else made.valid.dataset.samples) == case["valid"]
        batches = made.build_sub_train_loader(case["recalibration_n_samples"], 1)
        assert sorted(number for (number,) in numbers(batches)) == case["recalibration_sorted"]


def test_golden_resolutions_and_ranks(golden_dir):
    for case in golden_cases(golden_dir, "resolutions.json"):
        made = NumberProvider(4 * case["batches"], image_size=case["image_size"])
        made.set_epoch(case["epoch"])
        assert sizes(made.train) == case["sizes_hw"]
    for case in golden_cases(golden_dir, "distributed.json"):
        for rank, batches in enumerate(case["batches_by_rank"]):
            made = NumberProvider(case["n"], case["batch_size"], num_replicas=case["num_replicas"], rank=rank)
            made.set_epoch(case["epoch"])
            assert numbers(made.train) == batches


def test_golden_evaluation_images(golden_dir, tmp_path):
    expected = np.load(golden_dir / "efficientvit/eval_items.npz")
    for split in ("train", "val"):
        shutil.copytree(golden_dir / "efficientvit/images", tmp_path / split)
    for ratio, name in ((1.0, "images_crop1000"), (0.875, "images_crop0875")):
        ((images, labels),) = provider(tmp_path, rrc_config={"test_crop_ratio": ratio}).test
        np.testing.assert_allclose(images, expected[name], atol=0.02)
        np.testing.assert_array_equal(labels, expected["labels"])


def permuted(items, seed):
    return [
        items[place] for place in torch.randperm(len(items), generator=torch.Generator().manual_seed(seed))
    ]


def test_splits_are_heads_of_seeded_permutations_and_targets_follow():
    made = NumberProvider(30, valid_size=0.2, train_ratio=0.5)
    order = permuted(range(30), 2147483647)
    assert made.valid.dataset.samples == order[:6]
    assert (
        made.train.dataset.samples
        == made.train.dataset.targets.tolist()
        == permuted(order[6:], 937162211)[:12]
    )
    rest, head = random_drop_data(Numbers(5, None), 2, seed=3)
    assert head.samples + rest.samples == permuted(range(5), 3)


class Wrapper:
    """Keeps its items and its transform in another dataset."""

    def __init__(self, inner):
        vars(self)["inner"] = inner

    def __getattr__(self, name):
        if name not in ("samples", "transform"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __setattr__(self, name, value):
        setattr(self.inner, name, value)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def test_the_parts_of_a_wrapped_dataset_leave_each_other_alone():
    class Wrapped(NumberProvider):
        def build_datasets(self):
            return *self.sample_val_dataset(Wrapper(Numbers(self.count, (1, 1))), (2, 2)), None

    made, plain = (kind(30, valid_size=6, image_size=[8, 16]) for kind in (Wrapped, NumberProvider))
    assert sizes(made.build_sub_train_loader(4, 4)) == [[16, 16]]
    assert sizes(made.train) == sizes(plain.train)
    assert (made.train.dataset.transform, sizes(made.valid)[0]) == ((1, 1), [2, 2])
    assert made.train.dataset.samples == plain.train.dataset.samples
    assert numbers(made.valid) == numbers(plain.valid)


def test_resolutions_are_the_same_on_every_rank_with_any_workers_and_stay_with_their_provider():
    options = {"image_size": [24, "16-12", 8], "num_replicas": 2}
    first, second = NumberProvider(80, rank=0, **options), NumberProvider(80, rank=1, n_worker=2, **options)
    other = NumberProvider(3, image_size=[100, 200])
    before = sizes(first.train)
    assert sizes(other.train) in ([[100, 100]], [[200, 200]])
    for made in (first, second):
        made.set_epoch(3)
    other.set_epoch(9)
    draws = torch.randint(3, (10,), generator=torch.Generator().manual_seed(3))
    assert (
        before
        != sizes(first.train)
        == sizes(second.train)
        == [[[8, 8], [16, 12], [24, 24]][d] for d in draws]
    )
    assert (first.data_shape, sizes(first.test)[0]) == ((3, 24, 24), [24, 24])


@given(st.integers(1, 30), st.integers(1, 4), st.integers(2, 5))
def test_ranks_evaluate_each_image_once_in_equal_steps(count, ranks, batch_size):
    shares = [
        numbers(NumberProvider(count, batch_size, num_replicas=ranks, rank=rank).test)
        for rank in range(ranks)
    ]
    assert sorted(number for share in shares for batch in share for number in batch) == list(range(count))
    assert len({len(share) for share in shares}) == 1 or count < ranks


def test_evaluation_is_in_order_and_only_training_drops_the_last_batch():
    made = NumberProvider(6, drop_last=True)
    assert (len(made.train), numbers(made.valid), made.test.batch_size) == (1, [[0, 1, 2, 3], [4, 5]], 4)


def test_recalibration_batches_are_whole_mixed_repeated_and_cached_by_size():
    made = NumberProvider(10, image_size=[8, 16])
    batches = made.build_sub_train_loader(25, 4)
    order = permuted(range(10), 937162211)
    assert (numbers(batches), sizes(batches)) == ([order[:4]] * 2 + [order[4:8]] * 2, [[16, 16]] * 4)
    made.assign_active_image_size(12)
    assert sizes(made.build_sub_train_loader(4, 4)) == [[12, 12]]
    made.assign_active_image_size(16)
    assert made.build_sub_train_loader(25, 4) is batches
    assert made.train.dataset.samples == list(range(10))
    assert [
        len(NumberProvider(7, num_replicas=2, rank=rank).build_sub_train_loader(7, 2)) for rank in (0, 1)
    ] == [1, 1]


def test_a_folder_matches_torchvision(folder):
    picture(0).save(folder / "train/stray.jpg")
    (folder / "train/a/notes.txt").write_text("")
    filters = list(warnings.filters)
    made = provider(folder, rrc_config={"test_crop_ratio": 0.875}, test_batch_size=8)
    assert warnings.filters == filters
    assert made.train.dataset.samples == ImageFolder(str(folder / "train")).samples
    steps = [transforms.Resize(19, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(16)]
    steps += [transforms.ToTensor(), transforms.Normalize(**made.mean_std)]
    plain = torch.utils.data.default_collate(list(ImageFolder(folder / "val", transforms.Compose(steps))))
    torch.testing.assert_close(next(iter(made.test)), plain, rtol=0, atol=0)


def test_training_sizes_evaluation_sizes_and_augmentations(folder):
    torch.manual_seed(0)
    augmented = [{"name": "randaug", "n": 1, "m": 5}, {"name": "erase", "p": 1.0}]
    made = provider(folder, image_size=[12, "20-16"], valid_size=2, data_aug=augmented, train_batch_size=1)
    batches = list(made.train)
    assert {tuple(images.shape) for images, _ in batches} == {(1, 3, 12, 12), (1, 3, 20, 16)}
    assert all((images == 0).any() for images, _ in batches)
    assert not any((images == 0).any() for images, _ in made.valid)
    assert next(iter(made.valid))[0].shape == (2, 3, 20, 16)
    made.assign_active_image_size((10, 30))
    assert (
        {next(iter(loader))[0].shape[1:] for loader in (made.valid, made.test)}
        == {made.data_shape}
        == {(3, 10, 30)}
    )
    pickle.dumps(made.train.plan()[0])


def assert_same_validation(made, folder):
    torch.testing.assert_close(list(made.valid), list(provider(folder, valid_size=5).valid), rtol=0, atol=0)
    torch.testing.assert_close(list(made.test), list(provider(folder).test), rtol=0, atol=0)


def test_a_shardmill_dataset_gives_the_split_of_its_folder(folder, tmp_path):
    rows = []
    for split in ("train", "val"):
        listed = ImageFolder(folder / split)
        rows += [
            {"data": Path(path).read_bytes(), "label": listed.classes[n], "split": split}
            for path, n in listed.samples
        ]
    publish(tmp_path, rows)
    assert_same_validation(provider(tmp_path / "datasets/pets", valid_size=5), folder)


def test_s3_and_an_archive_give_the_same_batches(folder, bucket):
    fs, path = files.filesystem(bucket)
    fs.put(str(folder), f"{path}/photos", recursive=True)
    assert_same_validation(provider(f"{bucket}/photos", valid_size=5, n_worker=1), folder)
    assert_same_validation(provider(shutil.make_archive(folder, "tar", folder), valid_size=5), folder)


def test_a_class_that_val_lacks_does_not_renumber_the_others(folder):
    shutil.rmtree(folder / "val/a")
    assert provider(folder).test.dataset.targets == [1, 2, 2]
    image_folder(folder / "val", {"c": 1})
    with pytest.raises(InputError, match="val/c is not a class of train"):
        provider(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_size": "16x16"}, "image size is '16x16'"),
        ({"image_size": []}, "image size is"),
        ({"valid_size": 12}, "holds out 12 of 12"),
        ({"valid_size": 0}, "valid_size is 0"),
        ({"train_ratio": 0.01}, "leaves none"),
        ({"data_aug": {"name": "mixup"}}, "mixup"),
        ({"rrc_config": {"test_interpolate": "cubic"}}, "test_interpolate is 'cubic'"),
    ],
)
def test_bad_options_are_named(folder, options, message):
    with pytest.raises(InputError, match=message):
        provider(folder, **options)


def test_bad_files_are_named(folder):
    with pytest.raises(InputError, match="nowhere/train does not exist"):
        provider(folder / "nowhere")
    (folder / "val/b/001.jpg").write_text("no picture")
    with pytest.raises(InputError, match=r"val/b/001\.jpg gives no picture"):
        list(provider(folder).test)


def test_sizes_are_height_then_width():
    assert [parse_image_size(size) for size in (8, "8", "8-6", (8, 6))] == [(8, 8), (8, 8), (8, 6), (8, 6)]
