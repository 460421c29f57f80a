import contextlib
import itertools
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.errors import InputError, ShardmillError
from support.loading import ids_of, pixels_of, small_loader
from support.pictures import TINTS, encoded, picture
from support.servers import running, wait_until
from support.versions import labelled, publish, sample_id

EXAMPLES = Path(__file__).parents[2] / "examples"


def world(uri, size, **options):
    return [
        small_loader(uri, batch_size=12 // size, rank=rank, world_size=size, **options)
        for rank in range(size)
    ]


def global_batches(loaders, count=None):
    """The pixels by id of each step, without the repeats that fill a last one."""
    taken = [list(itertools.islice(loader, count)) for loader in loaders]
    return [
        pixels_of(batch for batch in step if not batch["repeated"].any()) for step in zip(*taken, strict=True)
    ]


@settings(max_examples=15)
@given(
    st.sampled_from([1, 2, 4]),
    st.sampled_from([1, 3, 6]),
    st.integers(0, 4),
    st.integers(0, 1),
    st.booleans(),
)
def test_a_state_resumes_exactly_on_any_ranks_and_workers(pets, before, after, stop, workers, weighted):
    options = {"seed": 3, "weights": {"cat": 0.5} if weighted else None}
    first = world(pets, before, num_workers=workers if before == 1 else 0, **options)
    second = world(pets, after, num_workers=1 - workers if after == 1 else 0, **options)
    whole = world(pets, 1, **options)
    for loader in first + whole:
        loader.set_epoch(2)
    done = global_batches(first, stop)
    (state,) = {json.dumps(loader.state_dict()) for loader in first}
    assert len(state) < 250
    for loader in second:
        loader.load_state_dict(json.loads(state))
    found, expected = done + global_batches(second), global_batches(whole)
    # Two copies of a weighted sample in one step have one id and two crops.
    assert list(map(set, found)) == list(map(set, expected)) if weighted else found == expected
    assert second[0].state_dict() == whole[0].state_dict()


def test_each_loop_is_a_new_epoch_unless_one_is_set(pets):
    loader = small_loader(pets)
    first, second = ids_of(loader), ids_of(loader)
    assert first != second and loader.epoch == 2
    loader.set_epoch(0)
    assert next(iter(loader))["id"] == first[:8]
    assert ids_of(loader) == second
    val = small_loader(pets, split="val", batch_size=2)
    next(iter(val))
    assert list(pixels_of(val).items()) == list(pixels_of(small_loader(pets, split="val")).items())


def test_setting_the_loaded_epoch_keeps_the_place(pets):
    loader, resumed = small_loader(pets), small_loader(pets)
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(0)
    assert ids_of(resumed) == ids_of(batches)


def test_a_state_from_the_last_batch_goes_on_to_the_next_epoch(pets):
    loader, resumed = small_loader(pets), small_loader(pets)
    list(itertools.islice(loader, len(loader)))
    state = loader.state_dict()
    resumed.load_state_dict(state)
    assert ids_of(resumed) == ids_of(loader) != []
    resumed.load_state_dict(state)
    resumed.set_epoch(0)
    assert list(resumed) == []


def test_resuming_reads_nothing_that_was_done(pets):
    loader = small_loader(pets)
    list(itertools.islice(loader, 6))
    seen = []
    resumed = small_loader(pets, transform=lambda image: seen.append(image) or 0)
    resumed.load_state_dict(loader.state_dict())
    assert len(ids_of(resumed)) == len(seen) == 2


def test_an_overtaken_loop_stops_with_an_error(pets):
    loader = small_loader(pets)
    next(old := iter(loader))
    next(iter(loader))
    with pytest.raises(ShardmillError, match="another loop"):
        next(old)


def test_a_state_reopens_its_version(tmp_path):
    old = publish(tmp_path, labelled(20))
    folder = tmp_path / "datasets/pets"
    loader = small_loader(folder)
    next(batches := iter(loader))
    state, rest = loader.state_dict(), pixels_of(batches)
    new = publish(tmp_path, labelled(30))
    resumed = small_loader(folder)
    assert resumed.version == new.version
    with pytest.raises(InputError, match="seed"):
        resumed.load_state_dict(state | {"seed": 1})
    assert resumed.version == new.version
    resumed.load_state_dict(state)
    assert (resumed.version, pixels_of(resumed)) == (old.version, rest)

    with pytest.raises(InputError, match=f"{old.version}.*{new.version}"):
        small_loader(new.uri).load_state_dict(state)
    shutil.rmtree(old.uri)
    with pytest.raises(InputError, match=f"{old.version}.*{new.version}"):
        small_loader(folder).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 7}, "seed 0, but this loader has 7"),
        ({"split": "val"}, "'train'.*'val'"),
        ({"format": "lmdb"}, "'webdataset'.*'lmdb'"),
        ({"shuffle": False}, "shuffle True"),
        ({"where": {"label": "cat"}}, "same `where`"),
        ({"weights": "balanced"}, "`weights`"),
    ],
)
def test_a_state_of_another_order_is_refused(pets, options, message):
    with pytest.raises(InputError, match=message):
        small_loader(pets, **options).load_state_dict(small_loader(pets).state_dict())


def test_a_newer_state_is_refused_by_name(pets):
    loader = small_loader(pets)
    assert loader.state_dict()["format_version"] == 1
    with pytest.raises(InputError, match="format version 2, and this shardmill reads up to 1; upgrade"):
        loader.load_state_dict({"format_version": 2})


