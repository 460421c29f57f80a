"""ShardLoader: its options, and its place in the epoch."""

import contextlib
import logging
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from shardmill.errors import InputError, ShardmillError
from shardmill.loaders import ranks
from shardmill.loaders.batches import Batcher, Normaliser, Reached
from shardmill.loaders.buckets import Shape, bucket_steps, nearest_buckets
from shardmill.loaders.catalog import Catalog, Catalogued, Where
from shardmill.loaders.options import bucket_shapes, by_channel, column_names, image_shape, whole_number
from shardmill.loaders.order import bucket_lengths, epoch_order, step_count
from shardmill.loaders.prefetch import Prefetcher
from shardmill.loaders.readahead import read_ahead
from shardmill.loaders.reading import Reader
from shardmill.loaders.retrying import open_with_retries
from shardmill.loaders.state import State, read_state
from shardmill.loaders.transforms import Transform
from shardmill.loaders.views import Augment
from shardmill.loaders.weights import Weights, row_weights
from shardmill.loaders.workers import Workers
from shardmill.samples.schema import TRAIN
from shardmill.store.versions import Version

_log = logging.getLogger("shardmill.loaders")


class _Sampling(NamedTuple):
    """Each row's weight and bucket, each bucket's samples in an epoch, and a hash of them all."""

    weights: np.ndarray | None
    buckets: np.ndarray
    lengths: list[int]
    fingerprint: str


