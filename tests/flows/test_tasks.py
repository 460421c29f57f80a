"""The public tasks in flows of a user's own."""

import pickle
import shutil

import cloudpickle
import pyarrow.parquet as pq
import pytest
from prefect import flow, get_client, task
from prefect.client.schemas.filters import FlowRunFilter
from prefect.context import FlowRunContext
from prefect.runtime import flow_run
from prefect.task_runners import ThreadPoolTaskRunner

from shardmill import flows, tasks
from shardmill.errors import InputError, ShardmillError
from shardmill.store.integrity import verify
from shardmill.store.versions import open_version
from support.pictures import encoded, picture
from support.runs import NO_AUDIT, computed, recipe_for, rows_of
from support.servers import wait_until
from support.web import serving

STAGES = (
    tasks.ingest,
    tasks.embed,
    tasks.neighbors,
    tasks.audit,
    tasks.apply_steps,
    tasks.select,
    tasks.write,
)


@task
def without_owls(samples):
    rows = samples.table().to_pylist()
    samples = samples.with_columns({"name_length": [len(row["label"] or "") for row in rows]})
    return samples.drop([row["id"] for row in rows if row["label"] == "owl"], reason="An owl.")


def through(recipe, *stages):
    @flow
    def mine():
        samples = tasks.list_sources(recipe)
        for stage in stages:
            samples = stage(samples)
        return tasks.publish(samples)

    return mine()


def test_submitted_tasks_give_the_version_of_run_all_cached_with_edges_that_follow_the_data(
    photos, store, model
):
    recipe = recipe_for(photos, store, model, select={"per_class": 5})
    first = flows.run(recipe)

    @flow(task_runner=ThreadPoolTaskRunner(max_workers=1))
    def mine():
        samples = tasks.list_sources.submit(recipe | {"store": None}, store=store)
        for stage in STAGES:
            samples = stage.submit(samples)
        assert len(pickle.dumps(samples.result())) < 20_000
        return tasks.publish(samples), flow_run.id

    result, run_id = mine()

    def ended():
        with get_client(sync_client=True) as client:
            runs = client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [run_id]}))
        return len(runs) == 9 and all(run.state.is_final() for run in runs) and runs

    runs = {run.id: run for run in wait_until(ended, "the task runs")}
    assert (result.version, computed(result)) == (first.version, {})
    assert {run.state_name for run in runs.values()} == {"Cached"}
    edges = {
        run.name: [runs[each.id].name for each in run.task_inputs.get("samples", ())] for run in runs.values()
    }
    names = [f"{stage} (cached)" for stage in result.stages]
    assert edges == {name: names[place - 1 : place] if place else [] for place, name in enumerate(names)}


def test_each_task_can_be_sent_to_a_runner_s_other_process():
    for each in (tasks.list_sources, *STAGES, tasks.publish):
        assert pickle.loads(cloudpickle.dumps(each)).name == each.name


@pytest.mark.parametrize("place", [0, 1, 3, 6])
def test_a_task_of_the_user_s_fits_between_any_two(photos, store, model, place):
    result = through(recipe_for(photos, store, model), *STAGES[:place], without_owls, *STAGES[place:])
    owl = rows_of(result)["owl/000.jpg"]
    assert result.counts == {"kept": 20, "filtered": 4}
    assert (owl["reason"], owl["name_length"], owl["repeat"]) == ("An owl.", 3, 0)
    assert result.stages["embed"]["computed"] == (20 if place < 2 else 24)


def test_a_stage_that_is_left_out_is_skipped_and_one_that_needs_it_says_so(photos, store, tmp_path, model):
    avoid = [{"kind": "folder", "uri": str(shutil.copytree(photos / "owl", tmp_path / "benchmark"))}]
    recipe = recipe_for(photos, store, model, audit={"avoid": avoid})
    result = through(recipe, tasks.ingest, tasks.write)
    assert (result.splits, "embed" in computed(result)) == ({"train": 24}, False)
    for stages, needed in (
        ((tasks.ingest, tasks.audit), "neighbors"),
        ((tasks.ingest, tasks.write, without_owls), "write"),
        ((task(lambda samples: samples.table()), tasks.ingest), "given a Table"),
    ):
        with pytest.raises(InputError, match=needed):
            through(recipe, *stages)
    assert not any((store / "leases").iterdir())