def test_a_broken_state_is_refused(pets):
    loader = small_loader(Path(pets).parent)
    next(iter(loader))
    whole = loader.state_dict()
    odd = [None, -1, 1.0, 10**5000, "x" * 300, [0], np.zeros(2), torch.zeros(2)]
    changes = [{name: value} for name in whole for value in odd]
    changes += [{"position": position} for position in (51, "3", True)] + [{"shuffle": 1}, {"seed": False}]
    changes += [{"version": name} for name in ("", "..", "a\0", "\ud800", "latest", "x" * 255)]
    for state in ({}, None, json.dumps(whole), list(whole), *(whole | change for change in changes)):
        with pytest.raises(InputError, match="The state"):
            loader.load_state_dict(state)
        assert loader.state_dict() == whole


@pytest.mark.parametrize("drop_last", [False, True])
def test_another_global_batch_takes_the_remaining_samples(pets, drop_last):
    loader = small_loader(pets)
    done = ids_of(itertools.islice(loader, 2))
    rest = []
    for rank in range(3):
        resumed = small_loader(pets, batch_size=11, rank=rank, world_size=3, drop_last=drop_last)
        resumed.load_state_dict(loader.state_dict())
        rest += ids_of(batch for batch in resumed if not batch["repeated"].any())
    assert len(done + rest) == len(set(done + rest)) == 50 - drop_last


def test_a_world_without_a_rank_is_refused(pets):
    loader = small_loader(pets, world_size=2)
    assert len(loader) == 4
    with pytest.raises(InputError, match="no rank is known"):
        list(loader)


def test_a_job_sets_the_rank_late_and_agrees_on_one_version(tmp_path):
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    folder = tmp_path / "datasets/pets"
    old = publish(tmp_path, labelled(20))
    early = small_loader(folder)
    publish(tmp_path, labelled(40))
    late, measured, saved = (small_loader(folder) for _ in range(3))
    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=torch.distributed.HashStore())
    try:
        assert len(early) == 2
        assert (len(measured), measured.version) == (2, old.version)
        assert saved.state_dict() == early.state_dict()
        assert ids_of(early) == ids_of(late) == ids_of(small_loader(old.uri, rank=1, world_size=2))
        assert small_loader(folder).version == old.version
        assert len(ids_of(small_loader(folder, world_size=1))) == 20
    finally:
        torch.distributed.destroy_process_group()


def test_a_killed_torchrun_job_resumes_as_one_process(pets, tmp_path):
    def log(name):
        path = tmp_path / f"rank-{name}.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    example = [EXAMPLES / "resume.py", pets, tmp_path, "--global-batch=2", "--workers=0"]
    # The ranks meet through files, so that only gloo listens, and only on loopback.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint={tmp_path}/meeting", "--rdzv-conf=store_type=file"]
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [*torchrun, *example, "--pause=0.3", f"--init-method=file://{tmp_path}/group"]
    with running(command, tmp_path / "output", env=environment) as job:
        wait_until(lambda: len(log("0-of-2")) > 3 or job.poll() is not None, "four steps", 600)
        assert job.poll() is None, (tmp_path / "output").read_text()
        for name in ("0-of-2", "1-of-2"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(log(name)[0]["pid"], signal.SIGKILL)
        assert job.wait(120) != 0
    position = torch.load(tmp_path / "checkpoint.pt")["loader"]["position"]
    assert 0 < position < 50
    subprocess.run([sys.executable, *example], check=True)

    before = [
        id for step in log("0-of-2") + log("1-of-2") if step["position"] <= position for id in step["ids"]
    ]
    after = [step["ids"] for step in log("0-of-1")]
    assert sorted(itertools.chain(before, *after)) == sorted(map(sample_id, range(50)))
    assert after == [batch["id"] for batch in small_loader(pets, batch_size=2)][position // 2 :]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("checkpoint", ["step=3.ckpt", "step=7.ckpt", "step=9.ckpt", "epoch=0.ckpt"])
def test_lightning_resumes_from_its_own_checkpoint(pets, tmp_path, checkpoint):
    lightning = pytest.importorskip("lightning.pytorch")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(16, 1), []

        def training_step(self, batch, number):
            self.seen.append(pixels_of([batch]))
            return self.layer(batch["image"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def fit(callbacks, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=2,
            accelerator="cpu",
            callbacks=callbacks,
            enable_checkpointing=bool(callbacks),
            **quiet,
        )
        trainer.fit(model := Model(), small_loader(pets), **options)
        return model.seen

    save = lightning.callbacks.ModelCheckpoint
    whole = fit(
        [
            save(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1),
            save(tmp_path, "{epoch}", save_top_k=-1),
        ]
    )
    assert len(whole) == 14 and whole[:7] != whole[7:]
    done = torch.load(tmp_path / checkpoint)["global_step"]
    assert fit([], ckpt_path=tmp_path / checkpoint) == whole[done:]


def test_the_training_example_learns(tmp_path, monkeypatch, capsys):
    samples = [{"data": encoded(picture(n, tint=TINTS[n % 3])), "label": str(n % 3)} for n in range(128)]
    monkeypatch.setattr(sys, "argv", ["train.py", publish(tmp_path, samples).uri, "--epochs=4"])
    torch.manual_seed(0)
    runpy.run_path(str(EXAMPLES / "train.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1].rstrip("%")) > 90
