import os

import pandas as pd
import pyarrow as pa
import pytest

from shardmill import flows
from shardmill.errors import InputError
from shardmill.recipe.loading import make_recipe
from shardmill.sources import list_recipe, tables_as_files
from shardmill.store.objects import Store
from support.runs import NO_AUDIT, rows_of
from support.sources import jpeg, rows, write_files


@pytest.fixture
def frame(data, tmp_path, monkeypatch):
    write_files(data, {"a.jpg": jpeg(1), "in/b.jpg": jpeg(2)})
    write_files(tmp_path, {"outside.jpg": jpeg(3)})
    monkeypatch.chdir(data)
    paths = ["a.jpg", str(data / "in/b.jpg"), str(tmp_path / "outside.jpg"), "gone.jpg"]
    columns = {"path": paths, "label": [0, 1, None, 1], "kind": pd.Categorical(list("xyxy"))}
    return pd.DataFrame(columns, index=pd.Index(list("pqrs"), name="sku"))


@pytest.fixture
def from_memory(store):
    def listed(recipe):
        with tables_as_files(recipe) as staged:
            made = make_recipe(staged, store=str(store))
            listing = list_recipe(made, Store(made.store), previous_classes=[])
        assert not os.path.exists(os.path.dirname(made.sources[0].uri))
        return listing

    return listed


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.Table.from_pandas])
def test_a_table_lists_as_its_file_in_the_current_folder_does(frame, from_memory, list_, data, convert):
    frame.to_parquet(data / "t.parquet")
    expected = list_({"kind": "table", "uri": data / "t.parquet"})
    found = from_memory(convert(frame))
    assert found.samples == expected.samples
    assert rows(found, "status", "user.sku") == [("kept", "p"), ("kept", "q"), ("kept", "r"), ("failed", "s")]
    assert (found.classes, found.counts) == (["0", "1"], expected.counts)


def test_options_paths_and_mixed_values_and_nothing_differs_between_runs(frame, from_memory, data):
    table = pd.DataFrame({"f": [data / "in/b.jpg", None, "b.jpg"], 7: [1, "two", None]}, index=[5, 3, 4])
    recipe = {
        "name": "a",
        "sources": [{"uri": table, "root": "in", "columns": {"path": "f"}}],
        "audit": {"avoid": [frame.head(1)]},
    }
    first, second = from_memory(recipe), from_memory(recipe)
    assert first == second and recipe["sources"][0]["uri"] is table
    assert rows(first, "source", "user.7", "split") == [
        (f"{data}/in/b.jpg", "1", "train"),
        ("the table in sources.0, row 2", "two", "train"),
        (f"{data}/in/b.jpg", None, "train"),
        (f"{data}/a.jpg", None, "avoid"),
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pd.DataFrame({"x": ["a.jpg"]}), "the table in sources.0 has no column named path or url"),
        (pd.DataFrame({"path": []}), "the table in sources.0 lists no images"),
        (pd.DataFrame([["a", "b"]], columns=["path", "path"]), "two columns named 'path'"),
        (pd.DataFrame({"path": ["a.jpg"], "x": [{}]}), "sources.0 has a column that Parquet can't hold"),
        ({"kind": "folder", "uri": pa.table({"path": ["a"]})}, "its kind must be table"),
    ],
)
def test_a_bad_table_is_named(from_memory, source, message):
    with pytest.raises(InputError, match=message):
        from_memory({"name": "a", "sources": [source]})


def test_a_run_on_a_table_gives_the_version_of_its_file(frame, data, store, prefect_server):
    frame.to_parquet(data / "t.parquet")
    overrides = ["name=a", *(f"audit.{check}=ignore" for check in NO_AUDIT)]
    from_memory, from_file = (
        flows.run(each, store=store, overrides=overrides) for each in (frame, "t.parquet")
    )
    assert from_memory.version == from_file.version
    assert rows_of(from_memory)["data/a.jpg"]["sku"] == "p"
