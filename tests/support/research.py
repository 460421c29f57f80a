"""Runs an output's writer with a real model and a real search, as the flow does."""

import json

import h5py
import pyarrow.compute as pc
from pydantic import TypeAdapter

from shardmill import embed
from shardmill.formats import writer_class
from shardmill.formats.base import Dataset, Rows
from shardmill.formats.icgan_files import checked_unit_rows
from shardmill.knn import search
from shardmill.recipe.outputs import Output
from shardmill.samples.features import FeatureSpec
from shardmill.samples.schema import OBJECTS
from support.versions import sample_table


def write_output(folder, samples, output, *, name="toy", classes=None):
    """Write `samples`, as `support.versions.publish` takes them, into `folder`, and return it."""
    table = sample_table(samples)
    images = dict(zip(table["id"].to_pylist(), (sample["data"] for sample in samples), strict=True))
    options = TypeAdapter(Output).validate_python(output)
    classes = classes or sorted(set(table["label"].drop_null().to_pylist()))
    writer = writer_class(options.format)(options, Dataset(name, classes, []))
    specs = writer.features(options, FeatureSpec("unused"))
    kept = table.filter(pc.field("status") == "kept")
    parts = writer.plan(kept)
    folder.mkdir(parents=True)
    for part in parts:
        data = [images[id] for id in kept["id"].take(part.rows).to_pylist()]

        def vectors(key, block, data=data):
            return embed.load(specs[key], embed.resolve(specs[key], "cpu"), "cpu").embed(data[block])

        neighbors = None
        if graph := writer.graph(part.details):
            matrix = vectors(graph.features, slice(None))
            neighbors = search(checked_unit_rows(matrix, graph.name, matrix), graph.k)
        rows = Rows(
            samples=kept.take(part.rows),
            objects=OBJECTS.empty_table(),
            images=data.__iter__,
            vectors=vectors,
            neighbors=neighbors,
        )
        writer.write(json.loads(json.dumps(part.details)), rows, folder)
    return folder


def contents(folder):
    """Every file's bytes, by its relative path."""
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def datasets(path):
    with h5py.File(path) as file:
        return {name: dataset[()] for name, dataset in file.items()}


def layout(path):
    """All that an HDF5 file says beside its values."""
    with h5py.File(path) as file:
        found = {name: (d.shape, d.dtype, d.chunks, d.compression, dict(d.attrs)) for name, d in file.items()}
        return found, dict(file.attrs)


def plain_network(model):
    """`support.models.tiny_model` as timm alone builds it."""
    import timm
    from safetensors.torch import load_file

    with open(f"{model}/config.json") as file:
        config = json.load(file)
    network = timm.create_model(config["architecture"], num_classes=0, **config["model_args"])
    network.load_state_dict(load_file(f"{model}/model.safetensors"))
    return network.eval().requires_grad_(False)


def upload(folder, prefix):
    import s3fs

    s3fs.S3FileSystem().put(f"{folder}/", f"{prefix}/", recursive=True)
    return prefix
