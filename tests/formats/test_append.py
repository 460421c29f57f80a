"""Samples stay in their shards, and a part is reused only if its bytes would be the same."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydantic import TypeAdapter

from shardmill.errors import InputError
from shardmill.formats import writer_class
from shardmill.formats.base import Dataset, Rows
from shardmill.formats.reuse import part_inputs, part_key
from shardmill.formats.sharding import cut_shards
from shardmill.formats.webdataset import WebDatasetWriter
from shardmill.preflight.recipes import load_recipe
from shardmill.recipe.outputs import Output
from shardmill.samples import schema
from shardmill.store.tiers import MOST_SMALL
from support.loading import small_loader
from support.pictures import encoded, picture
from support.versions import GENERAL_FORMATS, labelled, output, publish, sample_id, sample_table

SHARD_SIZE = 40


def layout_of(samples, earlier=None):
    """`samples` maps a number to its split and repeat. Each weighs one."""
    splits, repeats = zip(*samples.values(), strict=True)
    ids = list(map(sample_id, samples))
    table = pa.table({"id": ids, "split": splits, "repeat": repeats})
    return pa.Table.from_pylist(
        [
            {"key": f"{ids[row]}-{copy}" if copy else ids[row], "id": ids[row], "split": split}
            | {"shard": f"{split}-{number:06d}.tar"}
            for split, number, rows, copies in cut_shards(table, np.ones(len(ids)), SHARD_SIZE, earlier)
            for row, copy in zip(rows, copies, strict=True)
        ]
    )


def shards_of(layout):
    shards = {}
    for row in layout.to_pylist():
        shards.setdefault(row["shard"], []).append(row["key"])
    return shards


_SAMPLE = st.tuples(st.sampled_from(["train", "val"]), st.integers(1, 3))


@given(st.lists(st.dictionaries(st.integers(1, 150), st.none() | _SAMPLE, max_size=60), max_size=6))
def test_any_nights_leave_each_copy_once_in_shards_without_gaps(nights):
    samples = dict.fromkeys(range(90), ("train", 1))
    layout = layout_of(samples)
    for changes in nights:
        samples = {number: sample for number, sample in (samples | changes).items() if sample}
        layout = layout_of(samples, layout)
        found = layout.group_by(["id", "split"]).aggregate([("key", "count_distinct")]).to_pylist()
        assert {row["id"]: (row["split"], row["key_count_distinct"]) for row in found} == {
            sample_id(number): sample for number, sample in samples.items()
        }
        assert len(layout) == sum(repeat for _, repeat in samples.values())
        for split in ("train", "val"):
            names = [name for name in shards_of(layout) if name.startswith(split)]
            assert names == [f"{split}-{number:06d}.tar" for number in range(len(names))]
        assert layout_of(samples, layout) == layout


def test_many_small_nights_keep_the_full_shards_and_write_little_again():
    samples = dict.fromkeys(range(120), ("train", 1))
    layout, written = layout_of(samples), 0
    full = shards_of(layout)
    for _ in range(100):
        samples |= dict.fromkeys(range(len(samples), len(samples) + 1), ("train", 1))
        before, after = shards_of(layout), shards_of(layout := layout_of(samples, layout))
        written += sum(len(keys) for name, keys in after.items() if before.get(name) != keys)
        assert full.items() <= after.items()
        assert sum(len(keys) < SHARD_SIZE / 2 for keys in after.values()) <= MOST_SMALL + 1
    assert written < 4 * 100


BOX = {"label": "cat", "bbox": [1.0, 2.0, 8.0, 9.0]}
CLASSES = ["cat", "dog", "eel"]


def mask(value):
    return encoded(Image.new("L", (64, 48), value), "PNG")


def write_parts(folder, format, samples, classes, earlier=None):
    """Each part's files by its key, and the layout."""
    table = sample_table(samples)
    by_id = dict(zip(table["id"].to_pylist(), samples, strict=True))
    boxes = [{"id": id} | box for id, sample in by_id.items() for box in sample["objects"]]
    objects = pa.Table.from_pylist(boxes, schema.OBJECTS)
    options = TypeAdapter(Output).validate_python(output(format, append=True))
    writer = writer_class(format)(options, Dataset("pets", classes, [], has_objects=True))
    found, written = {}, []
    for part in writer.plan(table, earlier):
        own = table.take(part.rows)
        chosen = [by_id[id] for id in own["id"].to_pylist()]
        images, masks = ([sample[name] for sample in chosen] for name in ("data", "mask"))
        own_objects = objects.filter(pc.is_in(objects["id"], own["id"]))
        (scratch := folder / part.name).mkdir(parents=True)
        rows = Rows(own, own_objects, images.__iter__, None, None, masks=masks.__iter__)
        written.append(writer.write(json.loads(json.dumps(part.details)), rows, scratch))
        files = {path.relative_to(scratch): path.read_bytes() for path in scratch.rglob("*.*")}
        found[part_key(writer, part, part_inputs(own), own_objects)] = files, written[-1]
    return found, pa.concat_tables(written)


