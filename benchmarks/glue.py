"""The script that shardmill replaces: ImageFolder and timm, faiss, cleanlab, and webdataset's writer.

It is written for speed. Its batches are the size that suits a CPU, cleanlab is handed faiss's graph so that
it searches nothing itself, and the images' bytes go into the shards as they are.

python benchmarks/glue.py PHOTOS OUT MODEL PER_CLASS
"""

import sys
from pathlib import Path

import faiss
import numpy as np
import timm
import torch
import webdataset
from cleanlab import Datalab
from scipy.sparse import csr_matrix
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

K = 50


@torch.inference_mode()
def embed(photos: datasets.ImageFolder, name: str) -> np.ndarray:
    model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
    return torch.cat([model(pixels) for pixels, _ in DataLoader(photos, batch_size=8)]).numpy()


def graph(features: np.ndarray) -> csr_matrix:
    faiss.normalize_L2(features)
    index = faiss.IndexFlatIP(features.shape[1])
    index.add(features)
    cosines, indices = (found[:, 1:] for found in index.search(features, K + 1))
    starts = np.arange(0, indices.size + 1, K)
    return csr_matrix(((1 - cosines).clip(0).ravel(), indices.ravel(), starts), (len(features),) * 2)


def clean_rows(features: np.ndarray, labels: list[int]) -> np.ndarray:
    lab = Datalab({"label": labels}, label_name="label", verbosity=0)
    checks: dict[str, dict] = {"label": {}, "near_duplicate": {}, "outlier": {}}
    lab.find_issues(features=features, knn_graph=graph(features), issue_types=checks)
    copies = lab.get_issues("near_duplicate")["near_duplicate_sets"]
    is_later_copy = np.array([row > min(others, default=row) for row, others in enumerate(copies)])
    return np.flatnonzero(~is_later_copy & ~lab.get_issues("label")["is_label_issue"])


def main(source: str, out: str, model: str, per_class: str) -> None:
    steps = [
        transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    photos = datasets.ImageFolder(source, transforms.Compose(steps))
    rng, labels = np.random.default_rng(0), np.array(photos.targets)
    rows = rng.permutation(clean_rows(embed(photos, model), photos.targets))
    chosen = np.concatenate([rows[labels[rows] == label][: int(per_class)] for label in set(labels)])
    Path(out).mkdir()
    with webdataset.ShardWriter(f"{out}/train-%06d.tar", maxsize=256e6, verbose=0) as shards:
        for row in rng.permutation(chosen):
            path, label = photos.samples[row]
            shards.write({"__key__": f"{row:08d}", "jpg": Path(path).read_bytes(), "cls": label})
    print(len(chosen))


if __name__ == "__main__":
    main(*sys.argv[1:])
