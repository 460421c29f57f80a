import functools
import hashlib
import http.server
import os
import pickle
import shutil
import tarfile
import threading

import numpy as np
import pytest
import torch

from shardmill.cli.app import main
from shardmill.compat import cifar
from shardmill.compat.cifar import (
    BalancedCIFARDataset,
    count_images_per_class,
    create_balanced_cifar_dataset,
    get_data_loaders,
)
from shardmill.errors import InputError
from shardmill.store import files
from support.research import upload

LABELS = [(7 * row + 3) % 10 for row in range(30)]
PIXELS = np.random.default_rng(0).integers(256, size=(30, 3072), dtype=np.uint8)
BATCHES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]


def write_batch(path, labels=LABELS):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps({b"data": PIXELS[: len(labels)], b"labels": labels}, 2))
    return path


def expected(per_class, labels=LABELS):
    rows = [[row for row, label in enumerate(labels) if label == wanted][:per_class] for wanted in range(10)]
    return b"".join(bytes([labels[row]]) + PIXELS[row].tobytes() for some in rows for row in some)


@pytest.fixture(autouse=True)
def no_outside_download(monkeypatch, tmp_path):
    monkeypatch.setattr(cifar, "URL", str(tmp_path / "absent/cifar-10-python.tar.gz"))


@pytest.fixture
def data(tmp_path):
    for name in BATCHES:
        write_batch(tmp_path / "data/cifar-10-batches-py" / name)
    return tmp_path / "data"


def test_the_first_of_each_class_are_written_to_a_bare_file_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert create_balanced_cifar_dataset(write_batch(tmp_path / "batch"), "out.bin", 2) == "out.bin"
    assert (tmp_path / "out.bin").read_bytes() == expected(2)
    assert sorted(os.listdir()) == ["batch", "out.bin"]


def test_a_short_class_is_an_error_unless_allowed(tmp_path):
    batch = write_batch(tmp_path / "batch", LABELS[:19])
    with pytest.raises(InputError, match=r"batch has too few .*\(class 6 has 1\)"):
        create_balanced_cifar_dataset(batch, tmp_path / "out.bin", 2)
    assert not (tmp_path / "out.bin").exists()
    create_balanced_cifar_dataset(batch, tmp_path / "out.bin", 2, allow_short_classes=True)
    assert (tmp_path / "out.bin").read_bytes() == expected(2, LABELS[:19])


