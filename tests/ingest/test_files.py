import hashlib
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

from shardmill import ingest
from shardmill.errors import DamagedError
from shardmill.images.limits import MAX_FILE_BYTES
from shardmill.ingest import indexes, recorder
from shardmill.recipe.stages import Download
from shardmill.samples.pixels import ImagesChangedError, read_grays, read_images, read_previews
from shardmill.samples.schema import INGESTED, LISTED, with_columns
from shardmill.store.files import filesystem
from shardmill.store.objects import Store
from support.ingesting import listed, run_ingest
from support.pictures import encoded, image_folder, picture


@pytest.fixture
def files(tmp_path):
    return sorted(image_folder(tmp_path / "photos", {"a": 6}).glob("a/*"))


def test_every_file_gets_its_facts_and_thumbnails(files, store):
    files[1].write_bytes(encoded(picture(1, (30, 50)), "PNG"))
    shutil.copy(files[0], files[3])
    counts = []
    table, computed = run_ingest(files, store, part_size=4, progress=counts.append)
    assert table.schema == pa.unify_schemas([LISTED, INGESTED])
    assert computed == sum(counts) == 6
    assert table["sha256"].to_pylist() == [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    assert table["image"].to_pylist() == [0, 1, 2, 0, 3, 4]
    facts = table.select(["format", "width", "height", "orientation", "plain", "bytes"]).to_pylist()[1]
    assert list(facts.values()) == ["png", 30, 50, 1, True, files[1].stat().st_size]
    grays = read_grays(store, table)
    assert (grays[0] == grays[3]).all() and (grays[0] != grays[2]).any()
    assert all(preview.startswith(b"\xff\xd8") for preview in read_previews(store, table))


def test_only_new_and_changed_files_are_read(files, store):
    first, _ = run_ingest(files[:4], store)
    again, computed = run_ingest(files[:4], store)
    assert computed == 0 and again.equals(first)
    files[0].write_bytes(encoded(picture(99, (20, 20))))
    plan = ingest.plan(listed([*files, files[5]]), store, Download(), part_size=2, refresh=False)
    assert [part.tolist() for part in plan.parts] == [[0, 4], [5]]
    assert plan.reused == 4
    assert run_ingest(files, store, refresh=True)[1] == 6


def test_planning_writes_nothing(files, store):
    ingest.plan(listed(files), store, Download(), part_size=2, refresh=False)
    assert not os.path.exists(store.url)


def test_a_broken_file_fails_for_good_and_a_missing_one_is_tried_again(files, store):
    files[0].write_bytes(files[0].read_bytes()[:700])
    samples = listed(files)
    away = files[1].rename(files[1].with_suffix(".away"))
    table, _ = run_ingest(samples, store)
    assert table["status"].to_pylist() == ["failed"] * 2 + ["kept"] * 4
    assert "truncated" in table["reason"][0].as_py() and "does not exist" in table["reason"][1].as_py()
    assert all(table[name][0].as_py() is None for name in INGESTED.names)
    away.rename(files[1])
    table, computed = run_ingest(samples, store)
    assert computed == 1 and table["status"].to_pylist() == ["failed"] + ["kept"] * 5


def test_rows_that_are_not_kept_are_passed_over(files, store):
    run_ingest(files, store)
    marks = {"status": ["filtered", "kept"], "reason": ["too old", None]}
    table, _ = run_ingest(with_columns(listed(files[:2]), marks), store)
    assert table.select(["status", "reason", "image"]).to_pydict() == marks | {"image": [None, 0]}


def test_an_empty_table_has_no_parts(store):
    table, computed = run_ingest([], store)
    assert (len(table), computed) == (0, 0) and "sha256" in table.column_names


def test_a_huge_file_is_refused_unread(tmp_path, store, monkeypatch):
    huge = tmp_path / "huge.jpg"
    with huge.open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    monkeypatch.setattr("shardmill.store.locators._read_local", lambda locator: pytest.fail("it was read"))
    assert f"limit of {MAX_FILE_BYTES:,} bytes" in run_ingest([huge], store)[0]["reason"][0].as_py()


def test_a_file_changed_under_its_stamp_is_read_again_once_invalidated(files, store):
    samples = listed(files)
    table, _ = run_ingest(samples, store)
    files[2].write_bytes(encoded(picture(99)))
    with pytest.raises(ImagesChangedError) as caught:
        list(read_images(table))
    ingest.invalidate(caught.value.rows, store)
    table, computed = run_ingest(samples, store)
    assert computed == 1 and list(read_images(table)) == [file.read_bytes() for file in files]


def test_cancelling_keeps_the_committed_segments_and_leaves_no_scratch(files, store, monkeypatch):
    monkeypatch.setattr(recorder, "SEGMENT_BYTES", 1)
    counts = []

    def cancel_at_five(count):
        counts.append(count)
        if sum(counts) == 5:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        run_ingest(files, store, progress=cancel_at_five)
    assert not list(Path(store.uri("cache/scratch")).iterdir())
    assert run_ingest(files, store)[1] == 1


def test_a_damaged_index_costs_only_its_own_rows(files, store):
    run_ingest(files, store, part_size=3)
    uses = ingest.join(listed(files), store, Download()).uses
    assert {name + end for name in uses for end in (".pack", ".index.parquet")} == set(store.list("cache"))
    store.write(uses[0] + ".index.parquet", b"rubbish")
    with pytest.raises(DamagedError, match="3 images"):
        ingest.join(listed(files), store, Download())
    assert run_ingest(files, store)[1] == 3


def test_files_and_store_on_s3(files, bucket):
    fs, root = filesystem(bucket)
    fs.pipe_file(f"{root}/photos/0.jpg", files[0].read_bytes())
    store = Store(f"{bucket}/store")
    table, _ = run_ingest([f"{bucket}/photos/0.jpg", f"{bucket}/photos/gone.jpg"], store)
    assert table["status"].to_pylist() == ["kept", "failed"]
    assert list(read_images(table.slice(0, 1))) == [files[0].read_bytes()]


def test_a_png_that_the_first_release_took_for_8_bits_is_read_again(files, store, monkeypatch):
    files[0].write_bytes(encoded(picture(1), "PNG"))
    run_ingest(files, store)
    segments = type(indexes.cache(store))
    lookup = segments.lookup

    def without_depth(self, keys):
        found = lookup(self, keys)
        return with_columns(found, {"depth": pa.nulls(len(found), pa.string())})

    monkeypatch.setattr(segments, "lookup", without_depth)
    plan = ingest.plan(listed(files), store, Download(), part_size=2, refresh=False)
    assert [part.tolist() for part in plan.parts] == [[0]]
