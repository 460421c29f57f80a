import io
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image, ImageOps

from shardmill.errors import InputError
from shardmill.images import decode
from shardmill.store.compaction import open_folder, rewrite, segment_folders
from shardmill.store.objects import Store
from shardmill.store.versions import open_version
from shardmill.view import featuremap
from shardmill.view.opening import open_server
from shardmill.view.pairs import differences
from support.pictures import encoded
from support.stored import SAMPLES, pixels
from support.versions import labelled, publish, sample_id
from support.viewing import viewing


@pytest.fixture(scope="module")
def view(pets, tmp_path_factory):
    with viewing(pets, tmp_path_factory.mktemp("review") / "decisions.csv") as client:
        yield client


def size_of(data):
    return Image.open(io.BytesIO(data)).size


@pytest.mark.parametrize(
    ("query", "rows"),
    [
        ({"status": "dropped"}, [1, 6, 7]),
        ({"status": ["failed", "unselected"]}, [6, 7]),
        ({"class": "dog", "split": "val"}, [5]),
        ({"class": ""}, [6]),
        ({"class": "no such class"}, []),
        ({"flag": "mislabeled", "sort": "label_score"}, [4, 3]),
        ({"where": "price < 3", "sort": "price", "order": "asc"}, [0, 13, 26]),
        ({"find": "ONERROR"}, [2]),
        ({"find": "/59.jpg"}, [59]),
        ({"find": sample_id(9)}, [9]),
        ({"like": sample_id(8), "status": "dropped"}, [7, 1]),
    ],
)
def test_filters_and_orders(view, query, rows):
    assert view.rows(**query) == rows


def test_samples_without_the_score_come_last(view):
    assert view.rows(sort="label_score", order="asc")[:3] == [3, 4, 0]
    assert sorted(shuffled := view.rows(sort="(random)")) == view.rows() != shuffled


@pytest.mark.parametrize("query", [{}, {"status": "kept", "class": "cat"}, {"where": "price > 20"}])
def test_each_count_is_what_choosing_it_gives(view, query):
    for facet, counts in view.ask("counts", **query).items():
        for value, count in counts:
            assert len(view.rows(**query | {facet: value})) == count, (facet, value)


@pytest.mark.parametrize(
    ("name", "query", "words"),
    [
        ("rows", {"where": "prize > 1"}, "'prize'"),
        ("rows", {"where": "id IN (SELECT * FROM read_text('dataset.json'))"}, "`where` is"),
        ("rows", {"sort": "label"}, "sort by"),
        ("rows", {"area": "1,2"}, "area"),
        ("rows", {"like": __file__}, "no sample"),
        ("rows", {"upload": "gone"}, "upload it again"),
        ("picture", {"row": 60}, "only 60"),
        ("picture", {"row": "-1"}, "numbers"),
    ],
)
def test_bad_requests_get_a_sentence(view, name, query, words):
    answer = view.get(name, params=query)
    assert answer.status_code == 400 and words in answer.json()["error"]


def test_an_upload_finds_its_sample(view, pets):
    name = view.post("upload", content=(pets.parents[3] / "30.jpg").read_bytes()).json()["name"]
    assert view.rows(upload=name)[:3] == [30, 29, 31]
    assert "gives no picture" in view.post("upload", content=b"words").json()["error"]


def test_an_area_of_the_map_holds_the_samples_that_are_not_drawn_too(pets, tmp_path, monkeypatch):
    monkeypatch.setattr(featuremap, "_POINTS", 12)
    with viewing(pets, tmp_path / "d.csv") as view:
        drawn = view.ask("map")
        assert view.rows(area="0,0,1,1") == [row for row in range(60) if row != 6]
        anchors = np.array([view.ask("sample", id=id)["row"] for id in drawn["ids"]])
        x, y = (drawn["points"][axis][5] / 1000 for axis in "xy")
        found = view.rows(area=f"{x - 0.001},{y - 0.001},{x + 0.001},{y + 0.001}")
    gaps = np.abs(np.array(found)[:, None] - anchors)
    assert len(found) > 1 and (gaps[:, 5] == gaps.min(axis=1)).all()


def test_pictures_are_as_sharp_as_asked_for(view):
    assert size_of(view.ask("picture", row=7, side=384)) == (384, 256)
    assert size_of(view.ask("picture", row=7)) == (600, 400)
    assert view.get("picture", params={"row": 6}).status_code == 404


def test_a_mask_is_coloured_except_for_its_background(view):
    alpha = np.asarray(Image.open(io.BytesIO(view.ask("mask", row=5))))[..., 3]
    assert not alpha[:, :48].any() and alpha[:, 48:].all()
    assert [(one["value"], one["share"]) for one in view.ask("mask-legend", row=5)] == [(0, 0.75), (3, 0.25)]


