import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as rle

from shardmill.compat import detection
from shardmill.compat.detection import loaders
from shardmill.compat.detection.buffers import Buffers
from shardmill.errors import InputError
from shardmill.store import files
from support.detection import box, coco_folder, config
from support.pictures import encoded, picture
from support.versions import publish

SIZES = {30: (40, 30), 7: (24, 36), 19: (32, 32), 3: (70, 20), 42: (37, 23)}
MEAN = [102.9801, 115.9465, 122.7717]


@pytest.fixture
def coco(tmp_path):
    return coco_folder(tmp_path / "coco", SIZES)


def contents(loader):
    return [
        (images.tensors.tolist(), [t.bbox.tolist() for t in targets], indices)
        for images, targets, indices in loader
    ]


def test_evaluation_batches_are_grouped_resized_normalised_and_padded(coco):
    (loader,) = detection.make_data_loader(config(*coco, divisible=16), is_train=False)
    batches = list(loader)
    assert [list(indices) for _, _, indices in batches] == [[0, 3], [1, 2], [4]]
    images, targets, _ = batches[0]
    assert (images.tensors.shape, images.image_sizes) == ((2, 3, 32, 64), [(14, 49), (24, 32)])
    bgr = np.asarray(picture(30, (40, 30)).resize((32, 24), Image.Resampling.BILINEAR))[..., ::-1] - np.array(
        MEAN
    )
    np.testing.assert_allclose(images.tensors[1, :, :24, :32].permute(1, 2, 0), bgr, atol=1.01)
    assert not images.tensors[1, :, 24:].any() and not images.tensors[1, :, :, 32:].any()
    np.testing.assert_allclose(targets[1].bbox, [[1.6, 2.4, 8.8, 8]], atol=1e-5)
    assert targets[1].get_field("labels").dtype == torch.int64
    assert torch.equal(loader.dataset[3][0], images.tensors[1, :, :24, :32])


def test_rgb_in_half_precision_from_nested_dicts(coco):
    cfg = config(
        *coco,
        TO_BGR255=False,
        PIXEL_MEAN=[0.5, 0.4, 0.3],
        PIXEL_STD=[0.2, 0.5, 1],
        MIN_SIZE_TEST=20,
        MAX_SIZE_TEST=70,
    )
    cfg = {name: vars(section) for name, section in vars(cfg).items()} | {"OPT_LEVEL": "O2"}
    tensors = next(iter(detection.make_data_loader(cfg, False)[0]))[0].tensors
    assert tensors.dtype == torch.float16
    rgb = (np.asarray(picture(3, (70, 20))) / 255 - [0.5, 0.4, 0.3]) / [0.2, 0.5, 1]
    np.testing.assert_allclose(tensors[0].permute(1, 2, 0), rgb, atol=2e-3)


def test_the_top_level_opt_level_decides():
    def dtype(cfg):
        return detection.build_transforms(cfg | {"SOLVER": {"OPT_LEVEL": "O2"}}).dtype

    assert (dtype({}), dtype({"OPT_LEVEL": "O1"})) == (torch.float16, torch.float32)


def test_training_flips_half_of_the_pictures_with_their_boxes_and_draws_each_size(tmp_path):
    coco = coco_folder(tmp_path, {1: (30, 20)})
    image = Image.new("RGB", (30, 20))
    image.paste("white", (2, 3, 12, 11))
    image.save(coco[0] / "1.png")
    loader, _ = detection.make_data_loader(config(*coco, iterations=40, MIN_SIZE_TRAIN=[20, 30]))
    seen = []
    for images, (target,), _ in loader:
        left, top, right, bottom = target.bbox[0].round().int().tolist()
        assert (images.tensors[0, :, top + 1 : bottom, left + 1 : right] > 100).all()
        seen.append((target.size, left > 10))
    assert {size for size, _ in seen} == {(30, 20), (45, 30)}
    assert 10 < sum(flipped for _, flipped in seen) < 30


