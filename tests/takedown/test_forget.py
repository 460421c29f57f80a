"""shardmill forget, on stores that real runs wrote."""

import hashlib
import shutil
import tarfile
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from PIL import Image

from shardmill import flows, takedown
from shardmill.cli import main
from shardmill.formats import read_kept
from shardmill.images import decode
from shardmill.ingest.screening import fingerprint_of
from shardmill.store.history import History
from shardmill.store.integrity import verify
from shardmill.store.leases import announce
from shardmill.store.objects import Store
from shardmill.store.tombstones import FORGOTTEN, load
from shardmill.store.versions import open_version
from support import stored as first_release
from support.ingesting import run_ingest
from support.models import tiny_model
from support.pictures import encoded, picture
from support.research import contents, datasets, upload
from support.runs import NO_AUDIT, rows_of
from support.sources import write_files
from support.traces import find_traces, picture_traces, vector_traces
from support.versions import GENERAL_FORMATS, labelled, publish, sample_id
from support.web import serving

SIZE = (192, 144)
PICTURES = {
    f"{'cat' if number % 2 else 'dog'}/{number}.jpg": encoded(picture(number, SIZE), quality=90)
    for number in range(8)
}
TARGET, BYSTANDER = "cat/3.jpg", "dog/4.jpg"
COPIES = {"cat/same.jpg": PICTURES[TARGET], "cat/small.jpg": encoded(picture(3, SIZE).resize((128, 96)))}


def forget(dataset, *names):
    main(["forget", str(dataset), *map(str, names), "--yes"])


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["forget", *map(str, arguments)])
    return stopped.value.code, capsys.readouterr().err


def kept_ids(dataset):
    return {row["id"] for row in open_version(dataset).table().to_pylist() if row["status"] == "kept"}


@pytest.fixture(scope="module")
def built(tmp_path_factory, prefect_server):
    """Two datasets share the image: one unpacks it from an archive, and one downloads it at two sizes."""
    root = tmp_path_factory.mktemp("takedown")
    model, store = tiny_model(root / "model"), str(root / "store")
    for name, data in (PICTURES | COPIES).items():
        (root / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "photos" / name).write_bytes(data)
    with tarfile.open(root / "photos.tar.gz", "w:gz") as archive:
        archive.add(root / "photos", "photos")
    photos = {
        "name": "photos",
        "sources": [{"kind": "folder", "uri": str(root / "photos.tar.gz")}],
        "embed": {"model": model, "size": 32, "precision": "fp32"},
        "neighbors": {"k": 3},
        "audit": {"labels": "ignore", "outliers": "ignore"},
        "outputs": [{"format": "webdataset", "features": True}, {"format": "folder", "resize": 50}],
        "store": store,
    }
    result = flows.run(photos)
    with serving({f"/{name}": data for name, data in PICTURES.items()}) as site:
        (root / "urls.csv").write_text("url\n" + "".join(f"{site.url(f'/{name}')}\n" for name in PICTURES))
        web = {"name": "web", "sources": [{"kind": "table", "uri": str(root / "urls.csv")}], "store": store}
        web |= {"audit": NO_AUDIT, "download": {"allow_private": True}}
        small = flows.run(web | {"download": {"allow_private": True, "resize": 40}})
        main(["pin", small.uri])
        flows.run(web)

        rows, traces = rows_of(result), {}
        for name in (TARGET, BYSTANDER):
            with h5py.File(f"{result.uri}/neighbors.h5") as file:
                half = file["features"][rows[name]["image"]]
            with tarfile.open(f"{result.uri}/webdataset/train-000000.tar") as shard:
                id = next(
                    row["id"]
                    for row in rows.values()
                    if row["image"] == rows[name]["image"] and row["repeat"]
                )
                vector = np.frombuffer(shard.extractfile(f"{id}.npy").read()[-4 * len(half) :], "<f4")
            (shrunk,) = read_kept(open_version(small.uri), [rows_of(small)[name]["id"]])
            resized = next(Path(result.uri, "folder").rglob(f"{id}.jpg")).read_bytes()
            traces[name] = picture_traces(PICTURES[name]) | {
                "half": half.tobytes(),
                "vector": vector.tobytes(),
            }
            traces[name] |= {"shrunk": shrunk[-70:], "resized": resized[-70:]}
        traces[TARGET] |= {
            f"small {kind}": trace for kind, trace in picture_traces(COPIES["cat/small.jpg"]).items()
        }
        for wanted in traces.values():
            assert find_traces(store, wanted).keys() == wanted.keys()
        yield SimpleNamespace(root=root, rows=rows, traces=traces, site=site, recipes=[photos, web])


