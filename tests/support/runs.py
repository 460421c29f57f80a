"""Small recipes, and ways to look at what a run did."""

import hashlib
import json
import subprocess
import sys

from shardmill.store.objects import Store
from shardmill.store.versions import open_version

NO_AUDIT = {"duplicates": "ignore", "leaks": "ignore", "labels": "ignore", "outliers": "ignore"}


def recipe_for(photos, store, model=None, **keys):
    """With no model, a recipe that needs none."""
    features = {"embed": {"model": model, "size": 32, "precision": "fp32"}} if model else {"audit": NO_AUDIT}
    sources = [{"kind": "folder", "uri": str(photos)}]
    return {"name": "photos", "sources": sources, "store": str(store), **features, **keys}


def computed(result):
    return {stage: entry["computed"] for stage, entry in result.stages.items() if entry["computed"]}


def rows_of(result):
    """The rows of samples.parquet, by class folder and file name."""
    return {
        "/".join(row["source"].split("/")[-2:]): row for row in open_version(result.uri).table().to_pylist()
    }


def shard_hashes(uri):
    """The SHA-256 of what is stored for each output file of a version."""
    folder = Store(uri)
    paths = [path for name in open_version(uri).outputs for path in folder.list(name)]
    return {path: hashlib.sha256(folder.read(path)).hexdigest() for path in paths}


def command(*arguments):
    return [sys.executable, "-m", "shardmill.cli", *map(str, arguments)]


def shardmill(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=300, **options)


def write_recipe(path, recipe):
    path.write_text(json.dumps(recipe))
    return path