def test_a_resumed_run_repeats_the_same_pixels_with_any_workers(coco):
    options = {"iterations": 9, "MIN_SIZE_TRAIN": [16, 20, 24]}
    whole, _ = detection.make_data_loader(config(*coco, **options))
    resumed, _ = detection.make_data_loader(config(*coco, workers=2, **options), start_iter=4)
    assert len(resumed) == 5
    assert contents(resumed) == contents(whole)[4:]
    pickle.dumps(resumed.plan()[0])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_view_of_a_batch_keeps_its_pixels_while_later_batches_reuse_memory(coco, workers):
    loader, _ = detection.make_data_loader(config(*coco, iterations=30, workers=workers))
    views, copies = [], []
    for number, (images, _, _) in enumerate(loader):
        copies.append(images.tensors[0, 1:].clone())
        if number % 3 == 0:
            views.append(images.tensors[0, 1:])
    torch.testing.assert_close(views, copies[::3], rtol=0, atol=0)


def test_a_buffer_is_lent_again_only_when_its_tensor_is_gone():
    buffers = Buffers()
    first = buffers.lend((4, 4), torch.float32)
    row = first.hand_over()[0].numpy()
    assert buffers.lend((2, 2), torch.float32).buffer is not first.buffer
    del row
    assert buffers.lend((2, 2), torch.float16).buffer is first.buffer


@pytest.mark.parametrize(("batch", "iterations"), [(1, 5), (2, 3), (5, 1)])
def test_iterations_in_an_epoch(coco, batch, iterations):
    assert detection.make_data_loader(config(*coco, train_batch=batch))[1] == iterations


def test_ranks_evaluate_each_image_once_and_must_divide_the_batch(coco, monkeypatch):
    seen = []
    for rank in range(6):
        monkeypatch.setattr(loaders, "world", lambda rank=rank: (rank, 6))
        (loader,) = detection.make_data_loader(config(*coco, test_batch=6), False, True)
        seen += [index for _, _, indices in loader for index in indices]
    assert seen == [0, 1, 2, 3, 4]
    with pytest.raises(InputError, match=r"SOLVER\.IMS_PER_BATCH is 2, which 6 ranks"):
        detection.make_data_loader(config(*coco), True, True)


def test_training_leaves_out_images_whose_targets_would_be_empty(tmp_path):
    found = [
        box(1, [2, 2, 9, 9], iscrowd=1),
        box(2, [2, 2, 1, 9]),
        box(3, [50, 2, 9, 9]),
        box(4, [2, 2, 1, 9]),
    ]
    found += [box(4, [-4, 2, 9, 90], 2), box(4, [2, 2, 9, 9], iscrowd=1)]
    twins = [{"id": 0, "name": "dog"}, {"id": 18, "name": "dog"}, {"id": 2, "name": "cat"}]
    images, annotations = coco_folder(tmp_path, dict.fromkeys(range(5), (20, 20)), found, twins)
    assert len(detection.COCODataset(annotations, images, False)) == 5
    ((_, target, _),) = dataset = detection.COCODataset(annotations, images, True)
    assert (dataset.ids, target.bbox.tolist(), target.get_field("labels").tolist()) == (
        [4],
        [[0, 2, 4, 19]],
        [3],
    )
    assert dataset.coco.getAnnIds(imgIds=4) == [4, 5, 6]


def test_keypoint_data_needs_ten_visible_and_swaps_sides_in_a_mirror(tmp_path):
    def person(id, visible):
        return box(
            id,
            [2, 2, 9, 9],
            keypoints=[v for n in range(17) for v in ([n, 5, 2] if n < visible else [0, 0, 0])],
        )

    images, annotations = coco_folder(
        tmp_path, {1: (20, 20), 2: (20, 20)}, [person(1, 9), person(2, 6), person(2, 4)]
    )
    ((_, target, _),) = detection.COCODataset(annotations, images, True)
    mirrored = target.transpose(0).get_field("keypoints").keypoints
    assert mirrored[1, :5].tolist() == [[19, 5, 2], [17, 5, 2], [18, 5, 2], [0, 0, 0], [16, 5, 2]]


