import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from shardmill.loaders.resizing import crop_and_resize, resize_kernel
from support.cpus import cpu_without

SIDES = st.tuples(st.integers(1, 150), st.integers(1, 150))


def noise(size):
    return Image.fromarray(np.random.default_rng(size).integers(0, 256, (*size[::-1], 3), np.uint8))


def resized(picture, size, box=None, flip=False):
    out = np.empty((3, *size[::-1]), np.uint8)
    crop_and_resize(picture, box or (0, 0, *picture.size), flip, out)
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


@pytest.mark.parametrize("missing", ["avx512|avx10", "avx|fma|f16c|ssse3|sse4"])
def test_a_cpu_with_fewer_instructions_gives_the_same_pixels(missing):
    expected = resized(noise((301, 45)), (70, 99))
    with cpu_without(missing, resize_kernel):
        assert np.array_equal(resized(noise((301, 45)), (70, 99)), expected)