@pytest.fixture
def store(built, tmp_path):
    return Path(shutil.copytree(built.root / "store", tmp_path / "store"))


def check_forgotten(built, store):
    assert find_traces(store, built.traces[TARGET]) == {}
    for name, count in (("photos", 7), ("web", 7)):
        latest = open_version(f"{store}/datasets/{name}")
        assert verify(latest) == {}
        assert (
            len(list(read_kept(latest, kept_ids(latest.uri)))) == latest.manifest["counts"]["kept"] == count
        )
    (pin,) = Store(str(store)).list("pins")
    assert len(kept_ids(f"{store}/datasets/{pin.removeprefix('pins/')}")) == 7


def test_no_byte_is_left_and_no_run_brings_one_back(built, store, capsys):
    sources = contents(built.root / "photos")
    forget(store / "datasets/photos", built.rows[TARGET]["id"])
    said = capsys.readouterr().out
    assert all(name in said for name in (TARGET, *COPIES, "Your source files are not deleted"))
    check_forgotten(built, store)
    assert find_traces(store, built.traces[BYSTANDER]).keys() == built.traces[BYSTANDER].keys()
    assert contents(built.root / "photos") == sources

    latest = open_version(store / "datasets/photos")
    rows, old = rows_of(latest), datasets(next(built.root.glob("store/datasets/photos/*/neighbors.h5")))
    features = datasets(f"{latest.uri}/neighbors.h5")["features"]
    for name, row in rows.items():
        if name in (TARGET, *COPIES):
            assert (row["status"], row["reason"], row["sha256"], row["image"]) == (
                "filtered",
                FORGOTTEN,
                None,
                None,
            )
        else:
            assert np.array_equal(features[row["image"]], old["features"][built.rows[name]["image"]])
    assert History(Store(str(store)), "photos").unannounced_move(latest.version)

    asked = len(built.site.asked())
    for recipe in built.recipes:
        result = flows.run(recipe | {"store": str(store)})
        assert rows_of(result)[TARGET]["reason"] == FORGOTTEN
        assert result.stages.get("embed", {"computed": 0})["computed"] == 0
    assert len(built.site.asked()) == asked
    check_forgotten(built, store)


def test_it_works_on_s3_without_the_cache_or_the_sources(built, store, bucket):
    shutil.rmtree(store / "cache")
    upload(store, bucket)
    forget(f"{bucket}/datasets/web", built.site.url(f"/{TARGET}"))
    check_forgotten(built, bucket)
    assert (
        "data:image/jpeg" in Store(open_version(f"{bucket}/datasets/photos").uri).read("report.html").decode()
    )


def copy_before_each_change(store, patch):
    """The stores that a kill would leave before each write and deletion, once its lease has expired."""
    put, delete, copies, lock = Store._put, Store.delete, [], threading.Lock()

    def change(action, self, path, *rest, **more):
        with lock:
            if not path.startswith("leases/") and (action is put or (store / path).exists()):
                target = store.with_name(str(len(copies)))
                copies.append(shutil.copytree(store, target, ignore=shutil.ignore_patterns("leases")))
            return action(self, path, *rest, **more)

    patch.setattr(Store, "_put", lambda *arguments, **more: change(put, *arguments, **more))
    patch.setattr(Store, "delete", lambda self, *paths: [change(delete, self, path) for path in paths])
    return copies


def test_the_same_command_finishes_after_a_kill_at_any_step(tmp_path, monkeypatch):
    """Only an old version lists the first image, so its name must outlive that version."""
    whole, samples, names = tmp_path / "store", labelled(4), [sample_id(3), sample_id(1)]
    main(["pin", publish(whole, samples).uri])
    publish(whole, samples[:3])
    traces = {number: samples[number]["data"][-70:] for number in (1, 3)}
    agreed = takedown.plan_takedown(f"{whole}/datasets/pets", names)
    with monkeypatch.context() as patch:
        killed = copy_before_each_change(whole, patch)
        forget(whole / "datasets/pets", *names)
    assert len(killed) > 15
    for store in killed:
        dataset = f"{store}/datasets/pets"
        assert verify(open_version(dataset)) == {}
        takedown.forget(dataset, names, replace(agreed, store=Store(str(store))))
        assert find_traces(store, traces) == {}
        assert kept_ids(dataset) == {sample_id(0), sample_id(2)}
        (pin,) = store.glob("pins/pets/*")
        assert verify(open_version(f"{dataset}/{pin.name}")) == {}