def test_a_run_length_mask_keeps_its_hole(tmp_path):
    ring = np.zeros((20, 30), np.uint8)
    ring[2:12, 3:15], ring[5:8, 6:9] = 1, 0
    mask = {"size": [20, 30], "counts": rle.encode(np.asfortranarray(ring))["counts"].decode()}
    images, annotations = coco_folder(tmp_path, {1: (30, 20)}, [box(1, [3, 2, 12, 10], segmentation=mask)])
    (polygons,) = detection.COCODataset(annotations, images, True)[0][1].get_field("masks")
    np.testing.assert_array_equal(polygons.convert("mask"), ring)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_a_turned_photo_comes_the_way_that_it_was_annotated(tmp_path, orientation):
    images, annotations = coco_folder(tmp_path, {1: (30, 20), 2: (20, 30)})
    exif = Image.Exif()
    exif[0x0112] = orientation
    for id in (1, 2):
        picture(1, (30, 20)).save(images / f"{id}.png", exif=exif)
    (stored, *_), (upright, *_) = detection.COCODataset(annotations, images, True)
    assert stored.tobytes() == picture(1, (30, 20)).tobytes()
    assert upright.size == (20, 30)


@pytest.fixture
def voc(tmp_path):
    root = tmp_path / "voc"
    size = "<size><width>36</width><height>24</height></size>"
    corners = "<bndbox><xmin>3</xmin><ymin>4</ymin><xmax>12</xmax><ymax>11</ymax></bndbox>"
    objects = "".join(
        f"<object><name>{name}</name><difficult>{hard}</difficult>{corners}</object>"
        for name, hard in [("Dog", 0), ("cat", 1)]
    )
    for name, data in {
        "ImageSets/Main/val.txt": b"a\r\n",
        "JPEGImages/a.jpg": encoded(picture(0, (36, 24))),
        "Annotations/a.xml": f"<annotation>{size}{objects}</annotation>".encode(),
    }.items():
        (root / name).parent.mkdir(parents=True)
        (root / name).write_bytes(data)
    return root


def test_named_datasets_are_joined_for_training_and_apart_for_testing(coco, voc):
    catalog = {
        "coco": {"factory": "COCODataset", "args": {"root": str(coco[0]), "ann_file": str(coco[1])}},
        "voc": {"factory": "PascalVOCDataset", "args": {"data_dir": str(voc), "split": "val"}},
    }
    (joined,), total = detection.build_dataset(["coco", "voc"], None, catalog)
    assert (total, joined.get_img_info(5)["width"]) == (6, 36)
    assert (joined[5][1].bbox.tolist(), joined[5][1].get_field("labels").tolist()) == ([[2, 3, 11, 10]], [12])
    with pytest.raises(InputError, match="no dataset 'lvis'"):
        detection.build_dataset(["lvis"], None, catalog)

    class Own(detection.PascalVOCDataset):
        pass

    catalog["voc"]["factory"] = Own
    transforms = detection.build_transforms(config("", ""), False)
    (own, other), _ = detection.build_dataset(["voc", "coco"], transforms, catalog, False)
    assert (type(own), own[0][1].get_field("difficult").tolist(), len(other)) == (Own, [False, True], 5)
    images, _, indices = detection.BatchCollator(16)([own[0], other[1]])
    assert (images.tensors.shape, indices) == ((2, 3, 48, 48), (0, 1))

    (voc / "Annotations/a.xml").write_text("<annotation>")
    with pytest.raises(InputError, match=r"a\.xml"):
        detection.PascalVOCDataset(voc, "val")


def test_the_registry_takes_other_loaders(monkeypatch):
    monkeypatch.setitem(detection.DATASETS, "mine", None)
    detection.DATASETS.register("mine")(lambda cfg, **options: options["start_iter"])
    assert detection.make_data_loader(config("", "", DATALOADER="mine"), start_iter=7) == 7
    with pytest.raises(InputError, match="choose one of COCO"):
        detection.make_data_loader(config("", "", DATALOADER="other"))


def test_the_prefetcher_gives_images_and_targets_on_the_device(coco):
    loader, _ = detection.make_data_loader(config(*coco), shapes=[(64, 64)])
    prefetcher = detection.Prefetcher(iter(loader), "meta")
    assert len(prefetcher) == 6
    images, targets = next(prefetcher)
    assert (images.tensors.is_meta, images.tensors.shape[2:], targets[0].bbox.is_meta) == (
        True,
        (64, 64),
        True,
    )
    assert len(list(prefetcher)) == 5


