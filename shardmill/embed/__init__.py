"""One vector an image, from a hub model or local weights. Importing this imports no model library."""

from typing import TYPE_CHECKING

from shardmill.embed.devices import check_device
from shardmill.embed.embedder import Embedder, load, quicker_setting
from shardmill.embed.engine_factory import VERSION
from shardmill.embed.models.files import check_model, model_identity
from shardmill.embed.precision import Resolved, can_run, resolve

if TYPE_CHECKING:
    from shardmill.embed.precomputed.vectors import own_vectors

__all__ = [
    "VERSION",
    "Embedder",
    "Resolved",
    "can_run",
    "check_device",
    "check_model",
    "load",
    "model_identity",
    "own_vectors",
    "quicker_setting",
    "resolve",
]


def __getattr__(name: str) -> object:
    if name != "own_vectors":
        raise AttributeError(name)
    # It imports h5py, which most runs never need.
    from shardmill.embed.precomputed.vectors import own_vectors

    return own_vectors
