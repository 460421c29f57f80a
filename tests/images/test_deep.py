import cv2
import numpy as np
import pytest

from shardmill.images import decode, reencode
from shardmill.images.decoder import decode_values
from shardmill.images.deep import levels_for, value_range, with_levels


def ramp(kind, channels):
    values = np.tile(np.linspace(0, 4000, 64), (48, 1))
    return (np.dstack([values, values / 2, values / 4]) if channels == 3 else values).astype(kind)


@pytest.mark.parametrize(
    ("kind", "channels", "suffix"),
    [
        *(("uint16", channels, suffix) for channels in (1, 3) for suffix in (".png", ".tiff")),
        *(("uint16", 1, ".pgm"), ("int32", 1, ".tiff"), ("float64", 1, ".tiff")),
        *(("float32", channels, ".tiff") for channels in (1, 3)),
    ],
)
def test_a_deep_image_takes_its_levels_and_keeps_its_depth(kind, channels, suffix):
    values = ramp(kind, channels)
    options = [cv2.IMWRITE_TIFF_COMPRESSION, 1] * (suffix == ".tiff")
    data = cv2.imencode(suffix, values[..., ::-1] if channels == 3 else values, options)[1].tobytes()
    shown = np.asarray(decode(with_levels(data, 1000, 3000)))
    expected = np.atleast_3d(np.clip((values.astype(float) - 1000) * 255 / 2000, 0, 255))
    assert np.abs(shown - expected).max() <= 0.51
    small = decode_values(reencode(data, size=(32, 24), format="png"))
    assert small.dtype == kind
    assert np.abs(small - (values[::2, ::2] / 2 + values[::2, 1::2] / 2)).max() <= 0.51


@pytest.mark.parametrize(
    ("low", "high", "floats", "levels"),
    [
        (0, 3000, False, (0, 4095)),
        (0, 65535, False, (0, 65535)),
        (-1000, 3000, False, (-1023, 4095)),
        (29_000, 30_500, False, (28_672, 30_720)),
        (0.1, 0.4, True, (0, 1)),
        (0, 9.5, True, (0, 16)),
        (0, 0, True, (0, 1)),
    ],
)
def test_levels_are_round(low, high, floats, levels):
    assert levels_for(low, high, floats=floats) == levels


def test_marks_for_missing_values_do_not_widen_the_range():
    assert value_range(np.array([[65535, 400, 900]], np.uint16)) == (400, 900)
    assert value_range(np.array([[-9999, np.nan, -3.4e38, 1.5, 7]], np.float32)) == (1.5, 7)
