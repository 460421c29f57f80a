"""Datasets whose items are a picture, its BoxList and its index."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from PIL import Image
from torch.utils import data

from shardmill.compat.detection import annotations
from shardmill.compat.detection.boxes import BoxList
from shardmill.compat.detection.images import as_annotated, find_images
from shardmill.compat.detection.outlines import Keypoints, SegmentationMask, trace
from shardmill.compat.pictures import Read, StoredPictures, evaluation_split, published_version
from shardmill.errors import InputError
from shardmill.extras import require_extra
from shardmill.loaders.transforms import apply_transform
from shardmill.sources.files.opener import open_tree
from shardmill.store import files

Transforms = Callable[[Image.Image, BoxList], tuple[Any, BoxList]]

_FEWEST_KEYPOINTS = 10
_PAIRED_PARTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
_PERSON = ["nose", *(f"{side}_{part}" for part in _PAIRED_PARTS for side in ("left", "right"))]


class _Annotated(data.Dataset):
    """Serves the chosen `rows` of some annotations' images."""

    def __init__(
        self,
        found: annotations.Annotations,
        rows: np.ndarray,
        open_images: Callable[[list[str]], tuple[Read, list[str]]],
        transforms: Transforms | None,
    ) -> None:
        self.transforms = transforms
        self._infos = [found.images[row] for row in rows]
        self.ids = [info["id"] for info in self._infos]
        self.id_to_img_map = dict(enumerate(self.ids))
        self._read, self._names = open_images([info["file_name"] for info in self._infos])
        self._objects = found.objects
        owners = np.asarray(found.objects["image"])
        self._starts, self._ends = (np.searchsorted(owners, rows, side) for side in ("left", "right"))

    def __len__(self) -> int:
        return len(self.ids)

    def get_img_info(self, index: int) -> dict[str, Any]:
        return self._infos[index]

    def get_groundtruth(self, index: int) -> BoxList:
        """An image's objects, before clipping, in the size that `get_img_info` gives."""
        info, start = self._infos[index], self._starts[index]
        objects = self._objects.slice(start, self._ends[index] - start).to_pylist()
        target = BoxList([found["bbox"] for found in objects], (info["width"], info["height"]), "xywh")
        target.add_field("labels", torch.tensor([found["label"] for found in objects], dtype=torch.int64))
        self._add_fields(target, objects)
        return target.convert("xyxy")

    def _add_fields(self, target: BoxList, objects: list[dict[str, Any]]) -> None:
        raise NotImplementedError

    def load(self, indices: Sequence[int]) -> Iterator[tuple[Image.Image, BoxList]]:
        """Pictures and targets before any transform, from one batched read."""
        pictures = self._read([self._names[index] for index in indices])
        for index, picture in zip(indices, pictures, strict=True):
            target = self.get_groundtruth(index).clip_to_image()
            image = as_annotated(picture, target.size)
            yield image, target if image.size == target.size else target.resize(image.size)

    def __getitem__(self, index: int) -> tuple[Any, BoxList, int]:
        ((image, target),) = self.load([range(len(self))[index]])
        if self.transforms is not None:
            image, target = apply_transform(self.transforms, image, target, sample=index)
        return image, target, index


class COCODataset(_Annotated):
    """The images of a JSON file, under `root`, sorted by id.

    `root` may instead be a shardmill dataset. `ann_file` then names a split, or is empty: train for
    training, which is when images without annotations are removed, and otherwise val or test.
    """

    def __init__(
        self,
        ann_file: str | os.PathLike[str] | None,
        root: str | os.PathLike[str],
        remove_images_without_annotations: bool,
        transforms: Transforms | None = None,
    ) -> None:
        require_extra("coco", "COCODataset")
        self.root = root
        name, self._document, open_images = _coco_source(
            os.fspath(ann_file or ""), os.fspath(root), remove_images_without_annotations
        )
        document = self._document()
        found = annotations.coco_annotations(document, name)
        category_ids = [category["id"] for category in document["categories"]]
        self.contiguous_category_id_to_json_id = dict(enumerate(category_ids, 1))
        self.json_category_id_to_contiguous_id = {id: label for label, id in enumerate(category_ids, 1)}

        objects = found.objects.filter(pc.invert(found.objects["iscrowd"]))
        self._keypoint_names = _keypoint_names(objects, document["categories"], name)
        rows = np.arange(len(found.images))
        if remove_images_without_annotations:
            rows = _trainable(objects, found.images)
            if not len(rows):
                raise InputError(f"{name} has no image with an object to train on; name another file.")
        super().__init__(found._replace(objects=objects), rows, open_images, transforms)

    @cached_property
    def coco(self) -> Any:
        """pycocotools' view of the annotations, for evaluation. It is read when first asked for."""
        from pycocotools.coco import COCO

        coco = COCO()
        coco.dataset = self._document()
        with contextlib.redirect_stdout(io.StringIO()):
            coco.createIndex()
        return coco

    def _add_fields(self, target: BoxList, objects: list[dict[str, Any]]) -> None:
        outlines = [
            _traced(found["rle"], target.size) if found["rle"] else found["polygons"] for found in objects
        ]
        target.add_field("masks", SegmentationMask([rings or [] for rings in outlines], target.size))
        if names := self._keypoint_names:
            marks = [found["keypoints"] or [0] * 3 * len(names) for found in objects]
            points = torch.tensor(marks, dtype=torch.float32).reshape(len(objects), len(names), 3)
            target.add_field("keypoints", Keypoints(points, target.size, names))