def test_the_place_where_a_pair_differs_is_found_through_a_crop_and_a_mirror(pets):
    first, second = ((pets.parents[3] / f"{row}.jpg").read_bytes() for row in (0, 1))
    found = differences(first, encoded(ImageOps.mirror(decode(second).crop((40, 30, 400, 300)))))
    (place,) = found["places"]
    centres = [(x + width / 2, y + height / 2) for x, y, width, height in place["boxes"]]
    assert (
        np.allclose(centres, [(310 / 400, 70 / 300), (90 / 360, 40 / 270)], atol=0.01) and found["mirrored"]
    )
    assert differences(first, encoded(decode(first).resize((200, 150))))["verdict"] == "alike"
    assert differences(first, first)["verdict"] == "identical"


def test_a_changed_source_is_never_shown_and_a_resized_output_stands_in(tmp_path, bucket):
    samples = labelled(3, size=(300, 200))
    samples[1:] = [samples[0] | {"status": "duplicate", "image": 0}, samples[2] | {"status": "outlier"}]
    for number, sample in enumerate(samples):
        sample["source"] = str(tmp_path / f"{number}.jpg")
    (tmp_path / "0.jpg").write_bytes(samples[0]["data"])
    os.mkfifo(tmp_path / "1.jpg")
    (tmp_path / "2.jpg").write_bytes(samples[0]["data"])
    with viewing(
        publish(bucket, samples, [{"format": "hdf5", "resize": 50}]).uri, tmp_path / "d.csv"
    ) as view:
        assert size_of(view.ask("picture", row=0, side=150)) == (150, 100)
        assert view.ask("origin", row=1) == {"origin": "output", "size": [75, 50]}
        assert view.get("picture", params={"row": 2}).status_code == 404


def test_a_store_of_the_first_release_shows_its_dropped_downloads_also_after_a_gc(tmp_path, bucket):
    with tarfile.open(Path(__file__).parents[1] / "release/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    dataset = tmp_path / "store/datasets/shapes"
    names = [source.rsplit("/", 1)[-1] for source in open_version(dataset).table()["source"].to_pylist()]
    with viewing(dataset, tmp_path / "d.csv") as view:
        assert b"shapes" in view.ask("") and view.ask("overview") and view.ask("map")
        assert view.ask("decisions")["decided"] == 0
        assert ["filtered", 1] in view.ask("counts")["status"]
        for row, name in enumerate(names):
            assert view.ask("sample", row=row)["status"] == SAMPLES[name].status
            if name != "gone.png":
                assert (np.asarray(decode(view.ask("picture", row=row))) == pixels(SAMPLES[name].seed)).all()

        def thumbnails():
            return [
                view.get("picture", params={"row": row, "side": 999}).content for row in range(len(names))
            ]

        before, store = thumbnails(), Store(str(tmp_path / "store"))
        for folder in segment_folders(store):
            for name, index in open_folder(store, store.list(folder)).indexes.items():
                rewrite(store, name, index)
        assert thumbnails() == before


@pytest.mark.parametrize("name", ["", "main.js", "rows", "picture?row=0", "decide?decision=drop"])
def test_nothing_is_served_without_the_secret_or_to_another_site(view, name):
    method, root = "POST" if "decide" in name else "GET", view.base_url.copy_with(path="/")
    for address, headers in [
        (f"{root}{name}", {}),
        (f"{root}{'x' * 24}/{name}", {}),
        (name, {"Host": "localhost.example.com"}),
        *[(name, {"Sec-Fetch-Site": site}) for site in ("cross-site", "same-site") if name],
    ]:
        answer = view.request(method, address, headers=headers, content=b"[0]" * (method == "POST"))
        assert answer.status_code == 403 and "pets" not in answer.text
    assert view.ask("decisions")["decided"] == 0


def test_the_page_loads_nothing_else_and_a_tunnel_may_change_the_port(view):
    headers = view.get("", headers={"Host": "localhost:9"}).raise_for_status().headers
    assert "default-src 'none'" in headers["content-security-policy"]
    assert headers["referrer-policy"] == "no-referrer"
    assert view.get("decide?decision=drop").status_code == view.get("%2e%2e/server.py").status_code == 404


def test_a_taken_port_is_bad_input(view, pets):
    with pytest.raises(InputError, match="--port"):
        open_server(str(pets), port=view.base_url.port)


def test_the_command_prints_only_its_link_and_stops_cleanly(pets, tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "shardmill.cli",
        "view",
        shutil.copytree(pets, tmp_path / "v"),
    ]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, cwd=tmp_path) as process,
    ):
        try:
            link = process.stdout.readline().strip()
            assert link.startswith("http://127.0.0.1:")
            assert httpx.get(f"{link}picture?row=0", trust_env=False, timeout=60).is_success
        finally:
            process.send_signal(signal.SIGTERM)
        assert (process.stdout.read(), process.wait()) == ("", 0)
    said = (tmp_path / "log").read_text()
    assert f"Decisions go to {tmp_path}/pets-decisions.csv" in said
    assert not {"prefect", "torch", "numba"} & set(said.split())
