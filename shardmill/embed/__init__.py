"""One vector an image, from a hub model or local weights. Importing this imports no model library."""

from shardmill.embed.devices import check_device
from shardmill.embed.embedder import VERSION, Embedder, Resolved, can_run, load, quicker_setting, resolve
from shardmill.embed.files import check_model, model_identity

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