def _coco_source(ann_file: str, root: str, is_train: bool) -> tuple[str, Callable[[], dict], Callable]:
    """The annotations' name, what reads them, and what opens the images that they name."""
    version = None if ann_file.lower().endswith(".json") else published_version(root)
    if version is not None:
        named = ann_file if ann_file and "/" not in ann_file else None
        split = named or ("train" if is_train else evaluation_split(version) or "val")
        ann_file, root = (
            version.file_uri(f"coco/{path}") for path in (f"annotations/instances_{split}.json", split)
        )
        # Only a coco output knows the source's own image ids.
        if f"coco/annotations/instances_{split}.json" not in version.files:
            stored = StoredPictures(version, split)
            document = partial(annotations.published_coco, version, stored.samples)
            return version.uri, document, lambda ids: (stored, ids)
    if not ann_file:
        raise InputError(
            files.redact(f"{root} is not a shardmill dataset, so it needs a COCO JSON file; name one.")
        )
    return (
        files.redact(ann_file),
        partial(annotations.read_coco, ann_file),
        partial(find_images, open_tree(root)),
    )


def _trainable(objects: pa.Table, images: list[dict[str, Any]]) -> np.ndarray:
    """The images that keep a box after clipping and, in keypoint data, show enough keypoints."""
    owners = np.asarray(objects["image"])
    boxes = np.asarray(pc.list_flatten(objects["bbox"]), np.float32).reshape(-1, 4)
    last = np.array([(image["width"] - 1, image["height"] - 1) for image in images]).reshape(-1, 2)[owners]
    near, far = boxes[:, :2], boxes[:, :2] + (boxes[:, 2:] - 1)
    rows = np.unique(owners[(far.clip(0, last) > near.clip(0, last)).all(axis=1)])
    if objects["keypoints"].null_count or not len(rows):
        return rows
    visible = np.asarray(pc.list_flatten(objects["keypoints"])).reshape(len(objects), -1, 3)[..., 2] > 0
    return rows[np.bincount(owners, visible.sum(axis=1))[rows] >= _FEWEST_KEYPOINTS]


def _keypoint_names(objects: pa.Table, categories: list[dict[str, Any]], name: str) -> list[str]:
    lengths = pc.list_value_length(objects["keypoints"]).drop_null().unique().to_pylist()
    if len(lengths) > 1:
        raise InputError(f"{name} has objects with different numbers of keypoints; give all the same number.")
    count = sum(lengths) // 3
    listed = (category.get("keypoints") for category in categories)
    fitting = (names for names in (*listed, _PERSON) if isinstance(names, list) and len(names) == count)
    return list(map(str, next(fitting, range(count))))


def _traced(counts: str, size: tuple[int, int]) -> list[np.ndarray]:
    from pycocotools import mask as rle

    return trace(rle.decode({"size": size[::-1], "counts": counts.encode()}))


class PascalVOCDataset(_Annotated):
    """One of the lists in `ImageSets/Main`. Targets have `labels` and `difficult`, and no masks."""

    CLASSES: ClassVar[Sequence[str]] = (
        *("__background__ ", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair"),
        *("cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
        *("train", "tvmonitor"),
    )

    def __init__(
        self,
        data_dir: str | os.PathLike[str],
        split: str,
        use_difficult: bool = False,
        transforms: Transforms | None = None,
    ) -> None:
        self.root = data_dir
        self.class_to_ind = {name.lower(): label for label, name in enumerate(self.CLASSES)}
        tree = open_tree(data_dir)
        found = annotations.voc_annotations(tree, split, self.class_to_ind)
        if not use_difficult:
            found = found._replace(objects=found.objects.filter(pc.invert(found.objects["difficult"])))
        super().__init__(found, np.arange(len(found.images)), partial(find_images, tree), transforms)

    def map_class_id_to_class_name(self, class_id: int) -> str:
        return self.CLASSES[class_id]

    def _add_fields(self, target: BoxList, objects: list[dict[str, Any]]) -> None:
        target.add_field(
            "difficult", torch.tensor([found["difficult"] for found in objects], dtype=torch.bool)
        )
