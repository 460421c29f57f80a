import io
import shutil
import tarfile

import numpy as np
from PIL import Image

from shardmill import flows, open_dataset
from shardmill.images.masks import encode_mask
from support.pictures import encoded, picture
from support.viewing import viewing


def test_what_a_run_dropped_is_shown_and_the_next_run_obeys(prefect_server, tmp_path):
    mask = encode_mask(np.tile(np.repeat([0, 2], 150), (200, 1)))
    photos = [encoded(picture(number, (300, 200))) for number in range(4)]
    with tarfile.open(tmp_path / "scans.tar.gz", "w:gz") as archive:
        members = {
            "images/0.jpg": photos[0],
            "images/1.jpg": photos[1],
            "masks/0.png": mask,
            "masks/1.png": mask,
        }
        for name, data in members.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    for number in (2, 3):
        (tmp_path / f"{number}.jpg").write_bytes(photos[number])
    (tmp_path / "list.csv").write_text("path,license\n2.jpg,cc0\n3.jpg,none\n")
    (decisions := tmp_path / "review.csv").write_text("path;decision;who\n1.jpg;drop;Ada\n")
    scans = tmp_path / "scans.tar.gz"
    recipe = {
        "name": "scans",
        "store": str(tmp_path / "store"),
        "sources": [
            {"kind": "folder", "uri": f"{scans}/images", "masks": f"{scans}/masks"},
            {"kind": "table", "uri": str(tmp_path / "list.csv")},
        ],
        "audit": dict.fromkeys(("duplicates", "leaks", "labels", "outliers"), "ignore")
        | {"decisions": str(decisions)},
        "select": {"where": "license IS DISTINCT FROM 'none'"},
        "max_shrink": 1,
    }
    first = flows.run(recipe).uri

    with viewing(first) as view:
        assert view.rows(status="dropped") == [1, 3]
        assert [view.ask("picture", row=row) for row in range(4)] == photos
        assert view.ask("sample", row=3)["width"] == 300
        assert [one["value"] for one in view.ask("mask-legend", row=1)] == [0, 2]
        view.decide([1], "keep")
        view.decide([2], "drop")
    assert decisions.read_text().startswith("path;decision;who\n1.jpg;drop;Ada\n")

    for pack in (tmp_path / "store/cache/unpacked").iterdir():
        shutil.rmtree(pack)
    with viewing(first) as view:
        assert view.ask("origin", row=1)["origin"] == "thumbnail"
        assert Image.open(io.BytesIO(view.ask("picture", row=1))).size == (96, 64)

    statuses = open_dataset(flows.run(recipe).uri).samples["status"].to_pylist()
    assert statuses == ["kept", "kept", "filtered", "filtered"]