def test_a_token_that_selects_the_picture_takes_and_keeps_out_no_other(tmp_path, prefect_server):
    pages = {
        f"/1.jpg?token={number}": encoded(picture(seed, SIZE)) for number, seed in enumerate([1, 2, 1, 3])
    }
    recipe = {"name": "web", "sources": [{"kind": "table", "uri": str(tmp_path / "urls.csv")}]}
    recipe |= {"store": str(tmp_path / "store"), "audit": NO_AUDIT, "download": {"allow_private": True}}
    with serving(pages | {"/other.jpg": PICTURES[BYSTANDER]}) as site:

        def night(path):
            (tmp_path / "urls.csv").write_text(f"url\n{site.url(path)}\n{site.url('/other.jpg')}\n")
            rows = open_version(flows.run(recipe, accept_loss=True).uri).table().to_pylist()
            return next(row["sha256"] or row["reason"] for row in rows if "token" in row["source"])

        first, second, again, third = pages
        hashes = {path: hashlib.sha256(data).hexdigest() for path, data in pages.items()}
        assert [night(first), night(second)] == [hashes[first], hashes[second]]
        forget(tmp_path / "store/datasets/web", site.url(first))
        assert find_traces(
            tmp_path / "store", {path: pages[path][-70:] for path in (first, second)}
        ).keys() == {second}
        assert list(map(night, [again, third])) == [FORGOTTEN, hashes[third]]


