import gc
import multiprocessing
import pickle
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from shardmill.errors import DamagedError, InputError
from shardmill.images import decode
from shardmill.loaders import Augment, ShardDataset, catalog
from shardmill.loaders.batches import Normaliser
from shardmill.loaders.order import hashed
from shardmill.loaders.rendering import draw, prepare
from shardmill.loaders.views import View, choose_views
from support.loading import ids_of, pixels_of, small_loader
from support.pictures import encoded, picture
from support.versions import GENERAL_FORMATS, labelled, output, publish, sample_id, vector_of

TRAIN_IDS = sorted(map(sample_id, range(50)))


def rendered(data, size, view, side):
    draw(prepare(data, size, View(*view, 0, 0, side, side)), out := np.empty((3, side, side), np.uint8))
    return out


def test_a_batch_holds_normalised_images_labels_and_ids(pets):
    loader = small_loader(pets, split="val", image_size=24)
    (batch,) = loader
    assert (len(loader), loader.classes) == (1, ["cat", "dog", "eel"])
    assert set(batch) == {"image", "label", "id", "repeated"}
    assert batch["image"].is_contiguous() and batch["label"].dtype == torch.int64
    steps = [transforms.Resize(24), transforms.CenterCrop(24), transforms.ToTensor()]
    reference = transforms.Compose([*steps, transforms.Normalize(loader.mean, loader.std)])
    for number, sample in enumerate(labelled(7, start=50), 50):
        row = batch["id"].index(sample_id(number))
        assert batch["label"][row] == number % 3
        assert (batch["image"][row] - reference(decode(sample["data"]))).abs().mean() < 0.04


@pytest.mark.parametrize("format", GENERAL_FORMATS)
def test_every_format_gives_the_same_pixels(pets, format):
    batches = list(small_loader(pets, format=format))
    assert sorted(ids_of(batches)) == TRAIN_IDS
    assert pixels_of(batches) == pixels_of(small_loader(pets))


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_change_nothing(pets, context):
    plain = small_loader(pets, batch_size=3)
    parallel = small_loader(
        pets, batch_size=3, num_workers=1 + (context == "fork"), multiprocessing_context=context
    )
    for loader in (plain, parallel):
        next(iter(loader))
    # Batches that are kept must not change when their slot is used again.
    assert list(pixels_of(list(parallel)).items()) == list(pixels_of(plain).items())


def test_workers_end_with_their_loader(pets):
    before = set(multiprocessing.active_children())
    gc.disable()
    try:
        loader = small_loader(pets, num_workers=2)
        next(iter(loader))
        assert len(set(multiprocessing.active_children()) - before) == 2
        del loader
        assert set(multiprocessing.active_children()) <= before
    finally:
        gc.enable()


def test_a_loader_in_use_can_be_pickled(pets):
    loader = small_loader(pets, num_workers=1)
    list(loader)
    assert pixels_of(pickle.loads(pickle.dumps(loader))) == pixels_of(loader)


def test_uint8_and_other_statistics(pets):
    (raw,) = small_loader(pets, split="val", dtype=torch.uint8, image_size=(12, 20))
    (half,) = small_loader(
        pets, split="val", dtype=torch.float16, image_size=(12, 20), mean=[0.5] * 3, std=[0.5] * 3
    )
    assert (raw["image"].dtype, raw["image"].shape) == (torch.uint8, (7, 3, 12, 20))
    torch.testing.assert_close(half["image"], (raw["image"] / 127.5 - 1).half())


def test_a_device_gets_every_tensor_and_normalises_there(pets):
    loader = small_loader(pets, device="meta")
    batch = next(iter(loader))
    assert (batch["image"].device.type, batch["label"].device.type) == ("meta", "meta")
    assert (batch["image"].dtype, loader.state_dict()["position"]) == (torch.float32, 8)


def test_both_ways_of_normalising_agree():
    pixels = torch.randint(256, (2, 3, 4, 4), dtype=torch.uint8)
    normaliser = Normaliser((0.1, 0.5, 0.9), (0.2, 0.3, 0.4), torch.float32)
    torch.testing.assert_close(normaliser.on_device(pixels), normaliser.from_slot(pixels.numpy()))