def test_a_repair_keeps_the_user_s_filter_and_lets_nothing_slip_past_it(photos, store):
    @task
    def meanwhile(samples):
        assert any((store / "leases").iterdir()), "gc would take the cache"
        picture(1).save(photos / "owl/late.jpg")
        shutil.rmtree(store / "cache/ingested")
        return samples

    result = through(recipe_for(photos, store), tasks.ingest, without_owls, meanwhile, tasks.write)

    assert result.counts == {"kept": 20, "filtered": 5}
    assert "during the run" in rows_of(result)["owl/late.jpg"]["reason"]
    assert verify(open_version(result.uri)) == {}


def test_a_flow_without_select_publishes_nothing_that_the_recipe_forbids(photos, store):
    with pytest.raises(InputError, match=r"\(width > 9000\) needs the result of tasks.select"):
        through(recipe_for(photos, store, select={"where": "width > 9000"}), tasks.ingest, tasks.write)
    assert not list(store.glob("datasets/*/*/dataset.json"))
    recipe = recipe_for(photos, store, select={"where": "label <> 'owl'"})
    assert through(recipe, tasks.ingest, tasks.write).counts == {"kept": 20, "filtered": 4}


def test_pandas_columns_with_an_index_of_ids_find_their_rows_and_a_lost_edit_is_an_error(photos, store):
    samples = tasks.list_sources(recipe_for(photos, store))
    frame = samples.table().to_pandas().set_index("id")
    samples = samples.with_columns(frame[["source"]].add_prefix("own_")[::-1])
    assert samples.table()["own_source"].to_pylist() == frame["source"].tolist()
    shutil.rmtree(store / "cache")
    with pytest.raises(ShardmillError, match="run the flow again"):
        samples.table()


def test_the_check_of_columns_leaves_the_edge_from_list_to_ingest(photos, store, monkeypatch):
    upstream, ingest = [], tasks.ingest

    def spy(samples):
        upstream.append(id(samples) in FlowRunContext.get().run_results)
        return ingest(samples)

    monkeypatch.setattr(tasks, "ingest", spy)
    flows.run(recipe_for(photos, store), until="ingest")
    assert upstream == [True]


def test_a_run_says_how_it_read_the_sources_before_any_work(photos, store, capsys):
    reading = "Reading a folder source: 24 images (24 train), 3 classes (cat, dog, owl)."
    assert flows.run(recipe_for(photos, store), dry_run=True).notes[0] == reading
    flows.run(recipe_for(photos, store), until="list")
    assert reading in capsys.readouterr().err


def test_until_publishes_nothing_and_says_where_the_table_is(photos, store):
    result = flows.run(recipe_for(photos, store), until="ingest")
    table = pq.read_table(result.table)
    assert (result.version, result.published, set(computed(result))) == (None, False, {"list", "ingest"})
    assert (len(table), table["sha256"].null_count, (store / "datasets").exists()) == (24, 0, False)
    with pytest.raises(InputError, match="no stage before publish"):
        flows.run(recipe_for(photos, store), until="publish")


def test_a_condition_on_the_source_s_columns_acts_before_any_download(tmp_path, store):
    pages = {f"/{n}.jpg": encoded(picture(n)) for n in range(4)}
    with serving(pages) as site:
        cells = ["cc0,10,train", "closed,10,train", "cc0,9,val", "cc0,11,val"]
        lines = [f"{site.url(path)},{rest}" for path, rest in zip(pages, cells, strict=True)]
        (tmp_path / "urls.csv").write_text("\n".join(["url,license,stars,split", *lines]))
        sources = [{"kind": "table", "uri": str(tmp_path / "urls.csv")}]
        recipe = {"name": "a", "sources": sources, "audit": NO_AUDIT, "download": {"allow_private": True}}
        with pytest.raises(InputError, match=r"'licence'.*license, stars"):
            flows.run(recipe, store=store, overrides=["select.where=licence = 'cc0'"])
        result = flows.run(recipe, store=store, overrides=["select.where=license = 'cc0' AND stars > 9"])
    assert sorted(site.asked()) == ["/0.jpg", "/3.jpg"]
    reasons = open_version(result.uri).table()["reason"].to_pylist()
    assert reasons == [None, "license = 'cc0'", "stars > 9", None]
