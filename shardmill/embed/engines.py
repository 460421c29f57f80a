"""The choice of what runs a model, for a precision on a device."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from shardmill.embed.files import locate
from shardmill.embed.threads import map_on_cores
from shardmill.samples.features import FeatureSpec

Item = TypeVar("Item")


class Engine(Protocol):
    def rows(
        self, prepare: Callable[[Item], np.ndarray | None], items: Iterable[Item]
    ) -> Iterator[np.ndarray | None]:
        """A row for each item in order, or None where `prepare` gives no pixels."""


@dataclass(frozen=True)
class CoreEngine:
    """Each core takes a picture from bytes to vector alone, so nothing else can influence the vector."""

    infer: Callable[[np.ndarray], np.ndarray]

    def rows(
        self, prepare: Callable[[Item], np.ndarray | None], items: Iterable[Item]
    ) -> Iterator[np.ndarray | None]:
        def row(item: Item) -> np.ndarray | None:
            pixels = prepare(item)
            return None if pixels is None else self.infer(pixels)

        return map_on_cores(row, items)


def open_engine(spec: FeatureSpec, revision: str, precision: str, device: str) -> Engine | None:
    """None if the model has no form in that precision."""
    if precision == "int8":
        return None
    from shardmill.embed.networks import build_network
    from shardmill.embed.torch_engines import gpu_engine, infer_on_this_core

    network = build_network(locate(spec.model, revision), spec)
    if device != "cpu":
        return gpu_engine(network, device, precision)
    return CoreEngine(functools.partial(infer_on_this_core, network.place(device, precision)))