def test_crops_are_drawn_as_torchvision_draws_them():
    torch.manual_seed(0)
    image = Image.new("RGB", (500, 200))
    theirs = np.array(
        [transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1500)]
    )
    views = choose_views(np.tile(image.size, (20_000, 1)), hashed(np.arange(20_000)), (224, 224), Augment())
    assert (views[:, :2] >= 0).all() and (views[:, :2] + views[:, 2:4] <= image.size).all()
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(statistic(views[:, [1, 0, 3, 2]], 0), statistic(theirs, 0), rtol=0.08)
    assert 0.48 < views[:, 4].mean() < 0.52


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    "view",
    [[0, 0, 803, 601, 0, 8], [310, 207, 493, 394, 1, 4], [100, 50, 70, 90, 1, 2], [5, 9, 20, 16, 0, 1]],
)
def test_a_view_is_the_crop_of_the_whole_picture(view, format):
    image = picture(3, (803, 601))
    found = rendered(encoded(image, format, quality=95), [803, 601], view, 32)
    left, top, width, height, flip, _ = view
    expected = np.asarray(
        image.crop((left, top, left + width, top + height)).resize((32, 32), Image.BILINEAR)
    )
    assert np.abs(found.transpose(1, 2, 0) - expected[:, :: -1 if flip else 1].astype(int)).mean() < 4


@pytest.mark.parametrize("options", [{"subsampling": 2}, {"restart_marker_rows": 1}, {"progressive": True}])
def test_stopping_below_the_view_changes_no_pixel(options):
    data = encoded(picture(1, (90, 70)), **options)
    whole = np.asarray(decode(data)).transpose(2, 0, 1)
    for top in range(55):
        found = rendered(data, [90, 70], [7, top, 16, 16, 0, 1], 16)
        assert np.array_equal(found, whole[:, top : top + 16, 7:23])


def test_memory_is_used_again_only_when_nothing_shares_it():
    normaliser = Normaliser((0, 0, 0), (1, 1, 1), torch.float32)
    kept = normaliser.from_slot(np.zeros((2, 3, 4, 4), np.uint8))[1, 0].numpy()
    places = {normaliser.from_slot(np.full((2, 3, 4, 4), 255, np.uint8)).data_ptr() for _ in range(9)}
    assert len(places) == 1 and not kept.any()


def test_images_of_any_shape_and_mode_load(tmp_path):
    shapes = [((1, 1), "RGB"), ((900, 2), "L"), ((3, 700), "CMYK"), ((257, 255), "L")]
    samples = [{"data": encoded(Image.new("RGB", size, "gray").convert(mode))} for size, mode in shapes]
    version = publish(tmp_path, samples)
    for augment in (False, True):
        (batch,) = small_loader(version.uri, dtype=torch.uint8, augment=augment)
        assert (batch["image"].int() - 128).abs().max() <= 2
        assert batch["label"].tolist() == [-1] * 4


def test_a_transform_is_seeded_by_sample_and_leaves_global_generators_alone(pets):
    transform = transforms.Compose([transforms.RandomCrop(9), transforms.ToTensor()])
    before = torch.get_rng_state()
    loader = small_loader(pets, transform=transform)
    first, second = pixels_of(loader), pixels_of(loader)
    assert torch.equal(before, torch.get_rng_state())
    assert first != second
    assert first == pixels_of(small_loader(pets, transform=transform, batch_size=5, num_workers=1))


def test_a_transform_may_give_pictures_or_ragged_tensors(pets):
    assert next(iter(small_loader(pets, transform=transforms.Grayscale())))["image"].shape == (8, 1, 48, 64)
    ragged = next(iter(small_loader(pets, transform=lambda image: torch.zeros(np.random.randint(1, 99)))))
    assert isinstance(ragged["image"], list) and len(ragged["image"]) == 8


