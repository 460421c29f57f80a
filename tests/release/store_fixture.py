"""Stores the fixture of a new format version, once: `pytest tests/release/store_fixture.py`.

It works on a stand-in for S3 and behind a stand-in proxy, so that the store names no real path or host.
"""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import s3fs
from PIL import Image

from shardmill import flows
from shardmill.cli import main
from shardmill.loaders import ShardLoader
from shardmill.store.versions import FORMAT_VERSION, open_version
from support.pictures import encoded
from support.stored import BUCKET, CLASSES, FORMATS, SAMPLES, SIDE, pixels, vector
from support.web import serving

SITE = "http://pictures.invalid"
INPUTS = f"{BUCKET}/inputs"
STEM = Path(__file__).with_name(f"format-{FORMAT_VERSION}")
RECIPE = {
    "name": "shapes",
    "classes": CLASSES,
    "sources": [
        {"kind": "table", "uri": f"{INPUTS}/urls.csv"},
        {"kind": "coco", "uri": f"{INPUTS}/images", "annotations": f"{INPUTS}/coco.json"},
    ],
    "download": {"allow_private": True},
    "embed": {"features": f"{INPUTS}/vectors.npy"},
    "neighbors": {"k": 3, "metric": "l2"},
    "audit": {"labels": "ignore", "outliers": "ignore"},
    "store": f"{BUCKET}/store",
}
# The older version lacks one sample, and differs in three.
OLDER = {name: sample for name, sample in SAMPLES.items() if name != "f.png"} | {
    "d.png": SAMPLES["d.png"]._replace(label="cat"),
    "e.png": SAMPLES["e.png"]._replace(split="train"),
    "2.png": SAMPLES["2.png"]._replace(seed=11),
}
LOADERS = [{"format": format, "seed": 3} for format in FORMATS]
LOADERS += [{"weights": {"cat": 3}, "where": {"label": ["cat", "dog"]}}, {"shuffle": False}]


def png(sample):
    return encoded(Image.fromarray(pixels(sample.seed)), "PNG")


def inputs(samples):
    drawn = {name: sample for name, sample in samples.items() if sample.boxes}
    table = "url,label,split,caption,shop\n" + "".join(
        f"{SITE}/{name},{sample.label or ''},{sample.split},{''.join(sample.captions)},north\n"
        for name, sample in samples.items()
        if name not in drawn
    )
    notes = []
    for number, sample in enumerate(drawn.values(), 1):
        notes += [{"image_id": number, "caption": caption} for caption in sample.captions]
        for label, x, y, width, height in sample.boxes:
            outline = [x, y, x + width, y, x + width, y + height, x, y + height]
            shapes = {"bbox": [x, y, width, height], "segmentation": [outline]}
            notes.append({"image_id": number, "category_id": CLASSES.index(label) + 1, **shapes})
    coco = {
        "images": [
            {"id": n, "file_name": name, "width": SIDE, "height": SIDE} for n, name in enumerate(drawn, 1)
        ],
        "annotations": [{"id": number} | note for number, note in enumerate(notes, 1)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(CLASSES, 1)],
    }
    np.save(vectors := io.BytesIO(), [vector(sample.seed) for sample in samples.values()])
    return {f"images/{name}": png(sample) for name, sample in drawn.items()} | {
        "urls.csv": table.encode(),
        "coco.json": json.dumps(coco).encode(),
        "vectors.npy": vectors.getvalue(),
        "vectors.txt": "\n".join(samples).encode(),
    }


def ids_of(result):
    rows = open_version(result.uri).table().to_pylist()
    return {row["source"].rsplit("/", 1)[1]: row["id"] for row in rows}


def interrupted(uri, options):
    loader = ShardLoader(uri, batch_size=2, num_workers=0, image_size=SIDE, **options)
    loader.set_epoch(4)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    rest = [batch["id"] for batch in batches]
    return {"options": options, "state": state, "rest": rest, "next": [batch["id"] for batch in loader]}


def test_store_the_fixture(bucket, prefect_server, monkeypatch):
    assert not STEM.with_suffix(".json").exists(), "a format's fixture is never stored again"
    (fs := s3fs.S3FileSystem(use_listings_cache=False)).mkdir(BUCKET)
    pages = {f"{SITE}/{name}": png(sample) for name, sample in SAMPLES.items() if sample.status != "failed"}
    with serving(pages) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url())
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        fs.pipe({f"{INPUTS}/{name}": data for name, data in inputs(OLDER).items()})
        old = flows.run(RECIPE)
        decisions = f"id,decision,label\n{ids_of(old)['dropped.png']},drop,\n".encode()
        fs.pipe(
            {
                f"{INPUTS}/{name}": data
                for name, data in (inputs(SAMPLES) | {"decisions.csv": decisions}).items()
            }
        )
        outputs = [{"format": format, "features": True} for format in FORMATS]
        new = flows.run(RECIPE | {"outputs": outputs}, overrides=[f"audit.decisions={INPUTS}/decisions.csv"])
    main(["pin", old.uri])

    facts = {
        "versions": [old.version, new.version],
        "ids": ids_of(new),
        "loaders": [interrupted(new.uri, options) for options in LOADERS],
    }
    with tarfile.open(f"{STEM}.tar.xz", "w:xz") as archive:
        for path in fs.find(BUCKET):
            if not (name := path.split("/", 1)[1]).startswith("store/cache/"):
                member = tarfile.TarInfo(name)
                member.size = len(data := fs.cat(path))
                archive.addfile(member, io.BytesIO(data))
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in facts.items())
    STEM.with_suffix(".json").write_text(f"{{\n{lines}\n}}\n")
