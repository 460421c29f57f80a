"""A neighbors.h5 for the versions that `support.versions` publishes."""

import hashlib
import io
import json

import h5py
import numpy as np

from shardmill.knn import search
from shardmill.store import files

# Image n lies at n squared on a line, so no two distances from it tie.
LINE = np.stack([np.arange(8.0) ** 2, np.ones(8)], axis=1)


def with_features(version, features, k=2, metric="l2", **attributes):
    data = io.BytesIO()
    with h5py.File(data, "w") as file:
        file["features"] = features.astype(np.float16)
        file["indices"], file["distances"] = search(features, k=k, metric=metric)
        file.attrs.update(metric=metric, **attributes)
    digest = hashlib.sha256(data.getvalue()).hexdigest()
    version.manifest["files"]["neighbors.h5"] = {"sha256": digest, "bytes": len(data.getvalue())}
    for name, content in {
        "neighbors.h5": data.getvalue(),
        "dataset.json": json.dumps(version.manifest).encode(),
    }.items():
        fs, path = files.filesystem(version.file_uri(name))
        fs.pipe_file(path, content)
    return version.uri