def test_a_transform_may_give_several_views(pets):
    def images(transform):
        return next(iter(small_loader(pets, transform=transform)))["image"]

    large, small = images(lambda image: (image, image.resize((5, 4))))
    assert (large.shape, small.shape) == ((8, 3, 48, 64), (8, 3, 4, 5))
    ragged = images(lambda image: {"view": torch.zeros(np.random.randint(1, 99))})
    assert [list(result) for result in ragged] == [["view"]] * 8
    # An empty pipeline is false, and still a transform.
    assert images(torch.nn.Sequential()).shape == (8, 3, 48, 64)


@pytest.mark.parametrize("format", GENERAL_FORMATS)
def test_captions_boxes_and_features_come_along(tmp_path, format):
    image = Image.new("RGB", (200, 120))
    image.paste("white", (30, 20, 110, 70))
    box = {"label": "dog", "bbox": [30.0, 20.0, 80.0, 50.0]}
    samples = [
        {
            "data": encoded(image, "PNG"),
            "captions": ["a", "b"],
            "labels": ["dog"],
            "objects": [box],
            "repeat": 20,
        }
    ]
    samples += labelled(1)
    uri = publish(tmp_path, samples, [output(format, features=True, resize=60)]).uri
    (batch,) = small_loader(uri, batch_size=21, image_size=64, dtype=torch.uint8)
    assert len({image.numpy().tobytes() for image in batch["image"]}) > 15
    for row, id in enumerate(batch["id"]):
        assert np.array_equal(batch["features"][row], vector_of(id))
        assert batch["captions"][row] == (["a", "b"] if id == sample_id(0) else [])
        assert batch["labels"][row].tolist() == [0, id == sample_id(0)]
        if id == sample_id(1):
            assert batch["boxes"][row].shape == (0, 4)
            continue
        drawn = torch.zeros(64, 64, dtype=torch.bool)
        for left, top, right, bottom in batch["boxes"][row].round().int():
            drawn[top:bottom, left:right] = True
            assert batch["box_labels"][row].tolist() == [1]
        assert (drawn != (batch["image"][row, 0] > 127)).float().mean() < 0.04
    item = ShardDataset(uri, where={"id": sample_id(0)})[-1]
    assert (item["boxes"].tolist(), item["captions"]) == ([[15, 10, 55, 35]], ["a", "b"])
    assert np.array_equal(item["features"], vector_of(sample_id(0)))


def test_a_filter_chooses_samples(pets):
    dogs = sorted(map(sample_id, range(1, 50, 3)))
    assert sorted(ids_of(small_loader(pets, where={"label": "dog"}))) == dogs
    for ids in (np.array(dogs), frozenset(dogs), pa.chunked_array([dogs]), dict.fromkeys(dogs).keys()):
        assert sorted(small_loader(pets, where={"id": ids}).samples["id"].to_pylist()) == dogs
    assert sorted(ids_of(small_loader(pets, where=pc.field("position") < 5))) == sorted(
        map(sample_id, range(5))
    )


def test_weights_set_how_often_classes_come(tmp_path):
    samples = labelled(36, ["cat"]) + labelled(4, ["dog"], start=36)
    uri = publish(tmp_path, [sample | {"user.w": int(sample["label"] == "dog")} for sample in samples]).uri

    def dogs(weights):
        return Counter(torch.cat([batch["label"] for batch in small_loader(uri, weights=weights)]).tolist())[
            1
        ]

    assert 16 <= dogs("balanced") == dogs({"dog": 9}) <= 24
    assert dogs("w") == 40
    assert dogs([label == "cat" for label in small_loader(uri).samples["label"].to_pylist()]) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "test"}, "no split 'test'; choose one of train, val"),
        ({"format": "coco"}, "choose one of webdataset, hdf5"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"image_size": 2.5}, "image_size is 2.5"),
        ({"rank": 2, "world_size": 2}, "rank is 2"),
        ({"world_size": 2.0}, "world_size is 2.0"),
        ({"rank": "1"}, "rank is '1'"),
        ({"std": (1, 1, 0)}, "std"),
        ({"mean": 0.5}, "mean is 0.5"),
        ({"mean": (0, 0, np.nan)}, "three numbers"),
        ({"augment": transforms.RandomCrop(9)}, "as `transform`"),
        ({"dtype": "uint8"}, "dtype is 'uint8'"),
        ({"where": {"colour": "red"}}, "colour.*their columns are id"),
        ({"where": {"label": "yak"}}, "No sample"),
        ({"where": "colour = 'red'"}, "colour.*its columns are id"),
        ({"where": 7}, "`where`"),
        ({"columns": ["colour"]}, "colour.*choose from id"),
        ({"columns": ["image"]}, "own keys"),
        ({"columns": 3}, "columns is 3"),
        ({"multiprocessing_context": "threads"}, "choose one of"),
        ({"weights": "even"}, "'balanced', or a column"),
        ({"weights": "label"}, "must be numbers"),
        ({"weights": {"yak": 2}}, "'yak'"),
        ({"weights": [1, 2]}, "each of the 50"),
        ({"weights": [-1] * 50}, "negative"),
    ],
)
def test_bad_options_are_named(pets, options, message):
    with pytest.raises(InputError, match=message):
        small_loader(pets, **options)


