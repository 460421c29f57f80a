import numpy as np
import pytest
from PIL import Image, ImageOps

from shardmill.images.masks import decode_mask, measure_mask, resize_mask, standard_mask
from support.masks import file_of, scene, values_of

MASK = scene(0)[1]
VOID = np.where(MASK == 2, 255, MASK).astype(np.uint8)
RADII = np.hypot(*np.ogrid[-45:51, -61:67])
DISC = np.where(RADII < 30, 255, 0).astype(np.uint8)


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
        (file_of(VOID, "WEBP", lossless=True), VOID),
        (file_of(np.dstack([MASK * 0] * 3 + [VOID])), VOID),
    ],
    ids=["palette", "2-bit", "16-bit", "signed", "float", "1-bit", "grey RGB", "WebP", "alpha"],
)
def test_any_reader_finds_the_exact_values(data, expected):
    assert np.array_equal(values_of(standard_mask(data, 1, [])), expected)


@pytest.mark.parametrize("quality", [75, 78, 80, 85, 90, 95, 100])
@pytest.mark.parametrize("mask", [DISC, np.dstack([DISC] * 3), DISC * 0], ids=["grey", "RGB", "empty"])
def test_a_black_and_white_jpeg_loses_its_ringing(mask, quality):
    data = file_of(mask, "JPEG", quality=quality)
    assert measure_mask(data)["values"] == np.unique(mask).tolist()
    assert np.array_equal(values_of(standard_mask(data, 1, [])), np.atleast_3d(mask)[..., 0])


@pytest.mark.parametrize("quality", [30, 50, 70, 75, 95])
@pytest.mark.parametrize(
    "mask",
    [
        DISC // 255,
        DISC // 2,
        np.dstack([DISC, DISC * 0, DISC * 0]),
        np.where(RADII < 28, 1, DISC),
        np.where(abs(RADII - 30) < 1, 128, DISC),
        np.where(abs(RADII - 30) < 3, 40, DISC),
        np.clip(30 * (34 - RADII), 0, 255).astype(np.uint8),
    ],
    ids=["0 and 1", "grey", "red", "1 inside a void", "thin border", "dark border", "soft"],
)
def test_no_other_jpeg_is_guessed_at(mask, quality):
    assert (
        "export the annotations again as a PNG"
        in measure_mask(file_of(mask, "JPEG", quality=quality))["reason"]
    )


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
        (file_of(DISC, "WEBP"), "is a lossy WEBP"),
        (file_of(DISC, "TIFF", compression="jpeg"), "is a lossy TIFF"),
        (file_of(MASK)[:60], "does not decode"),
        (file_of(scene(0)[0]), "colours"),
        (file_of(MASK / np.float32(3), "TIFF"), "fractions"),
    ],
    ids=["jpeg", "webp", "tiff", "truncated", "photo", "fractions"],
)
def test_what_is_no_mask_has_a_reason(data, reason):
    assert reason in measure_mask(data)["reason"]


def test_resizing_is_by_nearest_neighbour():
    assert np.array_equal(resize_mask(VOID, 32, 24), Image.fromarray(VOID).resize((32, 24), Image.NEAREST))
