import numpy as np
import pytest
from PIL import Image, ImageOps

from shardmill.images.masks import decode_mask, measure_mask, resize_mask, standard_mask
from support.masks import file_of, scene, values_of

MASK = scene(0)[1]
VOID = np.where(MASK == 2, 255, MASK).astype(np.uint8)


def with_palette(mask):
    image = Image.fromarray(mask)
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    return image


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (file_of(with_palette(VOID)), VOID),
        (file_of(with_palette(MASK), bits=2), MASK),
        (file_of(MASK.astype(np.uint16) * 26_001), MASK.astype(int) * 26_001),
        (file_of(MASK.astype(np.int32) - 1, "TIFF"), MASK.astype(int) - 1),
        (file_of(MASK.astype(np.float32), "TIFF"), MASK),
        (file_of(MASK > 0), MASK > 0),
        (file_of(np.dstack([VOID] * 3), "BMP"), VOID),
        (file_of(np.dstack([MASK * 0] * 3 + [VOID])), VOID),
    ],
    ids=["palette", "2-bit", "16-bit", "signed", "float", "1-bit", "grey RGB", "alpha"],
)
def test_any_reader_finds_the_exact_values(data, expected):
    assert np.array_equal(values_of(standard_mask(data, 1, [])), expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_mask_turns_as_a_picture_does(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    tagged = Image.fromarray(MASK)
    tagged.info["exif"] = exif.tobytes()
    expected = np.asarray(ImageOps.exif_transpose(tagged))
    assert np.array_equal(decode_mask(file_of(MASK, exif=exif)), expected)
    assert np.array_equal(values_of(standard_mask(file_of(MASK), orientation, [])), expected)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (file_of(MASK, "JPEG"), "is a JPEG"),
        (file_of(MASK)[:60], "does not decode"),
        (file_of(scene(0)[0]), "colours"),
        (file_of(MASK / np.float32(3), "TIFF"), "fractions"),
    ],
    ids=["jpeg", "truncated", "photo", "fractions"],
)
def test_what_is_no_mask_has_a_reason(data, reason):
    assert reason in measure_mask(data)["reason"]


def test_resizing_is_by_nearest_neighbour():
    assert np.array_equal(resize_mask(VOID, 32, 24), Image.fromarray(VOID).resize((32, 24), Image.NEAREST))
