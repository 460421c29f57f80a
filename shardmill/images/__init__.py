"""Decoding, measuring and re-encoding of single images."""

from shardmill.images.decoder import Probe, decode, probe
from shardmill.images.encoder import reencode, strip_metadata
from shardmill.images.limits import ImageError

__all__ = ["ImageError", "Probe", "decode", "probe", "reencode", "strip_metadata"]
