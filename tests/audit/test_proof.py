import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from shardmill.audit import VerdictCache
from shardmill.audit.lazy import lazy
from shardmill.audit.proof import Match, Verdict, compare
from shardmill.images import decode
from shardmill.store.objects import Store
from support.copies import PHOTO, STRANGERS, shot, smaller
from support.pictures import encoded, picture


def png(image):
    return encoded(image, "PNG", compress_level=1)


def textured(seed):
    grain = np.asarray(
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(60, 80), dtype=np.uint8)).resize(
            (240, 180)
        )
    )
    return Image.fromarray(
        (0.7 * np.asarray(picture(seed, (240, 180))) + 0.3 * grain[..., None]).astype(np.uint8)
    )


def bill(amount):
    page = Image.new("RGB", (420, 600), "white")
    draw = ImageDraw.Draw(page)
    draw.rectangle((30, 20, 200, 60), "navy")
    for top in range(120, 500, 40):
        draw.text((40, top), f"Line {top}: goods as ordered", "black", font_size=11)
    draw.text((330, 540), amount, "black", font_size=11)
    return page


def part(scratched=False, colour=(170, 170, 170), ground=(30, 30, 30)):
    image = Image.new("RGB", (256, 256), ground)
    draw = ImageDraw.Draw(image)
    draw.regular_polygon((128, 128, 100), 7, fill=colour)
    draw.ellipse((100, 90, 150, 140), ground)
    if scratched:
        draw.line((90, 170, 102, 176), (120, 120, 120))
    return image.filter(ImageFilter.GaussianBlur(0.6))


def on_white(figure, left=100):
    frame = Image.new("RGB", (320, 240), "white")
    frame.paste(figure, (left, 80))
    return frame


def with_dot(image):
    image.putpixel((300, 300), (235, 235, 235))
    return image


def depths(bump=0):
    values = np.asarray(textured(0).convert("L"), np.uint16) * 200
    values[50:90, 50:90] += bump
    return Image.fromarray(values)


def cut_out(corners):
    outline = Image.new("L", (256, 256))
    ImageDraw.Draw(outline).regular_polygon((128, 128, 126), corners, fill=255)
    image = Image.new("RGBA", outline.size, "white")
    image.paste(textured(0).resize((60, 60)), (98, 98))
    image.putalpha(outline)
    return image


def shaded(image):
    """Lit from the left."""
    levels = np.asarray(image) * np.linspace(1, 0.7, image.width)[:, None]
    return Image.fromarray(np.rint(levels).astype(np.uint8))


def retouched(shift):
    levels = np.asarray(textured(0), float)
    levels[50:120, 60:140] += shift
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def jpegs(first, second):
    return encoded(first, quality=90), encoded(second, quality=75)


def greys(*levels):
    return [(level,) * 3 for level in levels]


WHITE, CREAM, BLACK = (255, 255, 255), (255, 250, 235), (0, 0, 0)
DIFFERENT = {
    "one digit": lambda: (png(bill("1,380.00")), png(bill("1,330.00"))),
    "one digit, compressed": lambda: (encoded(bill("1,380.00")), encoded(bill("1,330.00"), quality=85)),
    "a hairline scratch": lambda: (png(part()), encoded(part(scratched=True), quality=90)),
    "a second shot": lambda: (shot(part(), 1), shot(part(), 2)),
    "a second shot of a texture": lambda: (shot(textured(0), 1, noise=4), shot(textured(0), 2, noise=4)),
    "another colour": lambda: (png(part(colour=(150, 60, 60))), png(part(colour=(60, 110, 60)))),
    "navy and black": lambda: [png(part(colour=one, ground=WHITE)) for one in ((20, 24, 56), (24, 24, 24))],
    "another grey": lambda: [png(part(colour=(level,) * 3, ground=WHITE)) for level in (110, 150)],
    "moved on its ground": lambda: (png(part().crop((0, 0, 248, 248))), png(part().crop((8, 8, 256, 256)))),
    "a darker red": lambda: [png(part(colour=one, ground=WHITE)) for one in ((200, 30, 30), (150, 22, 22))],
    "a small thing in another grey": lambda: [
        encoded(on_white(part(colour=(level,) * 3, ground=WHITE).resize((56, 56))), quality=90)
        for level in (60, 140)
    ],
    "white and cream": lambda: jpegs(*(part(colour=one) for one in (WHITE, CREAM))),
    "a cream ground": lambda: jpegs(*(part(colour=(40, 40, 40), ground=one) for one in (WHITE, CREAM))),
    "a greyer ground": lambda: jpegs(*(part(colour=BLACK, ground=one) for one in greys(255, 235))),
    "another grey on black": lambda: jpegs(*(part(colour=one, ground=BLACK) for one in greys(110, 150))),
    "another grey on black, shaded": lambda: [
        png(shaded(part(colour=one, ground=BLACK))) for one in greys(110, 150)
    ],
    "another grey on near black": lambda: jpegs(
        *(part(colour=one, ground=(12, 12, 12)) for one in greys(170, 190))
    ),
    "a close grey": lambda: jpegs(*(part(colour=one, ground=WHITE) for one in greys(120, 130))),
    "a darker part of a photo": lambda: jpegs(textured(0), retouched(-7)),
    "a warmer part of a photo": lambda: jpegs(textured(0), retouched((2, 0, -11))),
    "a square figure that moves": lambda: [png(on_white(textured(0).resize((80, 80)), x)) for x in (90, 130)],
    "one faint pixel": lambda: (png(bill("1")), png(with_dot(bill("1")))),
    "the low bits of 16": lambda: (png(depths()), png(depths(bump=3))),
    "another outline in alpha": lambda: (png(cut_out(4)), png(cut_out(7))),
    "another class in a label map": lambda: [
        png(part().convert("L").point([0] * 128 + [code] * 128)) for code in (1, 2)
    ],
    "unrelated": lambda: (png(PHOTO), png(STRANGERS[0])),
}


