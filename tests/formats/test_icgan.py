import numpy as np
import pytest
import torch
from pydantic import ValidationError
from torchvision.transforms import functional

from shardmill.compat.icgan import get_dataset_hdf5
from shardmill.errors import InputError
from shardmill.formats.icgan_files import Names
from shardmill.recipe.research_outputs import IcganOutput
from support.models import tiny_model
from support.pictures import encoded, picture
from support.research import contents, datasets, layout, plain_network, write_output

SIZES = [(41, 30), (25, 36), (20, 20)]
PICTURES = [picture(number, SIZES[number % 3]) for number in range(9)]
SAMPLES = [
    {
        "data": encoded(image, "PNG"),
        "label": "ba"[number % 2],
        "split": "val" if number in (1, 4, 8) else "train",
    }
    for number, image in enumerate(PICTURES)
]
SAMPLES[2]["status"] = "duplicate"
TRAIN = [0, 3, 5, 6, 7]


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    model = tiny_model(tmp_path_factory.mktemp("model"))
    return {
        "format": "icgan",
        "model": model,
        "resolution": 16,
        "k_nn": 2,
        "chunk_size": 4,
        "compression": True,
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory, output):
    return write_output(tmp_path_factory.mktemp("icgan") / "out", SAMPLES, output)


def plain_features(model, squares, flip=False):
    pixels = torch.stack([functional.to_tensor(square) for square in squares])
    pixels = functional.normalize(pixels, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    pixels = torch.nn.functional.interpolate(pixels, 224, mode="bicubic")
    return plain_network(model)(pixels.flip(-1) if flip else pixels)


@pytest.mark.parametrize(
    ("dataset", "split", "stem"),
    [
        ("imagenet", "train", "ILSVRC64"),
        ("imagenet_lt", "val", "ILSVRC64longtail_val"),
        ("coco", "test", "COCO64_val_test"),
        ("cars", "extra", "cars64_extra"),
    ],
)
def test_names(dataset, split, stem):
    names = Names(dataset, 64, split, "selfsupervised", "resnet50")
    assert names.images == f"{stem}_xy.hdf5"
    assert names.neighbors(5) == f"{stem}_feats_selfsupervised_resnet50_nn_k5.hdf5"


def test_pixels_and_features_are_those_of_the_stated_preprocessing(folder, output):
    squares = [
        functional.resize(functional.center_crop(PICTURES[n], min(PICTURES[n].size)), 16) for n in TRAIN
    ]
    images = datasets(folder / "toy16_xy.hdf5")
    assert np.array_equal(images["imgs"], np.stack(squares).transpose(0, 3, 1, 2))
    assert images["labels"].tolist() == [1, 0, 0, 1, 0]
    features = datasets(folder / "toy16_feats_classification_resnet50.hdf5")
    for name, flip in (("feats", False), ("feats_hflip", True)):
        assert features[name].dtype == np.float64
        np.testing.assert_allclose(features[name], plain_features(output["model"], squares, flip), atol=1e-5)


@pytest.mark.parametrize(("stem", "rows"), [("toy16", 5), ("toy16_val", 3)])
def test_each_split_has_its_own_graph_over_the_rows_written(folder, stem, rows):
    features = datasets(folder / f"{stem}_feats_classification_resnet50.hdf5")["feats"]
    units = features / np.linalg.norm(features, axis=1, keepdims=True)
    distances = np.linalg.norm(units[:, None] - units, axis=2)
    path = folder / f"{stem}_feats_classification_resnet50_nn_k2.hdf5"
    assert np.array_equal(datasets(path)["sample_nns"], np.argsort(distances)[:, 1:3])
    np.testing.assert_allclose(datasets(path)["sample_nns_radius"], np.sort(distances)[:, 2], atol=1e-6)
    assert layout(path)[0] == {
        "sample_nns": ((rows, 2), np.int64, (min(4, rows), 2), "lzf", {}),
        "sample_nns_radius": ((rows,), np.float64, (min(4, rows),), "lzf", {}),
    }


def test_the_bytes_repeat_and_the_dataset_reads_them(folder, output, tmp_path):
    assert contents(folder) == contents(write_output(tmp_path / "again", SAMPLES, output))
    assert len(contents(folder)) == 6
    assert (
        len(get_dataset_hdf5(16, folder, which_dataset="toy", split="val", instance_cond=True, k_nn=2)) == 3
    )


def test_coco_is_not_cropped_and_a_repeated_image_is_not_its_own_neighbour(tmp_path, output):
    changes = {"which_dataset": "coco", "feature_augmentation": False}
    folder = write_output(tmp_path / "out", [SAMPLES[0] | {"repeat": 4}], output | changes)
    whole = functional.resize(PICTURES[0], [16, 16])
    images = datasets(folder / "COCO16_xy.hdf5")
    assert np.array_equal(images["imgs"][3], np.transpose(whole, (2, 0, 1))) and not images["labels"].any()
    (features,) = datasets(folder / "COCO16_feats_classification_resnet50.hdf5").values()
    np.testing.assert_allclose(features, plain_features(output["model"], [whole] * 4), atol=1e-5)
    found = datasets(folder / "COCO16_feats_classification_resnet50_nn_k2.hdf5")
    assert found["sample_nns"].shape == (4, 2) and not (found["sample_nns"] == np.arange(4)[:, None]).any()


def test_too_large_a_k_is_refused_before_writing(tmp_path, output):
    with pytest.raises(InputError, match=r"split 'val' .* has 3 images.* from 1 to 2"):
        write_output(tmp_path / "out", SAMPLES, output | {"k_nn": 3})
    assert not (tmp_path / "out").exists()


def test_selfsupervised_never_falls_back_to_supervised_weights():
    with pytest.raises(ValidationError, match="needs `model`"):
        IcganOutput(feature_extractor="selfsupervised")