def test_bad_batches_are_named_and_run_nothing(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_batch(tmp_path / "stray", [*LABELS[:-1], 10])
    write_batch(tmp_path / "negative", [*LABELS[:-1], -1])
    (tmp_path / "cut").write_bytes(write_batch(tmp_path / "cut").read_bytes()[:5000])
    (tmp_path / "code").write_bytes(pickle.dumps({b"data": Payload()}))
    for name in ("stray", "negative", "cut", "code", "absent"):
        with pytest.raises(InputError, match=f"/{name} "):
            create_balanced_cifar_dataset(tmp_path / name, tmp_path / "out.bin", 1)
    assert not (tmp_path / "ran").exists()


def test_the_dataset_maps_its_file(tmp_path):
    (tmp_path / "a.bin").write_bytes(expected(1))
    pickled = pickle.dumps(BalancedCIFARDataset(tmp_path / "a.bin"))
    dataset = pickle.loads(pickled)
    image, label = dataset[3]
    assert len(pickled) < 3072 and (len(dataset), label, dataset.labels.tolist()) == (10, 3, list(range(10)))
    assert (
        b"".join(band.tobytes() for band in image.split()) == PIXELS[0].tobytes() == dataset.data[3].tobytes()
    )


@pytest.mark.parametrize("size", [0, 3072, 2 * 3073 - 1])
def test_a_cut_off_file_is_an_error(tmp_path, size):
    (tmp_path / "a.bin").write_bytes(expected(1)[:size])
    with pytest.raises(InputError, match=r"a\.bin is cut off"):
        BalancedCIFARDataset(tmp_path / "a.bin")


def test_only_training_is_shuffled_and_augmented(data):
    train, test = get_data_loaders(8, 0, data, images_per_class=2)
    assert [len(labels) for _, labels in train] == [8, 8, 4]
    images, labels = map(torch.cat, zip(*test, strict=True))
    records = np.frombuffer(expected(2), np.uint8).reshape(20, -1)
    mean, std = np.reshape([0.4914, 0.4822, 0.4465, 0.2023, 0.1994, 0.2010], (2, 3, 1, 1))
    np.testing.assert_allclose(images, (records[:, 1:].reshape(20, 3, 32, 32) / 255 - mean) / std, atol=1e-5)
    assert (images.dtype, labels.dtype, labels.tolist()) == (
        torch.float32,
        torch.int64,
        records[:, 0].tolist(),
    )

    torch.manual_seed(0)
    assert torch.cat([labels for _, labels in train]).tolist() != labels.tolist()
    assert len({train.dataset[0][0].numpy().tobytes() for _ in range(10)}) > 5


def test_an_old_file_is_never_reused(data):
    get_data_loaders(4, 0, data, images_per_class=1)
    (data / "cifar-10/extracted_data/test_data.bin").write_bytes(b"half")
    for loader in get_data_loaders(4, 0, data, images_per_class=3):
        assert count_images_per_class(loader) == dict.fromkeys(range(10), 3)


def test_a_file_that_is_already_right_is_not_written_again(data):
    get_data_loaders(4, 0, data, images_per_class=1)
    os.utime(folder := data / "cifar-10/extracted_data", ns=(0, 0))
    get_data_loaders(4, 0, data, images_per_class=1)
    assert folder.stat().st_mtime_ns == 0


def test_s3(data, bucket):
    upload(data, f"{bucket}/data")
    for count in (1, 2):
        _, test = get_data_loaders(4, 0, f"{bucket}/data", images_per_class=count)
        assert count_images_per_class(test) == dict.fromkeys(range(10), count)
    assert files.read_bytes(f"{bucket}/data/cifar-10/extracted_data/train_data.bin") == expected(2)


def test_an_absent_cifar_is_downloaded_and_checked(data, tmp_path, monkeypatch):
    archive = tmp_path / "cifar-10-python.tar.gz"
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        tar.add(data / "cifar-10-batches-py", "cifar-10-batches-py")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(cifar, "URL", f"http://127.0.0.1:{server.server_port}/{archive.name}")
        try:
            with pytest.raises(InputError, match="SHA-256"):
                get_data_loaders(4, 0, tmp_path / "new", images_per_class=1)
            monkeypatch.setattr(cifar, "SHA256", hashlib.sha256(archive.read_bytes()).hexdigest())
            own = write_batch(tmp_path / "new/cifar-10-batches-py/data_batch_2", [1]).read_bytes()
            get_data_loaders(4, 0, tmp_path / "new", images_per_class=1)
        finally:
            server.shutdown()
    assert sorted(os.listdir(tmp_path / "new/cifar-10-batches-py")) == BATCHES
    assert (tmp_path / "new/cifar-10-batches-py/data_batch_2").read_bytes() == own
    assert (tmp_path / "new/cifar-10/extracted_data/test_data.bin").read_bytes() == expected(1)


def test_the_command_prints_both_counts_and_can_leave_the_data_whole(data, capsys):
    main(["cifar", "--data-dir", str(data), "--no-use-balanced-dataset", "--num-workers", "0"])
    assert capsys.readouterr().out.splitlines() == [
        f"Class counts in train dataset: {dict.fromkeys(range(10), 15)}",
        f"Class counts in test dataset: {dict.fromkeys(range(10), 3)}",
    ]
    assert not (data / "cifar-10").exists()


def test_the_command_obeys_its_path_flags(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_batch(tmp_path / "one")
    write_batch(tmp_path / "two", LABELS[::-1])
    flags = "cifar --batch-size 7 --num-workers 0 --use-balanced-dataset --train-images-per-class 2"
    flags += (
        " --train-data-batch-path one --test-data-batch-path two --train-output-path a.bin --test-output-path"
    )
    main([*flags.split(), "b.bin"])
    for output in ("a.bin", "one"):
        with pytest.raises(SystemExit, match="2"):
            main([*flags.split(), output])
        assert f"{output} is named twice" in capsys.readouterr().err
    assert (tmp_path / "a.bin").read_bytes() == expected(2)
    assert (tmp_path / "b.bin").read_bytes() == expected(2, LABELS[::-1])


def test_golden_files(golden_dir, tmp_path):
    golden = shutil.copytree(golden_dir / "executorch_cifar", tmp_path / "golden")
    for batch, name, count in (("data_batch_1", "train_data.bin", 3), ("test_batch", "test_data.bin", 2)):
        create_balanced_cifar_dataset(golden / batch, tmp_path / name, count, allow_short_classes=count == 2)
        assert (tmp_path / name).read_bytes() == (golden / name).read_bytes()
    decoded = np.load(golden / "train_decoded.npz")
    images, labels = zip(
        *(BalancedCIFARDataset(golden / "train_data.bin")[row] for row in range(4)), strict=True
    )
    assert np.array_equal(np.stack(images), decoded["images"]) and np.array_equal(labels, decoded["labels"])
