import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays

from shardmill.compat.detection import BatchCollator, BoxList, SegmentationMask
from shardmill.compat.detection.outlines import Keypoints, trace
from shardmill.errors import InputError


@pytest.fixture
def target():
    boxes = BoxList([[2, 1, 7, 4], [-5, 6, 30, 9], [25, 2, 28, 5]], (20, 10))
    boxes.add_field("labels", torch.tensor([1, 2, 3]))
    boxes.add_field("names", ["a", "b", "c"])
    outlines = [[[2, 1, 8, 1, 8, 5]], [[0, 6, 9, 6, 9, 9], [12, 6, 15, 6, 15, 9]], []]
    boxes.add_field("masks", SegmentationMask(outlines, (20, 10)))
    points = torch.tensor([[4.0, 2, 2], [6, 3, 1], [0, 0, 0]]).repeat(3, 1, 1)
    boxes.add_field("keypoints", Keypoints(points, (20, 10), ["nose", "left_eye", "right_eye"]))
    return boxes


def first(target):
    """The first object's box, polygon and keypoints."""
    (ring,) = target.get_field("masks").polygons[0].polygons
    return target.bbox[0].tolist(), ring.tolist(), target.get_field("keypoints").keypoints[0].tolist()


def test_masks_and_keypoints_follow_their_boxes(target):
    before = first(target)
    assert first(target.resize((40, 30))) == (
        [4, 3, 14, 12],
        [4, 3, 16, 3, 16, 15],
        [[8, 6, 2], [12, 9, 1], [0, 0, 0]],
    )
    assert first(target.transpose(0)) == (
        [12, 1, 17, 4],
        [17, 1, 11, 1, 11, 5],
        [[15, 2, 2], [0, 0, 0], [13, 3, 1]],
    )
    assert first(target.crop((3, 1, 6, 9))) == (
        [0, 0, 3, 3],
        [-1, 0, 5, 0, 5, 4],
        [[1, 1, 2], [0, 0, 0], [0, 0, 0]],
    )
    assert first(target.transpose(1))[:2] == ([2, 6, 7, 9], [2, 8, 8, 8, 8, 4])
    assert first(target) == before


def test_any_kind_of_field_keeps_its_rows(target):
    target.add_field("scores", np.array([0.1, 0.2, 0.3]))
    target.add_field("tags", ("x", "y", "z"))
    assert (target[1].get_field("scores").tolist(), target[1].get_field("tags")) == ([0.2], ["y"])


def test_modes_count_the_last_pixel(target):
    sized = target.convert("xywh")
    assert (sized.mode, sized.bbox[0].tolist(), sized.fields()) == ("xywh", [2, 1, 6, 4], target.fields())
    assert sized.area().tolist() == target.area().tolist() == [24, 144, 16]
    assert sized.transpose(0).bbox[0].tolist() == [12, 1, 6, 4]
    assert sized.clip_to_image().bbox.tolist() == [[2, 1, 6, 4], [0, 6, 20, 4]]


@pytest.mark.parametrize(
    "item",
    [
        1,
        -2,
        slice(1, 2),
        [1],
        torch.tensor([1]),
        torch.tensor([0, 1, 0]).bool(),
        torch.tensor([0, 1, 0]).byte(),
    ],
)
def test_indexing_takes_every_field_along(target, item):
    chosen = target[item]
    assert (len(chosen), chosen.get_field("labels").tolist(), chosen.get_field("names")) == (1, [2], ["b"])
    (mask,) = chosen.get_field("masks")
    assert [ring.tolist() for ring in mask.polygons] == [[0, 6, 9, 6, 9, 9], [12, 6, 15, 6, 15, 9]]
    assert len(chosen.get_field("keypoints")) == 1


def test_an_empty_target_still_transforms(target):
    empty = target[[]].resize((5, 7)).transpose(0).crop((0, 0, 2, 2)).clip_to_image()
    assert (empty.bbox.shape, list(empty.get_field("masks"))) == ((0, 4), [])


def test_fields_are_copied_by_name_and_move_together(target):
    assert target.copy_with_fields("labels").fields() == ["labels"]
    assert target.copy_with_fields(["masks", "other"], skip_missing=True).fields() == ["masks"]
    with pytest.raises(KeyError):
        target.copy_with_fields("other")
    moved = target.to("meta", non_blocking=True)
    masks, points = moved.get_field("masks"), moved.get_field("keypoints")
    tensors = [moved.bbox, moved.get_field("labels"), masks.polygons[0].polygons[0], points.keypoints]
    assert {tensor.device.type for tensor in tensors} == {"meta"}
    assert target.get_field("masks").polygons[0].polygons[0].is_cpu


@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=9), elements={"max_value": 1}))
def test_traced_polygons_give_back_exactly_the_mask(mask):
    (polygons,) = SegmentationMask([trace(mask)], mask.shape[::-1])
    np.testing.assert_array_equal(polygons.convert("mask"), mask)


def test_padding_takes_the_smallest_shape_that_fits():
    items = [(torch.ones(3, 5, 9), None, 0), (torch.ones(3, 7, 4), None, 1)]
    for collate, shape in [
        (BatchCollator(), (7, 9)),
        (BatchCollator(4), (8, 12)),
        (BatchCollator(4, [(20, 20), (6, 9), (7, 30), (10, 10)]), (10, 10)),
    ]:
        images, _, _ = collate(items)
        assert (images.tensors.shape[2:], images.image_sizes) == (shape, [(5, 9), (7, 4)])
        assert images.tensors.sum() == 3 * (45 + 28)
    with pytest.raises(InputError, match="7 high and 9 wide"):
        BatchCollator(0, [(6, 9)])(items)
