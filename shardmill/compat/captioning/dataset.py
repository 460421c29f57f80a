"""Each image's features and captions, and the batches that they make."""

import os
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from shardmill.compat.captioning.labels import read_info, read_labels
from shardmill.compat.captioning.sampler import Index
from shardmill.compat.captioning.stores import HybridLoader
from shardmill.errors import InputError
from shardmill.loaders.options import whole_number

SPLITS = ("train", "val", "test")
BOX_COLUMNS = 5

# fc, att, the chosen captions (None without labels), and the sampler's index.
Item = tuple[np.ndarray, np.ndarray, np.ndarray | None, int, int, bool]
Batch = dict[str, Any]


class Dataset(torch.utils.data.Dataset[Item]):
    """The images of `opt.input_json`, indexed by what `MySampler` yields. `opt` is the original's options."""

    def __init__(self, opt: Any) -> None:
        self.opt = opt
        self.seq_per_img = whole_number(getattr(opt, "seq_per_img", 5), "seq_per_img")
        self.use_fc = getattr(opt, "use_fc", True)
        self.use_att = getattr(opt, "use_att", True)
        self.use_box = getattr(opt, "use_box", 0)
        self.norm_att_feat = getattr(opt, "norm_att_feat", 0)
        self.norm_box_feat = getattr(opt, "norm_box_feat", 0)

        self.info = read_info(os.fspath(opt.input_json))
        self.num_images = len(self.info["images"])
        self.ix_to_word: dict[str, str] = self.info.get("ix_to_word", {})
        self.vocab_size = len(self.ix_to_word)
        self.label: np.ndarray | None = None
        if (label_file := os.fspath(opt.input_label_h5)) != "none":
            self.label, self.label_start_ix, self.label_end_ix = read_labels(label_file, self.num_images)
        self.seq_length = 1 if self.label is None else self.label.shape[1]

        in_memory = getattr(opt, "data_in_memory", False)
        self.fc_loader = HybridLoader(getattr(opt, "input_fc_dir", None) or "", ".npy", in_memory)
        self.att_loader = HybridLoader(getattr(opt, "input_att_dir", None) or "", ".npz", in_memory)
        self.box_loader = HybridLoader(getattr(opt, "input_box_dir", None) or "", ".npy", in_memory)

        self.split_ix: dict[str, list[int]] = {split: [] for split in SPLITS}
        for ix, image in enumerate(self.info["images"]):
            if "split" not in image:
                for members in self.split_ix.values():
                    members.append(ix)
            elif image["split"] in SPLITS:
                self.split_ix[image["split"]].append(ix)
            elif not getattr(opt, "train_only", 0):
                self.split_ix["train"].append(ix)

    def get_vocab(self) -> dict[str, str]:
        return self.ix_to_word

    def get_vocab_size(self) -> int:
        return self.vocab_size

    def get_seq_length(self) -> int:
        return self.seq_length

    def __len__(self) -> int:
        return self.num_images

    def __getitem__(self, index: Index) -> Item:
        fc, att, *rest = self.read_items([index])[0]
        return fc.copy(), att.copy(), *rest  # type: ignore[return-value]

    def get_captions(self, ix: int, seq_per_img: int, rng: random.Random | None = None) -> np.ndarray:
        """A random run of the image's captions or, if it has too few, draws with replacement."""
        # Of Python's draws, only `random` is the same in every release, as a saved state needs.
        captions, draw = self._all_captions(ix), (rng or random).random
        if len(captions) < seq_per_img:
            return captions[[int(draw() * len(captions)) for _ in range(seq_per_img)]]
        first = int(draw() * (len(captions) - seq_per_img + 1))
        return captions[first : first + seq_per_img]

    def read_items(self, indices: Sequence[Index], rng: random.Random | None = None) -> list[Item]:
        """Several items in one read of each store."""
        images = [self.info["images"][ix] for ix, _, _ in indices]
        atts = list(self._read_att(images)) if self.use_att else [np.zeros((0, 0), np.float32)] * len(images)
        fcs = self._read_fc(images, atts) if self.use_fc else [np.zeros(0, np.float32)] * len(images)
        return [
            (
                fc,
                att,
                None if self.label is None else self.get_captions(ix, self.seq_per_img, rng),
                ix,
                at,
                wrapped,
            )
            for fc, att, (ix, at, wrapped) in zip(fcs, atts, indices, strict=True)
        ]

    def collate_func(self, batch: Sequence[Item], split: str) -> Batch:
        fcs, atts, captions, places, positions, wrapped = zip(*batch, strict=True)
        images = [self.info["images"][ix] for ix in places]
        _check_widths(self.fc_loader, images, fcs)
        _check_widths(self.att_loader, images, atts)

        lengths = np.array([len(att) for att in atts])
        att_feats = np.empty((len(batch), lengths.max(), atts[0].shape[1]), np.float32)
        for padded, att in zip(att_feats, atts, strict=True):
            padded[: len(att)] = att
            padded[len(att) :] = 0
        real = np.arange(lengths.max()) < lengths[:, None]

        labels = np.zeros((len(batch), self.seq_per_img, self.seq_length + 2), np.int64)
        if self.label is not None:
            labels[:, :, 1:-1] = captions
        masks = np.arange(labels.shape[2]) < np.count_nonzero(labels, axis=2, keepdims=True) + 2
        return {
            "fc_feats": torch.from_numpy(np.stack(fcs, dtype=np.float32)),
            "att_feats": torch.from_numpy(att_feats),
            "att_masks": None if real.all() else torch.from_numpy(real.astype(np.float32)),
            "labels": torch.from_numpy(labels),
            "masks": torch.from_numpy(masks.astype(np.float32)),
            "gts": [[] if self.label is None else self._all_captions(ix).copy() for ix in places],
            "bounds": {
                "it_pos_now": positions[-1],
                "it_max": len(self.split_ix[split]),
                "wrapped": any(wrapped),
            },
            "infos": [
                {"ix": ix, "id": image["id"], "file_path": image.get("file_path", "")}
                for ix, image in zip(places, images, strict=True)
            ],
        }

    def _all_captions(self, ix: int) -> np.ndarray:
        if self.label is None:
            raise InputError("input_label_h5 is 'none', so there are no captions; name a label file.")
        return self.label[self.label_start_ix[ix] - 1 : self.label_end_ix[ix]]

    def _read_att(self, images: Sequence[dict[str, Any]]) -> Iterator[np.ndarray]:
        keys = _keys(images)
        boxes = self.box_loader.find(keys) if self.use_box else None
        for image, key, att in zip(images, keys, self.att_loader.find(keys), strict=True):
            if att is None:
                raise self.att_loader.missing(key)
            if not att.ndim or not att.size:
                raise InputError(f"{self.att_loader.name(key)} has no rows; extract its features again.")
            att = att.reshape(-1, att.shape[-1]).astype(np.float32, copy=False)
            if self.norm_att_feat:
                att = _unit_rows(att)
            if boxes is not None:
                columns = self._box_columns(image, next(boxes), len(att))
                att = np.hstack([att, columns])[np.argsort(-columns[:, -1], kind="stable")]
            yield att

    def _box_columns(self, image: dict[str, Any], boxes: np.ndarray | None, rows: int) -> np.ndarray:
        key = str(image["id"])
        if boxes is None:
            raise self.box_loader.missing(key)
        if boxes.shape != (rows, 4):
            raise InputError(
                f"{self.box_loader.name(key)} has shape {boxes.shape}; it needs x1, y1, x2, y2 for each of "
                f"the image's {rows} att rows."
            )
        if not (image.get("width") and image.get("height")):
            raise InputError(
                f"use_box needs the width and height of image {key} in {self.opt.input_json}; "
                "write that file with images_root."
            )
        (x1, y1, x2, y2), width, height = boxes.astype(np.float32).T, image["width"], image["height"]
        area = (x2 - x1) * (y2 - y1) / (width * height)
        columns = np.stack([x1 / width, y1 / height, x2 / width, y2 / height, area], axis=1)
        return _unit_rows(columns) if self.norm_box_feat else columns

    def _read_fc(self, images: Sequence[dict[str, Any]], atts: Sequence[np.ndarray]) -> list[np.ndarray]:
        keys = _keys(images)
        stored = self.fc_loader.find(keys) if self.fc_loader.db_path else [None] * len(keys)
        fcs = []
        for image, att, fc in zip(images, atts, stored, strict=True):
            if fc is None:
                fc = (att if self.use_att else next(self._read_att([image]))).mean(0)
                fc = fc[:-BOX_COLUMNS] if self.use_box else fc
            fcs.append(fc.reshape(-1))
        return fcs


def _keys(images: Sequence[dict[str, Any]]) -> list[str]:
    return [str(image["id"]) for image in images]


def _unit_rows(rows: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(norms == 0, np.float32(1), norms)


def _check_widths(
    store: HybridLoader, images: Sequence[dict[str, Any]], arrays: Sequence[np.ndarray]
) -> None:
    for image, array in zip(images, arrays, strict=True):
        if array.shape[-1] != arrays[0].shape[-1]:
            first, other = (store.name(key) for key in _keys([images[0], image]))
            raise InputError(
                f"{other} gives {array.shape[-1]} columns, and {first} gives {arrays[0].shape[-1]}; "
                "extract all features with one model."
            )