@pytest.mark.parametrize("case", DIFFERENT)
def test_pictures_that_differ_in_anything_are_not_the_same(case):
    first, second = DIFFERENT[case]()
    assert compare(first, second) == compare(second, first) == Verdict()


@pytest.mark.parametrize("original", [png(bill("1,380.00")), shot(part(), 1)], ids=["page", "shot"])
def test_a_copy_of_a_page_or_of_one_shot_is_the_same(original):
    assert compare(original, encoded(decode(original), quality=70)).match == Match.SAME


def dimmed(image, factor):
    return ImageEnhance.Brightness(image).enhance(factor)


@pytest.mark.parametrize("factor", [0.7, 0.95, 1.05, 1.2])
def test_an_exposure_that_moves_the_whole_picture_makes_a_copy(factor):
    for image in (textured(0), shaded(part(colour=(200, 200, 200), ground=(90, 90, 90)))):
        assert compare(png(image), encoded(dimmed(image, factor), quality=85)).match


def test_a_tiny_stroke_on_black_is_the_same_at_any_brightness():
    digit = Image.new("L", (28, 28))
    ImageDraw.Draw(digit).text((6, 0), "7", 255, font_size=24)
    assert compare(png(digit), png(dimmed(digit, 0.8))).match == Match.SAME


def test_hidden_values_that_agree_make_a_copy():
    assert compare(png(depths()), encoded(depths(), "TIFF")).match == Match.SAME
    assert compare(png(cut_out(7)), png(ImageOps.mirror(cut_out(7)))).match == Match.SAME


def test_an_8_bit_copy_is_worse_than_its_16_bit_source():
    source = png(depths())
    assert compare(source, png(decode(source))) == Verdict(Match.SAME, second_worse=True)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 99),
    margins=st.tuples(*[st.integers(8, 30)] * 4),
    scale=st.floats(0.5, 1),
    mirrored=st.booleans(),
    quality=st.integers(55, 95),
)
def test_any_crop_is_the_worse_copy_of_its_source(seed, margins, scale, mirrored, quality):
    source = textured(seed)
    copy = ImageOps.scale(ImageOps.crop(source, margins), scale)
    verdict = compare(png(source), encoded(ImageOps.mirror(copy) if mirrored else copy, quality=quality))
    assert verdict.match != Match.DIFFERENT
    assert (verdict.first_worse, verdict.second_worse) == (False, True)


@pytest.mark.parametrize("method", ["NEAREST", "BILINEAR", "LANCZOS"])
@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_smaller_or_an_enlarged_copy_is_the_worse(factor, method):
    original = encoded(textured(0), quality=90)
    copy = ImageOps.scale(decode(original), factor, Image.Resampling[method])
    assert compare(original, encoded(copy, quality=90))[1:] == (False, True)


@pytest.mark.parametrize("size", [(1, 1), (3, 400), (400, 5), (9, 9), (64, 64)])
def test_slivers_and_blanks_get_a_verdict(size):
    blank, sliver = Image.new("RGB", size, "white"), PHOTO.resize(size)
    assert compare(png(blank), encoded(sliver)) == compare(png(PHOTO), png(blank)) == Verdict()
    assert compare(png(sliver), encoded(sliver)).match in Match


def test_a_verdict_is_read_once_whatever_the_images_numbers(tmp_path):
    files, read = {"b": png(PHOTO), "a": png(smaller(PHOTO)), "c": png(STRANGERS[0])}, []

    def cache(names, **options):
        def originals(images):
            read.extend(names[image] for image in images)
            return (files[names[image]] for image in images)

        return VerdictCache(Store(str(tmp_path)), pa.array(list(names)), originals, **options)

    first = cache("bac")
    assert first(np.array([0]), np.array([1])).tolist() == [(Match.SAME, False, True)]
    assert sorted(read) == ["a", "b"]
    again = cache("cab")
    assert again(np.array([1]), np.array([2])).tolist() == [(Match.SAME, True, False)]
    assert len(read) == 2
    assert again.used_segments == first.used_segments != set()
    cache("cab", refresh=True)(np.array([1]), np.array([2]))
    assert len(read) == 4


def test_threads_take_their_measures_at_the_same_time_and_once():
    both = threading.Barrier(2, timeout=30)

    class Pair:
        @lazy
        def measure(self):
            return both.wait()

    pairs = [Pair(), Pair()]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda pair: pair.measure, pairs))
    assert [pair.measure for pair in pairs] == found