@pytest.mark.parametrize("format", [*GENERAL_FORMATS, "coco", "yolo"])
def test_a_part_keeps_its_key_only_with_its_bytes(format, tmp_path):
    extras = {"captions": ["a pet"], "user.weight": 1, "user.note": None, "objects": [BOX], "mask": mask(1)}
    base = [sample | extras for sample in labelled(3) + labelled(2, split="val", start=3)]
    before, layout = write_parts(tmp_path / "before", format, base, CLASSES)
    names_all_classes = format in ("hdf5", "huggingface")
    # A change to the first sample, the classes, and how many of the two parts stay.
    nights = [
        ({"label": "dog"}, CLASSES, 1),
        ({"captions": ["a cat"]}, CLASSES, 1),
        ({"user.weight": 2}, CLASSES, 1),
        ({"mask": mask(2)}, CLASSES, 1),
        ({"data": encoded(picture(99, (64, 48)))}, CLASSES, 1),
        ({"objects": [BOX | {"label": "eel"}]}, CLASSES, 1),
        ({"repeat": 2}, CLASSES, 2),
        ({"split": "val"}, CLASSES, 1),
        ({"outlier_score": 0.7, "position": 9, "source": "moved.jpg"}, CLASSES, 2),
        ({"user.weight": None}, CLASSES, 0),
        ({"user.note": "old"}, CLASSES, 0),
        ({"group": "a"}, CLASSES, 0),
        ({}, ["dog", "cat", "eel"], 0),
        ({}, [*CLASSES, "fox"], 0 if names_all_classes else 2),
    ]
    for number, (change, classes, staying) in enumerate(nights):
        after, _ = write_parts(tmp_path / str(number), format, [base[0] | change, *base[1:]], classes, layout)
        same = before.keys() & after.keys()
        assert len(same) == staying, (change, classes)
        assert all(before[key] == after[key] for key in same)


@pytest.mark.parametrize("format", ["icgan", "captioning", "cifar_bin"])
def test_a_format_without_shards_refuses_to_append(format, tmp_path):
    recipe = {"name": "a", "sources": [{"kind": "folder", "uri": str(tmp_path)}]}
    with pytest.raises(InputError, match=rf"outputs\.0: {format} .* take `append` out"):
        load_recipe(recipe | {"outputs": [{"format": format, "append": True}]})


def test_the_loader_mixes_nights_that_each_brought_one_class(tmp_path, monkeypatch):
    plan = WebDatasetWriter.plan

    def a_shard_a_class(writer, samples):
        shards = [f"train-{int(label):06d}.tar" for label in samples["label"].to_pylist()]
        earlier = {"key": samples["id"], "id": samples["id"], "split": samples["split"], "shard": shards}
        return plan(writer, samples, pa.table(earlier))

    monkeypatch.setattr(WebDatasetWriter, "plan", a_shard_a_class)
    monkeypatch.setattr("shardmill.loaders.catalog._BLOCK_BYTES", 8000)
    data = encoded(picture(0, (8, 8)))
    samples = [{"data": data, "label": str(number % 40)} for number in range(2000)]
    version = publish(tmp_path, samples, [output("webdataset", append=True)])
    assert sum(name.endswith(".tar") for name in version.files) == 40
    batches = itertools.islice(small_loader(version.uri, batch_size=200), 2)
    # Shard by shard, eight of the forty would come at a time.
    assert len({int(label) for batch in batches for label in batch["label"]}) >= 30
