"""The options that the loader reads from SageMakerCV's configuration, and their defaults."""

from collections.abc import Mapping
from typing import Any

from shardmill.errors import InputError
from shardmill.loaders.options import whole_number

_DEFAULTS = {
    "INPUT.DATALOADER": "COCO",
    "INPUT.TRAIN_ANNO_DIR": "",
    "INPUT.VAL_ANNO_DIR": "",
    "INPUT.MIN_SIZE_TRAIN": (800,),
    "INPUT.MIN_SIZE_TEST": 800,
    "INPUT.MAX_SIZE_TRAIN": 1333,
    "INPUT.MAX_SIZE_TEST": 1333,
    "INPUT.TO_BGR255": True,
    "INPUT.PIXEL_MEAN": (102.9801, 115.9465, 122.7717),
    "INPUT.PIXEL_STD": (1.0, 1.0, 1.0),
    "DATALOADER.NUM_WORKERS": 4,
    "DATALOADER.SIZE_DIVISIBILITY": 0,
    "DATALOADER.ASPECT_RATIO_GROUPING": True,
    "SOLVER.IMS_PER_BATCH": 16,
    "SOLVER.MAX_ITER": 40000,
    "SOLVER.OPT_LEVEL": "O1",
    "TEST.IMS_PER_BATCH": 8,
    "OPT_LEVEL": None,
}
_ABSENT = object()


def option(cfg: Any, name: str) -> Any:
    """A value by its dotted name, from a yacs node, a namespace or nested dicts."""
    for part in name.split("."):
        cfg = cfg.get(part, _ABSENT) if isinstance(cfg, Mapping) else getattr(cfg, part, _ABSENT)
    if cfg is _ABSENT and name not in _DEFAULTS:
        raise InputError(f"The configuration has no {name}; set it.")
    return _DEFAULTS[name] if cfg is _ABSENT else cfg


def count_option(cfg: Any, name: str, least: int = 1) -> int:
    return whole_number(option(cfg, name), name, least)
