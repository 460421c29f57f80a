"""IC-GAN's graph is searched on the GPU pool, and only when the store lacks it."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from prefect.states import Completed

from shardmill import flows
from shardmill.flows.features import features
from shardmill.tasks import output_graphs
from shardmill.tasks.execution import gpu_pool
from support.knn import brute_force
from support.research import datasets


def test_the_pool_searches_once(photos, model, store, monkeypatch):
    on_pool, searched_on_pool, search = [], [], output_graphs.self_search

    def run_deployment(name, parameters, **_):
        on_pool.append(name)
        features(**json.loads(json.dumps(parameters)))
        on_pool.pop()
        return SimpleNamespace(id=None)

    def spy(*arguments):
        searched_on_pool.append(bool(on_pool))
        return search(*arguments)

    monkeypatch.setattr(gpu_pool, "run_deployment", run_deployment)
    monkeypatch.setattr(gpu_pool, "wait_for_child", lambda _: Completed())
    monkeypatch.setattr(output_graphs, "self_search", spy)
    output = {"format": "icgan", "model": model, "resolution": 16, "k_nn": 2}
    recipe = {
        "name": "pets",
        "store": str(store),
        "sources": [{"kind": "folder", "uri": str(photos)}],
        "audit": {"duplicates": "ignore", "leaks": "ignore", "labels": "ignore", "outliers": "ignore"},
        "compute": {"gpu_deployment": "shardmill-features/pets"},
    }
    first = flows.run(recipe | {"outputs": [output]})
    assert searched_on_pool == [True]

    monkeypatch.setattr(gpu_pool, "run_deployment", None)
    second = flows.run(recipe | {"outputs": [output | {"chunk_size": 7}]})
    assert (second.uri != first.uri, searched_on_pool) == (True, [True])
    vectors, graph = map(datasets, sorted(Path(second.uri, "icgan").glob("*_feats_*")))
    truth, found = brute_force(vectors["feats"], metric="cosine"), graph["sample_nns"]
    np.testing.assert_allclose(np.take_along_axis(truth, found, 1), np.sort(truth)[:, :2], atol=1e-6)
