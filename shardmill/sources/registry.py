"""The kinds of source. Each is one module, imported when a recipe names it."""

from importlib import import_module

from shardmill.recipe.sources import SourceOptions
from shardmill.sources.files.opener import Opener
from shardmill.sources.result import Found

_READERS = {
    "folder": ("folder", "list_folder"),
    "table": ("table", "list_table"),
    "cifar": ("cifar", "list_cifar"),
    "coco": ("coco", "list_coco"),
    "voc": ("voc", "list_voc"),
    "yolo": ("yolo", "list_yolo"),
    "karpathy": ("karpathy", "list_karpathy"),
    "webdataset": ("webdataset", "list_webdataset"),
    "huggingface": ("huggingface", "list_huggingface"),
}


def read_source(kind: str, source: SourceOptions, opener: Opener) -> Found:
    module, function = _READERS.get(kind, ("plugin", "list_plugin"))
    found: Found = getattr(import_module(f"shardmill.sources.readers.{module}"), function)(source, opener)
    return found
