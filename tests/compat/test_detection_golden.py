import json

import numpy as np
import pytest
import torch

from shardmill.compat import detection
from shardmill.compat.detection import samplers
from support.detection import config


@pytest.fixture
def golden(golden_dir):
    return golden_dir / "sagemakercv"


def test_samplers(golden, monkeypatch):
    cases = json.loads((golden / "samplers.json").read_text())

    class Sizes(list):
        get_img_info = list.__getitem__

    dataset = Sizes({"width": width, "height": height} for width, height in cases["sizes_wh"])

    def sampler(rank, ranks, shuffle=True):
        monkeypatch.setattr(samplers, "world", lambda: (rank, ranks))
        return detection.make_data_sampler(dataset, shuffle, True)

    for case in cases["grouped"]:
        batches = detection.make_batch_data_sampler(dataset, case["order"], case["bins"], case["batch_size"])
        assert (list(batches), len(batches)) == (case["batches"], len(case["batches"]))
    for case in cases["distributed"]:
        for rank, indices in enumerate(case["indices_by_rank"]):
            order = sampler(rank, case["world_size"], case["shuffle"])
            order.set_epoch(case["epoch"])
            assert list(order) == indices
    for case in cases["iterations"]:
        if case["start_iter"] == 0:
            order = sampler(case["rank"], case["world_size"])
            batches = detection.make_batch_data_sampler(
                dataset, order, case["bins"], case["batch_size"], case["max_iter"]
            )
            matching = case["epoch_values"][1] if case["rank"] else None
            assert list(batches)[:matching] == case["batches"][:matching]


def assert_target(target, expected):
    assert list(target.size) == expected["size_wh"]
    assert target.get_field("labels").tolist() == expected["labels"]
    np.testing.assert_allclose(target.bbox, np.reshape(expected["bbox"], (-1, 4)), atol=1e-4)
    for mask, rings in zip(target.get_field("masks"), expected["polygons"], strict=True):
        np.testing.assert_allclose(torch.stack(mask.polygons), rings, atol=1e-4)


def test_batches(golden):
    expected, pixels = json.loads((golden / "expected.json").read_text()), np.load(golden / "eval_images.npz")
    cfg = config(golden / "images", golden / "instances.json", test_batch=3, divisible=16)
    (loader,) = detection.make_data_loader(cfg, is_train=False)
    dataset = loader.dataset
    assert dataset.ids == expected["eval_image_ids"]
    assert {str(id): label for id, label in dataset.json_category_id_to_contiguous_id.items()} == expected[
        "category_to_label"
    ]
    for number, ((images, targets, indices), batch) in enumerate(
        zip(loader, expected["eval_batches"], strict=True)
    ):
        assert list(indices) == batch["indices"]
        assert list(map(list, images.image_sizes)) == batch["image_sizes_hw"]
        np.testing.assert_allclose(images.tensors, pixels[f"batch{number}"], atol=1.01)
        np.testing.assert_array_equal(images.tensors == 0, pixels[f"batch{number}"] == 0)
        for target, wanted in zip(targets, batch["targets"], strict=True):
            assert_target(target, wanted)
    for index, wanted in enumerate(expected["eval_targets_flipped"]):
        assert_target(dataset[index][1].transpose(0), wanted)
    crowd_only = 11
    assert detection.make_data_loader(cfg)[0].dataset.ids == [
        id for id in expected["train_image_ids"] if id != crowd_only
    ]


def test_mask_rcnn_takes_a_training_step_on_real_images(data_dir):
    from torchvision.models.detection import MaskRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    coco = data_dir / "coco"
    sizes = {"MIN_SIZE_TRAIN": [128], "MAX_SIZE_TRAIN": 192}
    cfg = config(coco / "train2017", coco / "annotations/instances_train2017.json", divisible=32, **sizes)
    images, targets = next(detection.Prefetcher(detection.make_data_loader(cfg)[0], "cpu"))
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d)
    model = MaskRCNN(backbone, 81, min_size=128, max_size=192, box_batch_size_per_image=8)
    pictures = [
        tensor[:, :h, :w] / 255 for tensor, (h, w) in zip(images.tensors, images.image_sizes, strict=True)
    ]
    truths = [
        {
            "boxes": target.bbox,
            "labels": target.get_field("labels"),
            "masks": torch.stack([mask.convert("mask") for mask in target.get_field("masks")]),
        }
        for target in targets
    ]
    weight = model.roi_heads.mask_predictor.mask_fcn_logits.weight
    before = weight.detach().clone()
    losses = model(pictures, truths)
    sum(losses.values()).backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    assert all(loss.isfinite() for loss in losses.values())
    assert not torch.equal(weight, before)
