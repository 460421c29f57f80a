import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image, ImageDraw

from shardmill.images.masks import encode_mask
from shardmill.store.objects import file_sha256
from support.pictures import encoded, picture
from support.versions import labelled, publish, sample_id

MARKUP = "</script><img src=x onerror=alert(1)>\"'{{7*7}}"


@pytest.fixture(scope="session")
def markup():
    return MARKUP


@pytest.fixture(scope="session")
def pets(tmp_path_factory):
    """60 samples whose features lie on a line, in order. The first eight are special."""
    root = tmp_path_factory.mktemp("pets")
    samples = labelled(60)
    scene = Image.fromarray(np.random.default_rng(0).integers(40, 200, (30, 40, 3), np.uint8))
    scene = scene.resize((400, 300), Image.Resampling.BICUBIC)
    samples[0] |= {"data": encoded(scene), "objects": [{"label": "dog", "bbox": [10, 20, 100, 50]}]}
    ImageDraw.Draw(scene).rectangle((300, 60, 320, 80), "white")
    samples[1] |= {"data": encoded(scene), "status": "lookalike", "flags": ["lookalike"]}
    samples[1] |= {"duplicate_of": sample_id(0), "reason": "Resembles another."}
    samples[2] |= {"label": MARKUP, "captions": [MARKUP], "reason": MARKUP, f"user.{MARKUP}": MARKUP}
    samples[3] |= {"flags": ["mislabeled"], "label_score": 0.7, "suggested_label": "dog"}
    samples[4] |= {"flags": ["mislabeled"], "label_score": 0.9, "suggested_label": "eel"}
    samples[5] |= {"label": None, "labels": ["cat", "dog"], "split": "val"}
    samples[5] |= {"mask": encode_mask(np.tile(np.repeat([0, 3], [48, 16]), (48, 1)))}
    samples[6] |= {"status": "failed", "reason": "is missing", "sha256": None, "label": None, "image": None}
    samples[7] |= {"status": "unselected", "data": encoded(picture(7, (600, 400)))}
    for number, sample in enumerate(samples):
        sample |= {"source": str(root / f"{number}.jpg"), "user.price": str(number * 37 % 60)}
        Path(sample["source"]).write_bytes(sample["data"])
    version = publish(root / "store", samples)

    features = np.stack([np.arange(60), np.ones(60)], axis=1).astype(np.float32)
    distances = np.abs(features[:, :1] - features[:, 0]) + np.diag(np.full(60, np.inf))
    with h5py.File(path := Path(version.uri, "neighbors.h5"), "w") as file:
        file.attrs["metric"] = "l2"
        file["features"], file["indices"] = features, np.argsort(distances, kind="stable")[:, :59]
        file["distances"] = np.sort(distances)[:, :59].astype(np.float32)
    version.manifest["files"][path.name] = {"sha256": file_sha256(path), "bytes": path.stat().st_size}
    path.with_name("dataset.json").write_text(json.dumps(version.manifest | {"notes": [MARKUP]}))
    return path.parent
