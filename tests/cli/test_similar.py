import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from shardmill.cli.similar import similar
from shardmill.dataset import open_dataset
from shardmill.errors import DamagedError, InputError
from support.pictures import encoded, picture
from support.vectors import LINE, with_features
from support.versions import labelled, publish, sample_id


@pytest.fixture
def samples():
    rows = labelled(8)
    rows[1] |= {"label": "[bold]x\x1b[31m"}
    rows[6] |= {"split": "avoid", "status": "filtered"}
    copy = rows[2] | {"image": 2, "status": "duplicate"}
    return [*rows, copy, rows[0] | {"status": "failed", "image": None, "sha256": None}]


@pytest.fixture
def dataset(tmp_path, samples):
    return with_features(publish(tmp_path / "store", samples), LINE)


def matches(capsys, *arguments, **options):
    similar(*arguments, json=True, **options)
    numbers = {sample_id(number): number for number in range(10)}
    return [
        (numbers[m["id"]], round(m["distance"], 3)) for m in json.loads(capsys.readouterr().out)["matches"]
    ]


@pytest.mark.parametrize("count", [1, 3, 5, 100])
def test_an_id_gives_the_nearest_other_samples_within_and_beyond_the_stored_graph(dataset, capsys, count):
    nearest = [(8, 0), (1, 3), (0, 4), (3, 5), (4, 12), (5, 21), (7, 45)]
    assert matches(capsys, dataset, sample_id(2), count=count) == nearest[:count]


def test_samples_that_were_only_compared_against_take_no_place(dataset, capsys):
    assert matches(capsys, dataset, sample_id(7), count=2) == [(5, 24), (4, 33)]


def test_a_file_that_is_in_the_dataset_needs_no_model(dataset, samples, tmp_path, capsys):
    (tmp_path / "é.jpg").write_bytes(samples[3]["data"])
    assert matches(capsys, dataset, str(tmp_path / "é.jpg"), count=3) == [(3, 0), (2, 5), (8, 5)]


def test_a_new_image_goes_through_the_datasets_own_model(tmp_path, capsys):
    from shardmill import embed
    from shardmill.samples.features import FeatureSpec
    from support.models import tiny_model

    rows = labelled(8)
    spec = FeatureSpec(str(tiny_model(tmp_path)), size=32, precision="fp32")
    resolved = embed.resolve(spec, "cpu")
    features = embed.load(spec, resolved, "cpu").embed([row["data"] for row in rows])
    # The version was made on hardware that this machine may lack.
    recorded = {"spec": spec, "resolved": dataclasses.replace(resolved, precision="fp16")}
    attributes = {name: json.dumps(dataclasses.asdict(value)) for name, value in recorded.items()}
    dataset = with_features(publish(tmp_path / "store", rows), features, metric="cosine", **attributes)
    picture(5, (128, 96)).save(tmp_path / "query.png")
    (nearest, distance), _ = matches(capsys, dataset, str(tmp_path / "query.png"), count=2)
    assert nearest == 5
    opened = open_dataset(dataset)
    for query in (picture(5, (128, 96)), picture(5).convert("CMYK"), tmp_path / "query.png"):
        assert opened.similar(query, count=1)[0]["id"] == sample_id(5)
    assert distance < 0.05


def test_the_table_shows_text_as_text(dataset, capsys):
    similar(dataset, sample_id(0), count=1)
    _, line = capsys.readouterr().out.splitlines()
    assert line.split() == ["1.0000", sample_id(1), "kept", "train", "[bold]x?[31m", "1.jpg"]


def tile(sheet, place):
    left = 8 + place * 200
    return np.asarray(Image.open(sheet).crop((left, 32, left + 192, 176)).resize((64, 48)), float)


@pytest.mark.parametrize("output", ["webdataset", None])
def test_the_sheet_has_pictures_from_outputs_and_from_unchanged_sources(tmp_path, capsys, output):
    rows = labelled(8)
    for number, row in enumerate(rows):
        row["source"] = str(tmp_path / f"{number}.jpg")
        if number != 3:
            (tmp_path / f"{number}.jpg").write_bytes(row["data"])
    rows[1]["status"] = rows[2]["status"] = "unselected"
    (tmp_path / "2.jpg").write_bytes(encoded(picture(99)))
    dataset = with_features(publish(tmp_path / "store", rows, [{"format": output}] if output else []), LINE)
    sheet = tmp_path / "new" / "sheet.png"
    similar(dataset, sample_id(0), count=3, sheet=sheet)
    drawn = [np.abs(tile(sheet, place) - np.asarray(picture(place))).mean() < 20 for place in range(4)]
    assert drawn == [True, True, False, bool(output)]
    assert tile(sheet, 2).std() < 5
    assert f"without {1 if output else 2} " in capsys.readouterr().err


def test_a_dataset_on_s3(bucket, samples, tmp_path, capsys):
    dataset = with_features(publish(bucket, samples), LINE)
    assert matches(capsys, dataset, sample_id(5), count=3, sheet=tmp_path / "s.jpg") == [
        (4, 9),
        (3, 16),
        (2, 21),
    ]
    assert np.abs(tile(tmp_path / "s.jpg", 1) - np.asarray(picture(4))).mean() < 20


def test_bad_input_is_named(dataset, tmp_path):
    (tmp_path / "text.jpg").write_text("no picture")
    picture(50).save(tmp_path / "new.jpg")
    for query, options, message in [
        ("nothing", {}, "nothing is neither an image file nor the id"),
        (str(tmp_path), {}, "is neither an image file"),
        (str(tmp_path / "text.jpg"), {}, "text.jpg gives no picture"),
        (str(tmp_path / "new.jpg"), {}, "your own vectors"),
        (sample_id(9), {}, "could not be read"),
        (sample_id(0), {"count": 0}, "at least 1"),
        (sample_id(0), {"sheet": tmp_path / "sheet.doc"}, "sheet.doc can't be written"),
    ]:
        with pytest.raises(InputError, match=message):
            similar(dataset, query, **options)
    with pytest.raises(InputError, match="has no features"):
        similar(publish(tmp_path / "bare", labelled(2)).uri, sample_id(0))
    with open(f"{dataset}/neighbors.h5", "r+b") as file:
        file.truncate(100)
    with pytest.raises(DamagedError, match=r"neighbors\.h5"):
        similar(dataset, sample_id(0))


def test_a_search_by_id_imports_neither_prefect_nor_torch(dataset):
    script = (
        "import sys; from shardmill.cli.similar import similar; similar(*sys.argv[1:], count=2);"
        "assert not {'prefect', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, dataset, sample_id(0)], check=True, capture_output=True)
