"""The pictures that annotations name, turned the way that their boxes were drawn."""

from PIL import Image

from shardmill.compat.pictures import FilePictures, Picture, Read
from shardmill.sources.files.trees import Tree
from shardmill.sources.readers.annotation_files import samples_table, with_images

# What undoes each EXIF orientation that swaps the axes.
_BACK_TO_STORED = {
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def find_images(tree: Tree, file_names: list[str]) -> tuple[Read, list[str]]:
    """What reads these files of a tree, and its name for each."""
    found = with_images(samples_table([{"key": name} for name in file_names]), tree)
    return FilePictures(found), found["source"].to_pylist()


def as_annotated(picture: Picture, size: tuple[int, int]) -> Image.Image:
    """With a landscape size for a portrait picture, or the reverse, boxes were drawn on stored pixels."""
    image = picture.image
    if picture.orientation in _BACK_TO_STORED and (size[0] - size[1]) * (image.width - image.height) < 0:
        return image.transpose(_BACK_TO_STORED[picture.orientation])
    return image