def test_s3_gives_the_same_batches_in_forked_workers(coco, bucket):
    fs, path = files.filesystem(bucket)
    fs.put(str(coco[0].parent), f"{path}/coco", recursive=True)
    remote, _ = detection.make_data_loader(
        config(f"{bucket}/coco/images/", f"{bucket}/coco/instances.json", workers=1)
    )
    assert contents(remote) == contents(detection.make_data_loader(config(*coco))[0])


@pytest.mark.parametrize("output", ["coco", "webdataset"])
def test_a_shardmill_dataset_gives_the_batches_of_its_source(coco, tmp_path, output):
    found = [{"label": "dog", "bbox": [2, 3, 10, 8], "polygons": [[2, 3, 12, 3, 12, 11, 2, 11]]}]
    rows = [
        {"data": (coco[0] / f"{id}.png").read_bytes(), "source_id": id, "objects": found}
        for id in sorted(SIZES)
    ]
    rows += [row | {"split": "val"} for row in rows]
    publish(tmp_path, rows, [{"format": output}], classes=["dog", "cat"])
    cfg = config(tmp_path / "datasets/pets", "")
    loader, _ = detection.make_data_loader(cfg)
    assert contents(loader) == contents(detection.make_data_loader(config(*coco))[0])
    (loader,) = detection.make_data_loader(cfg, False)
    assert contents(loader) == contents(detection.make_data_loader(config(*coco), False)[0])
    assert loader.dataset.coco.getImgIds() == (sorted(SIZES) if output == "coco" else [1, 2, 3, 4, 5])
    with pytest.raises(InputError, match="no split 'test'"):
        detection.COCODataset("test", tmp_path / "datasets/pets", False)


def test_boxes_follow_a_dataset_that_was_stored_smaller(tmp_path):
    rows = [{"data": encoded(picture(0, (80, 40))), "objects": [{"label": "dog", "bbox": [20, 10, 21, 11]}]}]
    version = publish(tmp_path, rows, [{"format": "hdf5", "resize": 20}])
    image, target, _ = detection.COCODataset(None, version.uri, True)[0]
    assert (image.size, target.bbox.tolist()) == ((40, 20), [[10, 5, 20, 10]])


@pytest.mark.parametrize(
    ("section", "fields", "message"),
    [
        ("images", {"width": None}, "instances.json has no file_name, width or height"),
        ("images", {"id": 7}, "instances.json has images whose ids"),
        ("images", {"file_name": "gone.png"}, "gone.png can't be read"),
        ("categories", {"id": [1]}, "instances.json has categories whose ids"),
        ("annotations", {"category_id": 5}, "instances.json has annotation 1, whose category_id"),
        ("annotations", {"bbox": [1, 2], "segmentation": []}, "instances.json has annotation 1, whose bbox"),
    ],
)
def test_a_malformed_record_is_named(coco, section, fields, message):
    document = json.loads(coco[1].read_text())
    document[section][0] |= fields
    coco[1].write_text(json.dumps(document))
    with pytest.raises(InputError, match=message):
        detection.make_data_loader(config(*coco))


def test_a_malformed_file_is_named(coco):
    (coco[0] / "3.png").write_bytes(b"\x89PNG cut off")
    with pytest.raises(InputError, match=r"3\.png gives no picture"):
        list(detection.make_data_loader(config(*coco), False)[0])
    for text in ("{", "[]", '{"images": []}'):
        coco[1].write_text(text)
        with pytest.raises(InputError, match=r"instances\.json"):
            detection.make_data_loader(config(*coco))
    with pytest.raises(InputError, match="needs a COCO JSON file"):
        detection.make_data_loader(config(coco[0], ""))


def test_a_stray_annotation_is_a_warning_that_names_it(tmp_path):
    images, annotations = coco_folder(tmp_path, {1: (20, 20)}, [box(1, [2, 2, 9, 9]), box(9, [2, 2, 9, 9])])
    with pytest.warns(UserWarning, match=r"annotation 2 in .*instances\.json"):
        assert len(detection.COCODataset(annotations, images, True)) == 1
