"""Each format's writer, imported only when it is asked for."""

from pkgutil import resolve_name

from shardmill.errors import InputError
from shardmill.formats.base import Writer

WRITERS = {
    "webdataset": "shardmill.formats.webdataset:WebDatasetWriter",
    "hdf5": "shardmill.formats.hdf5:Hdf5Writer",
    "lmdb": "shardmill.formats.lmdb:LmdbWriter",
    "huggingface": "shardmill.formats.huggingface:HuggingFaceWriter",
    "folder": "shardmill.formats.folder:FolderWriter",
    "coco": "shardmill.formats.coco:CocoWriter",
    "yolo": "shardmill.formats.yolo:YoloWriter",
    "icgan": "shardmill.formats.icgan:IcganWriter",
    "captioning": "shardmill.formats.captioning:CaptioningWriter",
    "cifar_bin": "shardmill.formats.cifar_bin:CifarBinWriter",
}


def writer_class(format: str) -> type[Writer]:
    if format in WRITERS:
        return resolve_name(WRITERS[format])
    # Not at the top: the loaders import this module, and need no pydantic.
    from shardmill.formats.plugin import writer_for
    from shardmill.recipe.outputs import FORMATS

    if format not in FORMATS.names():
        raise InputError(
            f"There is no output format {format!r}; choose one of {', '.join(FORMATS.names())}, or install "
            "the package that adds it."
        )
    return writer_for(FORMATS.load(format))