def test_a_store_of_the_first_release(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "release/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    store, dataset = tmp_path / "store", tmp_path / "store/datasets/shapes"
    rows, traces = (
        {row["source"].rsplit("/", 1)[1]: row for row in open_version(dataset).table().to_pylist()},
        {},
    )
    for name in ("c.png", "1.png"):
        (data,) = read_kept(open_version(dataset), [rows[name]["id"]])
        vector = first_release.vector(first_release.SAMPLES[name].seed)
        traces |= {name: data[100:200], f"{name} vector": vector_traces(vector)["vector as <f4"]}
    traces["caption"] = b"two pets"
    assert find_traces(store, traces).keys() == traces.keys()
    before = kept_ids(dataset)

    forget(dataset, rows["copy.png"]["source"], rows["1.png"]["sha256"].upper())
    assert find_traces(store, traces) == {}
    assert before - kept_ids(dataset) == {rows["c.png"]["id"], rows["1.png"]["id"]}
    versions = [open_version(path) for path in dataset.iterdir() if path.is_dir()]
    assert [verify(version) for version in versions] == [{}, {}]
    assert open_version(dataset).outputs.keys() == {*GENERAL_FORMATS, "coco"}


@pytest.fixture
def pets(tmp_path, monkeypatch):
    """Without a cache. The third sample only looks like the first, and the last two differ by a secret."""
    samples = labelled(6)
    for number, sample in enumerate(samples[:3]):
        (path := tmp_path / f"{number}.jpg").write_bytes(sample["data"])
        sample["source"] = str(path)
    samples[2] |= {"flags": ["lookalike"], "duplicate_of": sample_id(0)}
    samples[3] |= {"source": "https://example.invalid/a.jpg?X-Amz-Date=1&X-Amz-Signature=***"}
    samples[4]["source"] = samples[5]["source"] = "https://example.invalid/get?token=***"
    (tmp_path / "complaint.jpg").write_bytes(samples[0]["data"])
    publish(tmp_path / "store", samples)
    monkeypatch.chdir(tmp_path)
    return "store/datasets/pets"


@pytest.mark.parametrize(
    ("name", "number"),
    [
        ("0.jpg", 0),
        ("complaint.jpg", 0),
        (hashlib.sha256(labelled(1)[0]["data"]).hexdigest(), 0),
        ("https://example.invalid/a.jpg?X-Amz-Date=2&X-Amz-Signature=abc", 3),
        (sample_id(4), 4),
    ],
)
def test_a_name_takes_its_image_and_no_other(pets, name, number, capsys):
    before = kept_ids(pets)
    forget(pets, name)
    assert before - kept_ids(pets) == {sample_id(number)}
    latest = open_version(pets).version
    forget(pets, name)
    assert open_version(pets).version == latest
    assert "abc" not in capsys.readouterr().out.replace(latest, "")


@pytest.mark.parametrize(
    "name", ["nobody.jpg", "f" * 64, "https://example.invalid/get?token=x", "", "store", "\udcff"]
)
def test_a_name_that_matches_nothing_deletes_nothing(pets, name, capsys):
    before = contents(Path("store"))
    status, said = refusal(capsys, pets, sample_id(0), name, "--yes")
    assert status == 2
    assert "nothing was deleted" in said or "Name each image" in said
    assert contents(Path("store")) == before


@pytest.mark.parametrize(("answer", "left"), [(None, 6), ("", 6), ("y", 5)])
def test_it_asks_first(pets, monkeypatch, answer, left):
    monkeypatch.setattr("sys.stdin.isatty", lambda: answer is not None)
    monkeypatch.setattr("builtins.input", lambda _: answer)
    main(["forget", pets, sample_id(0)])
    assert len(kept_ids(pets)) == left
    assert Path("store/tombstones").exists() == (left == 5)


def test_it_refuses_while_a_run_is_live(pets, tmp_path, capsys):
    with announce(Store(str(tmp_path / "store")), "run", "cars"):
        status, said = refusal(capsys, pets, sample_id(0), "--yes")
    assert (status, len(kept_ids(pets))) == (1, 6)
    assert "A run of cars is in progress" in said


def test_an_export_is_refused(pets, capsys):
    main(["export", pets, "copy"])
    status, said = refusal(capsys, "copy", sample_id(0), "--yes")
    assert status == 2
    assert "a copy outside any store" in said


def test_files_of_the_users_stay_wherever_they_lie(pets):
    data, version = Path("0.jpg").read_bytes(), Path(open_version(pets).uri)
    theirs = [Path("store/originals/cat/0.jpg"), Path("store/cache/mine/0.jpg"), version / "mine.jpg"]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    forget(pets, "0.jpg")
    assert [path.read_bytes() for path in theirs] == [data] * 3
    assert list(version.iterdir()) == [version / "mine.jpg"]


def test_a_dataset_that_keeps_nothing_else_goes_whole(tmp_path):
    version = publish(tmp_path, labelled(1))
    for _ in range(2):
        forget(version.uri, sample_id(0))
    assert contents(tmp_path / "datasets") == {}


def test_a_duplicate_of_the_first_release_goes_only_if_it_is_the_same_picture(tmp_path):
    mirrored = picture(0, SIZE).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    samples = [{"data": encoded(one, quality=95)} for one in (picture(0, SIZE), mirrored, picture(1, SIZE))]
    for sample in samples[1:]:
        sample |= {"flags": ["duplicate"], "duplicate_of": sample_id(0)}
    forget(publish(tmp_path, samples).uri, sample_id(0))
    assert kept_ids(tmp_path / "datasets/pets") == {sample_id(2)}


@pytest.mark.parametrize("count", [1, 3])
def test_a_dark_cameras_other_frames_stay_now_and_later(tmp_path, count):
    scene, frames = np.asarray(picture(5, (640, 480)), float) / 8 + 12, []
    for number in range(4):
        shot = scene + np.random.default_rng(number).normal(0, 0.5, scene.shape)
        shot[200:212, 100 * number + 50 : 100 * number + 56] -= 10
        frames.append(encoded(Image.fromarray(shot.round().astype(np.uint8)), quality=75))
    store = Store(str(tmp_path / "store"))
    listed = frames[:count]
    write_files(tmp_path, {f"{number}.jpg": data for number, data in enumerate(listed)})
    run_ingest([tmp_path / f"{number}.jpg" for number in range(count)], store)
    forget(publish(store.url, [{"data": data} for data in (*listed, PICTURES[TARGET])]).uri, sample_id(0))
    assert kept_ids(f"{store.url}/datasets/pets") == {sample_id(number + 1) for number in range(count)}
    assert not any(load(store).matches(fingerprint_of(later)) for later in frames[count:])
    assert load(store).matches(fingerprint_of(encoded(decode(frames[0]), quality=95)))
