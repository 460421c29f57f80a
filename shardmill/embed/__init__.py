"""One vector an image, from a hub model or local weights. Importing this imports no model library."""

from shardmill.embed.devices import check_device
from shardmill.embed.embedder import Embedder, load, quicker_setting
from shardmill.embed.engines import VERSION
from shardmill.embed.files import check_model, model_identity
from shardmill.embed.precision import Resolved, can_run, resolve

__all__ = [
    "VERSION",
    "Embedder",
    "Resolved",
    "can_run",
    "check_device",
    "check_model",
    "load",
    "model_identity",
    "quicker_setting",
    "resolve",
]
