"""Decoding, measuring and re-encoding of single images."""

from shardmill.images.decoder import ImageError, decode

__all__ = ["ImageError", "decode"]