@pytest.mark.parametrize(
    ("format", "workers"), [("webdataset", 1), ("hdf5", 0), ("lmdb", 0), ("huggingface", 0)]
)
def test_a_corrupt_record_names_shard_and_sample(tmp_path, format, workers):
    samples = labelled(5)
    uri = publish(tmp_path, samples, [output(format)]).uri
    (shard,) = Path(uri, format).glob("train-*")
    data = samples[2]["data"]
    shard.write_bytes(shard.read_bytes().replace(data, data[:-20] + bytes([data[-20] ^ 1]) + data[-19:]))
    with pytest.raises(DamagedError, match=f"{shard.name} is corrupt at sample {sample_id(2)}"):
        list(small_loader(uri, num_workers=workers))
    shard.unlink()
    with pytest.raises(DamagedError, match=f"{shard.name} is missing"):
        list(small_loader(uri, num_workers=workers))


def test_an_index_that_is_not_the_published_one_is_refused(tmp_path):
    ours, other = (
        Path(publish(tmp_path, labelled(3, classes)).uri, "webdataset/_index.parquet")
        for classes in (["cat", "dog"], ["dog", "cat"])
    )
    ours.write_bytes(other.read_bytes())
    with pytest.raises(DamagedError, match=r"_index\.parquet is corrupt"):
        small_loader(ours.parents[1])
    ours.unlink()
    with pytest.raises(DamagedError, match=r"_index\.parquet is missing"):
        small_loader(ours.parents[1])


def test_a_piece_of_tiny_images_is_no_larger_than_others(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "_BLOCK_BYTES", 8000)
    monkeypatch.setattr(catalog, "_FEWEST_BLOCKS", 1)
    found = catalog.Catalog(publish(tmp_path, labelled(30, size=(8, 8))), "train", None, None)
    assert all(record.piece.end - record.piece.start < 10_000 for record in found.records(np.arange(30)))


def test_the_dataset_serves_a_data_loader(pets):
    dataset = ShardDataset(pets, transform=transforms.ToTensor(), format="lmdb")
    stored = {sample_id(number): sample["data"] for number, sample in enumerate(labelled(50))}
    assert {id: dataset.read(row) for row, id in enumerate(dataset.samples["id"].to_pylist())} == stored
    batches = list(DataLoader(pickle.loads(pickle.dumps(dataset)), 25, num_workers=1))
    assert ids_of(batches) == ids_of(small_loader(pets, shuffle=False))
    assert batches[0]["image"].shape == (25, 3, 48, 64)
    with pytest.raises(IndexError):
        dataset[50]


def test_loading_imports_nothing_heavy(pets):
    program = (
        "import sys; from shardmill.loaders import ShardLoader;"
        "list(ShardLoader(sys.argv[1], image_size=8, num_workers=0)); print(*sys.modules)"
    )
    modules = set(subprocess.check_output([sys.executable, "-c", program, pets], text=True).split())
    assert not modules & {
        "prefect",
        "pydantic",
        "s3fs",
        "timm",
        "transformers",
        "torchvision",
        "numba",
        "h5py",
    }
