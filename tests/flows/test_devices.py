"""One store, used by machines with and without a GPU."""

import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pyarrow as pa
import pytest

from shardmill import flows, open_dataset
from shardmill.embed import Resolved, engine_factory, torch_engines
from shardmill.errors import InputError
from shardmill.samples.features import FeatureSpec
from shardmill.store.objects import Store
from shardmill.tasks.execution.gpus import gpu_task
from shardmill.tasks.support import vectors
from shardmill.tasks.support.caching import Outcome
from support.gpus import OLD_CARD, with_cards
from support.pictures import picture
from support.runs import computed, recipe_for


@pytest.fixture
def machine(monkeypatch):
    """Changes the machine's cards. Their network runs on CPU tensors, in the precision that was asked for."""

    def gpu_engine(network, device, precision):
        return torch_engines.BatchEngine([torch_engines.Lane(network.place("cpu", precision), "cpu")], 8)

    monkeypatch.setattr(torch_engines, "gpu_engine", gpu_engine)
    yield lambda *cards: with_cards(monkeypatch, *cards)
    engine_factory._open_once.cache_clear()


@pytest.mark.parametrize("gpu_first", [False, True])
def test_each_machine_adds_with_its_own_hardware(photos, store, model, machine, gpu_first):
    recipe = recipe_for(photos, store, embed={"model": model, "size": 32})
    results = []
    for has_gpu in (gpu_first, not gpu_first):
        machine(None if has_gpu else OLD_CARD)
        results.append(flows.run(recipe))
        said = " ".join(results[-1].notes)
        assert ("on Stand-in, in fp16." if has_gpu else "on the CPU, in int8") in said
        assert ("A GPU stayed idle" in said) != has_gpu
        picture(1001).save(photos / "cat/new.jpg")

    assert [computed(result)["embed"] for result in results] == [24, 1]
    before, after = (open_dataset(result.uri) for result in results)
    ids = before.samples["id"].to_pylist()
    np.testing.assert_array_equal(before.features(ids), after.features(ids))
    with h5py.File(Path(results[1].uri, "neighbors.h5")) as file:
        commonest = json.loads(file.attrs["resolved"])["precision"]
    assert commonest.startswith("fp16" if gpu_first else "int8")
    assert f"24 in {commonest} and 1 in " in said


def test_rows_from_before_precisions_were_noted_have_their_folder_s(store):
    run, hashes = SimpleNamespace(store=Store(str(store))), pa.chunked_array([["a", "b", "c"]])
    segments = vectors.segments_of(run.store, "0" * 32)
    older = dataclasses.replace(segments, schema=pa.schema(list(segments.schema)[:3]))
    with older.append() as writer:
        spans = [writer.add(np.ones(2, np.float32).tobytes()) for _ in range(2)]
        writer.commit(pa.table({"key": hashes[:2], "vector": spans, "usable": [True, True]}))
    vectors.append_vectors(segments, hashes[2:], np.ones((1, 2)), "fp16")
    model = FeatureSpec("model"), Resolved("revision", "int8", 2)
    (note,) = vectors.index_vectors(run, [(segments, np.arange(3))], hashes, model).notes
    assert note.endswith("2 in int8 and 1 in fp16.")


def test_a_gpu_that_cannot_be_used_stops_a_pool_before_it_works(monkeypatch):
    with_cards(monkeypatch, OLD_CARD)
    worked = []
    task = gpu_task("search")(lambda run: worked.append(1) or Outcome(None))

    def notes(pool, device="auto"):
        recipe = SimpleNamespace(
            embedding=SimpleNamespace(device=device), compute=SimpleNamespace(gpu_deployment=pool)
        )
        return task.fn(SimpleNamespace(recipe=recipe, dry=False, store=SimpleNamespace(url=""))).notes

    with pytest.raises(InputError, match=r"On the GPU pool, torch can't use .*no kernel image"):
        notes("features/gpu")
    assert not worked
    assert notes("features/gpu", "cpu") == []
    assert "no kernel image" in notes(None)[0]
