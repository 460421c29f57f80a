import zlib

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from shardmill.loaders.resizing import Resizer, resize_kernel
from support.cpus import cpu_without

SIDES = st.tuples(*[st.integers(1, 150) | st.sampled_from([32, 64, 96])] * 2)
# One for all, so that what earlier pictures left in its memory would show.
RESIZER = Resizer()


def noise(size):
    return Image.fromarray(np.random.default_rng(size).integers(0, 256, (*size[::-1], 3), np.uint8))


def resized(picture, size, box=None, flip=False):
    out = np.empty((3, *size[::-1]), np.uint8)
    RESIZER.crop_and_resize(picture, box or (0, 0, *picture.size), flip, out)
    return out.transpose(1, 2, 0)


@settings(max_examples=200)
@given(SIDES, SIDES)
@example((1, 1), (33, 17))
@example((512, 256), (64, 32))
def test_noise_comes_out_as_pillow_resizes_it(old, new):
    picture = noise(tuple(map(int, np.minimum(old, 8 * np.array(new)))))
    errors = resized(picture, new).astype(int) - np.asarray(picture.resize(new, Image.BILINEAR))
    assert np.abs(errors).max() <= 3
    assert errors.size < 3000 or abs(errors.mean()) < 0.1


@given(SIDES, SIDES, st.integers(0, 9), st.integers(0, 9))
def test_nothing_outside_the_box_shows(old, new, left, top):
    picture, box = noise((170, 170)), (left, top, left + old[0], top + old[1])
    assert np.array_equal(resized(picture, new, box), resized(picture.crop(box), new))


@given(SIDES, SIDES)
def test_a_flip_is_the_exact_mirror_image(old, new):
    assert np.array_equal(resized(noise(old), new, flip=True), resized(noise(old), new)[:, ::-1])


@given(SIDES)
def test_a_picture_of_the_right_size_is_unchanged(size):
    assert np.array_equal(resized(noise(size), size), noise(size))


@given(SIDES, SIDES)
@example((65_000, 2), (1, 3))
@example((2, 65_000), (3, 1))
def test_a_flat_colour_stays_exact_at_any_reduction(old, new):
    assert (resized(Image.new("RGB", old, (255, 0, 77)), new) == (255, 0, 77)).all()


@given(SIDES, SIDES)
def test_nothing_is_written_beside_the_result(old, new):
    batch = np.full((3, 3, *new[::-1]), 7, np.uint8)
    Resizer().crop_and_resize(noise(old), (0, 0, *old), False, batch[1])
    assert (batch[::2] == 7).all() and np.array_equal(batch[1].transpose(1, 2, 0), resized(noise(old), new))


def test_the_pixels_are_those_of_the_first_release():
    values = (np.arange(45 * 301 * 3) ** 2 % 251).astype(np.uint8).reshape(45, 301, 3)
    found = [zlib.crc32(resized(Image.fromarray(values), size).tobytes()) for size in ((70, 99), (64, 32))]
    assert found == [1115592614, 2201987286]


@pytest.mark.parametrize("missing", ["avx512|avx10", "avx|fma|f16c|ssse3|sse4"])
def test_a_cpu_with_fewer_instructions_gives_the_same_pixels(missing):
    expected = resized(noise((301, 45)), (70, 99))
    with cpu_without(missing, resize_kernel):
        assert np.array_equal(resized(noise((301, 45)), (70, 99)), expected)
