"""The caption loader on LMDB, beside a per-item PyTorch loader that gives the same batches.

The features are a real ResNet-50's, of COCO photos: as 14 by 14 grids, and as 10 to 100 rows an image, which
is the shape of bottom-up features. The stores are in the page cache, and the peer gets its best worker count.
"""

import io
import json
import os
import tempfile
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import h5py
import lmdb
import numpy as np
import torch
from common import parser, seconds, show

from shardmill import embed
from shardmill.compat.captioning import DataLoader
from shardmill.formats.captioning import write_store
from shardmill.samples.features import FeatureSpec

BATCH, CAPTIONS, LENGTH, SIDE = 16, 5, 16, 14
ROUNDS = 3


class PerItem(torch.utils.data.Dataset):
    def __init__(self, opt: SimpleNamespace) -> None:
        self.paths = opt.input_fc_dir, opt.input_att_dir
        self.images = json.loads(Path(opt.input_json).read_text())["images"]
        with h5py.File(opt.input_label_h5) as file:
            self.labels = file["labels"][:]
        self.stores: list[lmdb.Environment] = []

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, ix: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self.stores = self.stores or [
            lmdb.open(p, subdir=False, readonly=True, lock=False) for p in self.paths
        ]
        files = []
        for store in self.stores:
            with store.begin() as transaction:
                files.append(np.load(io.BytesIO(transaction.get(str(self.images[ix]["id"]).encode()))))
        fc, att = files[0], files[1]["feat"]
        return fc, att.reshape(-1, att.shape[-1]), self.labels[ix * CAPTIONS : (ix + 1) * CAPTIONS]


def collate(items: list[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> dict[str, torch.Tensor | None]:
    fcs, atts, captions = zip(*items, strict=True)
    shape = len(items), max(map(len, atts)), atts[0].shape[1]
    att_feats, att_masks = torch.empty(0), torch.zeros(shape[:2])
    if torch.utils.data.get_worker_info():
        # As PyTorch's own collation does, to spare a copy on the way to the main process.
        att_feats.set_(torch.UntypedStorage._new_shared(4 * int(np.prod(shape))))
    att_feats.resize_(shape)
    for row, att in enumerate(atts):
        att_feats[row, : len(att)], att_masks[row, : len(att)] = torch.from_numpy(att), 1
        att_feats[row, len(att) :] = 0
    labels = torch.from_numpy(np.pad(np.stack(captions).astype(np.int64), ((0, 0), (0, 0), (1, 1))))
    return {
        "fc_feats": torch.from_numpy(np.stack(fcs)),
        "att_feats": att_feats,
        "att_masks": None if att_masks.all() else att_masks,
        "labels": labels,
        "masks": (torch.arange(LENGTH + 2) < (labels != 0).sum(2, keepdim=True) + 2).float(),
    }


def grid_features(data: Path, count: int, work: Path) -> np.ndarray:
    saved = work / f"grids-{count}.npy"
    if not saved.exists():
        spec = FeatureSpec("timm/resnet50.a1_in1k", preprocessing="native", grid=SIDE, precision="fp32")
        photos = sorted((data / "coco").glob("*2017/*.jpg"))[:count]
        embedder = embed.load(spec, embed.resolve(spec, "auto"), "auto")
        np.save(saved, embedder.embed(photo.read_bytes() for photo in photos))
    vectors = np.load(saved)
    return vectors.reshape(len(vectors), 1 + SIDE * SIDE, -1)


def write_files(folder: Path, fcs: np.ndarray, atts: list[np.ndarray], images: int) -> SimpleNamespace:
    folder.mkdir()
    keys, rng = [str(key) for key in range(len(fcs))], np.random.default_rng(0)
    write_store(folder / "fc", "lmdb", ".npy", keys, fcs)
    write_store(folder / "att", "lmdb", ".npz", keys, atts)
    listed = [{"id": int(id), "split": "val"} for id in rng.integers(len(keys), size=images)]
    (folder / "info.json").write_text(json.dumps({"ix_to_word": {}, "images": listed}))
    lengths = rng.integers(6, LENGTH + 1, (images * CAPTIONS, 1))
    with h5py.File(folder / "label.h5", "w") as file:
        file["labels"] = rng.integers(1, 9000, (len(lengths), LENGTH), np.uint32) * (
            np.arange(LENGTH) < lengths
        )
        file["label_start_ix"] = np.arange(images) * CAPTIONS + 1
        file["label_end_ix"] = np.arange(1, images + 1) * CAPTIONS
    names = {"json": "info.json", "label_h5": "label.h5", "fc_dir": "fc.lmdb", "att_dir": "att.lmdb"}
    paths = {f"input_{option}": str(folder / name) for option, name in names.items()}
    return SimpleNamespace(**paths, batch_size=BATCH, seq_per_img=CAPTIONS)


def time_peer(opt: SimpleNamespace, workers: int) -> tuple[float, list[dict[str, torch.Tensor | None]]]:
    """The best pass, once the workers have started, and the first batches."""
    dataset = PerItem(opt)
    loader = torch.utils.data.DataLoader(
        dataset, BATCH, num_workers=workers, collate_fn=collate, persistent_workers=workers > 0
    )
    first = [batch for number, batch in enumerate(loader) if number < 3]
    best = min(seconds(lambda: sum(1 for _ in loader)) for _ in range(ROUNDS))
    for store in dataset.stores:
        store.close()
    return best, first


def time_ours(opt: SimpleNamespace, expected: list[dict[str, torch.Tensor | None]], batches: int) -> float:
    loader = DataLoader(opt)
    for theirs in expected:
        ours = loader.get_batch("val")
        torch.testing.assert_close({key: ours[key] for key in theirs}, theirs, rtol=0, atol=0)
    passes = []
    for _ in range(ROUNDS):
        # Each pass starts with nothing read ahead, as the peer's does.
        loader.reset_iterator("val")
        time.sleep(0.3)
        passes.append(seconds(lambda: sum(1 for _ in range(batches) if loader.get_batch("val"))))
    return min(passes)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--photos", type=int, default=100, help="how many to take features of")
    arguments.add_argument("--batches", type=int, default=50, help="in each timed pass")
    arguments.add_argument("--work", type=Path, help="a folder that keeps the features between runs")
    args = arguments.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    cores, images, rng = os.cpu_count() or 1, args.batches * BATCH, np.random.default_rng(0)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        vectors = grid_features(args.data, args.photos, args.work or Path(scratch))
        shapes = {
            "14×14×2048": [cells.reshape(SIDE, SIDE, -1) for cells in vectors[:, 1:]],
            "10–100 × 2048": [rng.permutation(cells)[: rng.integers(10, 101)] for cells in vectors[:, 1:]],
        }
        for name, atts in shapes.items():
            opt = write_files(Path(scratch, str(len(rows))), vectors[:, 0], atts, images)
            peers = {workers: time_peer(opt, workers) for workers in (0, cores, 2 * cores)}
            workers = min(peers, key=lambda count: peers[count][0])
            peer, ours = peers[workers][0], time_ours(opt, peers[workers][1], args.batches)
            rows.append([name, round(images / ours), round(images / peer), workers, f"{peer / ours:.2f}×"])
    show("Caption loader on LMDB, images/s", ["att", "shardmill", "per-item", "its workers", "ratio"], rows)


if __name__ == "__main__":
    main()
