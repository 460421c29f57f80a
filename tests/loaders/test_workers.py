import multiprocessing
import os
import signal

import pytest
import torch
from torch.utils.data import DataLoader

from shardmill.errors import ShardmillError
from shardmill.loaders import ShardDataset
from support.loading import ids_of, pixels_of, small_loader


def noise(picture):
    return torch.rand(3)


@pytest.mark.parametrize("transform", [None, noise])
def test_killed_workers_change_no_sample_and_no_pixel(pets, caplog, transform):
    options = {"batch_size": 4, "transform": transform}
    unbroken, others = small_loader(pets, **options), set(multiprocessing.active_children())
    loader = small_loader(pets, num_workers=2, multiprocessing_context="fork", **options)
    for kills in ({0: 1, 5: 2, 12: 1}, {}):  # after step 12, the last, a worker dies idle
        found = []
        for step, batch in enumerate(loader):
            found.append(batch)
            for worker in list(set(multiprocessing.active_children()) - others)[: kills.get(step, 0)]:
                os.kill(worker.pid, signal.SIGKILL)
                worker.join()
        assert list(pixels_of(found).items()) == list(pixels_of(unbroken).items())
    assert "A loader worker was killed" in caplog.text
    del loader
    assert not set(multiprocessing.active_children()) - others


def test_a_batch_that_always_kills_its_worker_is_named(pets):
    first = ids_of(small_loader(pets))[0]
    loader = small_loader(
        pets, num_workers=1, multiprocessing_context="fork", transform=lambda _: os._exit(7)
    )
    with pytest.raises(ShardmillError, match=f"exited with status 7, 3 times in a row.*{first}"):
        list(loader)


def exhausted(picture):
    return next(iter(()))


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_in_a_transform_is_an_error(pets, workers):
    for batches in (
        small_loader(pets, transform=exhausted, num_workers=workers),
        DataLoader(ShardDataset(pets, transform=exhausted), num_workers=workers),
    ):
        with pytest.raises(RuntimeError, match="transform raised StopIteration at sample"):
            list(batches)


def two_views(picture):
    return picture.resize((4, 4)), {"noise": torch.rand(2), "width": picture.width}


def test_workers_collate_views_as_the_caller_does(pets):
    own, theirs = (
        next(iter(small_loader(pets, transform=two_views, num_workers=n)))["image"] for n in (0, 1)
    )
    assert theirs[0].shape == (8, 3, 4, 4)
    torch.testing.assert_close(theirs, own, rtol=0, atol=0)


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize(
    ("error", "raised"), [(KeyError("this"), KeyError), (NeedsTwo("this", 2), RuntimeError)]
)
def test_a_transforms_error_arrives_with_its_traceback(pets, error, raised):
    def failing(picture):
        raise error

    with pytest.raises(raised, match=r"(?s)in failing.*this"):
        list(small_loader(pets, transform=failing, num_workers=1, multiprocessing_context="fork"))