class ShardLoader(Catalogued):
    """Batches of a published dataset, in an order that resumes exactly on any number of ranks and workers.

    A batch is a dict of `image` (normalised, NCHW), `label` (int64), `id` (strings) and `repeated` (bool),
    with `captions`, `labels`, `boxes`, `box_labels`, `mask` and `features` where the dataset has them.

    Parameters
    ----------
    uri
        A version's folder, or a dataset's folder for its latest version.
    batch_size
        For each rank.
    image_size
        A side, or a height and width.
    shuffle, augment
        None: on for the train split only, and no augmentation with `buckets`.
    rank, world_size
        None: torch.distributed's, when iteration starts.
    format
        None: the dataset's first output that can be loaded.
    buckets
        Pairs of height and width, in place of `image_size`. A picture takes the one that is nearest in
        proportions, and a step has one shape on all ranks.
    fit
        "crop" fills the image, and "pad" letterboxes. None: "pad" for boxes or masks without augmentation.
    masks
        False spares the work of `mask`.
    ignore_index
        The value of `mask` in padding. None: 255, or -100 where there are 255 classes or more.
    transform
        Takes each RGB picture, in place of cropping, resizing and normalising.
    dtype
        With `torch.uint8`, pixels are not normalised.
    where
        A filter on samples.parquet: a SQL expression, values by column, or a pyarrow expression.
    columns
        Columns of samples.parquet to put in each batch.
    weights
        "balanced", a column's name, a weight by class name, or one for each row of `samples`.
    cache_size
        Bounds this machine's cache of remote shards.
    """

    _sampling: _Sampling
    _started: bool

    def __init__(
        self,
        uri: str | os.PathLike[str],
        split: str = TRAIN,
        batch_size: int = 64,
        image_size: int | tuple[int, int] = 224,
        seed: int = 0,
        num_workers: int = 2,
        shuffle: bool | None = None,
        augment: bool | Augment | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        format: str | None = None,
        *,
        drop_last: bool = False,
        buckets: Sequence[tuple[int, int]] | None = None,
        fit: Literal["crop", "pad"] | None = None,
        masks: bool = True,
        ignore_index: int | None = None,
        transform: Transform | None = None,
        dtype: torch.dtype = torch.float32,
        mean: Sequence[float] = (0.485, 0.456, 0.406),
        std: Sequence[float] = (0.229, 0.224, 0.225),
        where: Where | None = None,
        columns: Sequence[str] = (),
        weights: Weights | None = None,
        device: str | int | torch.device = "cpu",
        cache_size: int | str = "20GB",
        multiprocessing_context: Any = None,
    ) -> None:
        self._buckets = None if buckets is None else list(bucket_shapes(buckets))
        self._shapes = self._buckets or [image_shape(image_size, "image_size")]
        self.split, self.seed = split, whole_number(seed, "seed", 0)
        self.batch_size = whole_number(batch_size, "batch_size")
        self.mean, self.std = by_channel(mean, "mean"), by_channel(std, "std")
        if min(self.std) <= 0:
            raise InputError(f"std is {std!r}; give numbers above 0.")
        if dtype != torch.uint8 and not getattr(dtype, "is_floating_point", False):
            raise InputError(f"dtype is {dtype!r}; give torch.uint8, or one of torch's floating-point types.")
        rank = None if rank is None else whole_number(rank, "rank", 0)
        if world_size is not None:
            world_size = ranks.rank_and_world(rank or 0, whole_number(world_size, "world_size"))[1]
        self._ranks = rank, world_size
        self._shuffle = split == TRAIN if shuffle is None else bool(shuffle)
        augment = split == TRAIN and buckets is None if augment is None else augment
        if not isinstance(augment, Augment | int | np.bool_):
            raise InputError(
                f"augment is {augment!r}; give True, False or an Augment, and a function as `transform`."
            )
        self._augment = augment if isinstance(augment, Augment) else Augment() if augment else None
        if fit not in (None, "crop", "pad"):
            raise InputError(f"fit is {fit!r}; give 'crop' or 'pad'.")
        if (fit or self._buckets) and transform is not None:
            raise InputError(
                f"{'fit' if fit else 'buckets'} has no effect with a transform, which does its own resizing; "
                "give only one."
            )
        self._fit = fit
        self._drop_last, self._device, self._dtype = drop_last, torch.device(device), dtype
        self._transforms = transform is not None
        self._choice = format, where, column_names(columns), weights, masks, ignore_index

        version = open_with_retries(uri)
        self._follows_latest = ranks.follows_latest(os.fspath(uri), version)
        self._unsettled = self._follows_latest and not ranks.in_a_job()
        self._open(ranks.agreed(version) if self._follows_latest else version)
        self._reader = Reader(version.uri, cache_size)
        self._largest = self.batch_size * 3 * max(height * width for height, width in self._shapes)
        count = whole_number(num_workers, "num_workers", 0)
        self._workers = Workers(self._reader, transform, self._largest, count, multiprocessing_context)
        self._iterations = 0
        self._move(0)

    @property
    def epoch(self) -> int:
        """The epoch under way or, after a whole loop, the next one."""
        return self._epoch

    @property
    def sampler(self) -> "ShardLoader":
        """The loader itself, for Lightning and other code that calls `loader.sampler.set_epoch`."""
        return self

    def __len__(self) -> int:
        """The steps of a whole epoch, which are the same on every rank."""
        self._settle()
        return self._steps_from([0] * len(self._shapes))

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch. Naming the epoch of a state that was just loaded keeps its place."""
        if whole_number(epoch, "epoch", 0) != self._epoch or self._started:
            self._move(int(epoch))
        self._epoch_was_set = True

    def state_dict(self) -> dict[str, Any]:
        """Small JSON, the same on every rank. It counts the batches received, not those being prepared."""
        self._settle()
        return self._state().saved()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop go on from a state, which may come from any number of ranks and workers."""
        saved = read_state(state)
        before = self._catalog, self._sampling
        try:
            if self._follows_latest and saved.version != self.version:
                # A version that is gone is refused below.
                with contextlib.suppress(InputError):
                    self._open(ranks.sibling(self._catalog.version, saved.version))
            saved.check_same_order(self._state())
            for position, length in zip(saved.positions, self._sampling.lengths, strict=True):
                if position > length:
                    raise InputError(
                        f"The state's position, {position}, is past the {length} samples of its "
                        f"{'bucket' if self._buckets else 'epoch'}; give the state as it was saved."
                    )
        except ShardmillError:
            self._catalog, self._sampling = before
            raise
        self._move(saved.epoch, saved.positions)
        self._unsettled = False

    def __iter__(self) -> Iterator[dict[str, Any]]:
        rank, world_size = ranks.rank_and_world(*self._ranks)
        self._settle()
        # Lightning saves its checkpoint after an epoch's last batch, and never lets the loop end.
        at_end = any(self._positions) and not self._steps_from(self._positions) and not self._epoch_was_set
        if self._started or at_end:
            self._move(self._epoch + 1)
        if self._buckets and self._drop_last and rank == 0:
            self._warn_of_unseen_buckets(self.batch_size * world_size)
        self._iterations += 1
        iteration = self._iterations
        with contextlib.closing(self._batches(rank, world_size)) as batches:
            while iteration == self._iterations:
                if (received := next(batches, None)) is None:
                    self._move(self._epoch + 1)
                    return
                batch, (bucket, end) = received
                self._positions[bucket], self._started = end, True
                yield batch
        raise ShardmillError(
            "This loop's loader has begun another loop or epoch; use one loader for each loop."
        )

    def _batches(self, rank: int, world_size: int) -> Generator[tuple[dict[str, Any], Reached], None, None]:
        catalog, seed, epoch = self._catalog, self.seed, self._epoch
        weights, buckets = self._sampling.weights, self._sampling.buckets
        order = epoch_order(
            catalog.shards, catalog.blocks, weights, buckets, seed=seed, epoch=epoch, shuffle=self._shuffle
        )
        own = bucket_steps(
            order,
            buckets,
            self._positions,
            batch_size=self.batch_size,
            rank=rank,
            world_size=world_size,
            drop_last=self._drop_last,
        )
        # uint8 crosses to a device four times as fast as float32.
        on_device = self._device.type != "cpu" and not self._transforms
        normaliser = Normaliser(self.mean, self.std, self._dtype, self._largest)
        on_cpu = Normaliser(self.mean, self.std, torch.uint8) if on_device else normaliser
        pad = (
            self._fit == "pad"
            if self._fit
            else not self._augment and (catalog.has_boxes or catalog.has_masks)
        )
        augments = [self._augment_for(shape) for shape in self._shapes]
        batcher = Batcher(catalog, self._workers, self._shapes, augments, on_cpu, pad)
        with contextlib.closing(read_ahead(own, order, catalog, self._reader)) as fetched:
            for batch, reached in Prefetcher(batcher.batches(order, fetched, seed, epoch), self._device):
                if on_device:
                    batch["image"] = normaliser.on_device(batch["image"])
                yield batch, reached

    def _augment_for(self, shape: Shape) -> Augment | None:
        """With buckets, `ratio` is relative to the bucket's own, and so bounds a crop's stretching."""
        if self._augment is None or self._buckets is None:
            return self._augment
        low, high = (bound * shape[1] / shape[0] for bound in self._augment.ratio)
        return replace(self._augment, ratio=(low, high))

    def _warn_of_unseen_buckets(self, global_batch: int) -> None:
        lengths = zip(self._shapes, self._sampling.lengths, strict=True)
        if unseen := [f"{shape} has {length}" for shape, length in lengths if 0 < length < global_batch]:
            _log.warning(
                "With drop_last, a bucket of fewer than %d samples never comes: %s. Leave it out of "
                "`buckets`, and its samples go to the next nearest.",
                global_batch,
                ", ".join(unseen),
            )

    def _open(self, version: Version) -> None:
        format, where, columns, wanted, masks, ignore_index = self._choice
        catalog = Catalog(version, self.split, format, where, columns, masks, ignore_index)
        weights = None if wanted is None else row_weights(catalog, wanted)
        buckets = nearest_buckets(catalog.sizes, self._shapes)
        lengths = bucket_lengths(buckets, weights, len(self._shapes))
        self._catalog = catalog
        self._sampling = _Sampling(weights, buckets, lengths, catalog.fingerprint(weights, buckets))

    def _settle(self) -> None:
        """A loader that was made before the process group takes the job's version once there is one."""
        if self._unsettled and ranks.in_a_job():
            if (version := ranks.agreed(self._catalog.version)).version != self.version:
                self._open(version)
            self._unsettled = False

    def _state(self) -> State:
        order = self.version, self.split, self._catalog.format, self.seed, self._shuffle
        return State(*order, self._sampling.fingerprint, self._buckets, self._epoch, tuple(self._positions))

    def _move(self, epoch: int, positions: Sequence[int] = ()) -> None:
        self._epoch, self._positions = epoch, list(positions) or [0] * len(self._shapes)
        self._started = self._epoch_was_set = False
        self._iterations += 1

    def _steps_from(self, positions: Sequence[int]) -> int:
        global_batch = self.batch_size * ranks.rank_and_world(0, self._ranks[1])[1]
        return sum(
            step_count(length - position, global_batch, self._drop_last)
            for length, position in zip(self._sampling.lengths, positions, strict=True)
        )
