import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from shardmill.loaders import resizing
from shardmill.loaders.resizing import crop_and_resize

SIDES = st.tuples(st.integers(1, 150), st.integers(1, 150))


def noise(size):
    return Image.fromarray(np.random.default_rng(size).integers(0, 256, (*size[::-1], 3), np.uint8))


def resized(picture, size, box=None, flip=False):
    out = np.empty((3, *size[::-1]), np.uint8)
    crop_and_resize(picture, box or (0, 0, *picture.size), flip, out)
    return out.transpose(1, 2, 0)


@settings(max_examples=100)
@given(SIDES, SIDES)
@example((1, 1), (33, 17))
@example((512, 256), (64, 32))
def test_noise_comes_out_as_pillow_resizes_it(old, new):
    picture = noise(old)
    errors = resized(picture, new).astype(int) - np.asarray(picture.resize(new, Image.BILINEAR))
    assert np.abs(errors).max() <= 2
    assert errors.size < 3000 or abs(errors.mean()) < 0.1


@given(SIDES, SIDES, st.integers(0, 9), st.integers(0, 9))
def test_nothing_outside_the_box_shows(old, new, left, top):
    picture, box = noise((170, 170)), (left, top, left + old[0], top + old[1])
    assert np.array_equal(resized(picture, new, box), resized(picture.crop(box), new))


@given(SIDES, SIDES)
def test_a_flip_is_the_exact_mirror_image(old, new):
    assert np.array_equal(resized(noise(old), new, flip=True), resized(noise(old), new)[:, ::-1])


@pytest.mark.parametrize("flip", [False, True])
def test_a_cpu_without_avx2_gets_the_same_picture(monkeypatch, flip):
    arguments = noise((90, 70)), (33, 17), (5, 9, 80, 60), flip
    monkeypatch.setattr(resizing, "_BY_TORCH", True)
    by_torch = resized(*arguments).astype(int)
    monkeypatch.setattr(resizing, "_BY_TORCH", False)
    monkeypatch.delattr(resizing, "interpolate")
    assert np.abs(resized(*arguments) - by_torch).max() <= 2


@given(SIDES)
def test_a_picture_of_the_right_size_is_unchanged(size):
    assert np.array_equal(resized(noise(size), size), noise(size))


@given(SIDES, SIDES)
@example((65_000, 2), (1, 3))
@example((2, 65_000), (3, 1))
def test_a_flat_colour_stays_exact_at_any_reduction(old, new):
    assert (resized(Image.new("RGB", old, (255, 0, 77)), new) == (255, 0, 77)).all()


@given(SIDES, SIDES)
@example((9, 9), (1, 1))
@example((9, 9), (1, 5))
def test_a_window_of_a_larger_image_is_filled_and_nothing_beside_it(old, new):
    frame = np.full((3, new[1] + 2, new[0] + 2), 7, np.uint8)
    crop_and_resize(noise(old), (0, 0, *old), False, window := frame[:, 1:-1, 1:-1])
    assert np.array_equal(window.transpose(1, 2, 0), resized(noise(old), new))
    window[:] = 7
    assert (frame == 7).all()
