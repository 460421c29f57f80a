import contextlib
import io
import struct
import warnings
import zlib

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from shardmill.images import ImageError, decode, probe
from shardmill.images.decoder import decode_and_probe
from shardmill.images.limits import MAX_PIXELS
from support.pictures import encoded, picture

pytestmark = pytest.mark.filterwarnings("error")

PICTURE = picture(1)
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM"]
WHITE = (255, 255, 255)


def saved(image, format, orientation=None):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"exif": exif.tobytes()} if orientation else {}
    if format != "HEIF":
        return encoded(image, format, **options)
    data = io.BytesIO()
    pillow_heif.from_pillow(image).save(data, quality=90, **options)
    return data.getvalue()


FILES = {format: saved(PICTURE, format) for format in FORMATS}


def difference(one, other):
    assert one.size == other.size
    return np.abs(np.asarray(one, float) - np.asarray(other, float)).mean()


def png_chunk(name, content):
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))


def png(width, height, bits, kind, rows, extra=b""):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, kind, 0, 0, 0))
    return (
        FILES["PNG"][:8] + header + extra + png_chunk(b"IDAT", zlib.compress(rows)) + png_chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_known_by_content(format):
    found = decode(FILES[format])
    assert found.mode == "RGB" and difference(found, PICTURE) < 10
    assert probe(FILES[format])[:5] == (format.lower(), 64, 48, 1, format != "HEIF")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_orientation_is_applied_exactly_once(format, orientation):
    tagged = PICTURE.copy()
    tagged.getexif()[0x0112] = orientation
    shown = ImageOps.exif_transpose(tagged)
    data = saved(PICTURE, format, orientation)
    found = decode(data)
    assert difference(found, shown) < 10
    assert not found.getexif() and not found.info
    assert probe(data)[:5] == (format.lower(), *shown.size, orientation, format == "TIFF")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"rubbish", b"MM\0*\0\0\0\x08\xff\xff", b"II*\0\xff\xff\xff\x7f"])
def test_broken_exif_is_harmless(format, exif):
    assert difference(decode(encoded(PICTURE, format, exif=b"Exif\0\0" + exif)), PICTURE) < 10


def test_a_png_outlives_a_huge_comment():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("history", "x" * 3_000_000, zip=True)
    data = encoded(PICTURE, "PNG", pnginfo=notes)
    found, facts = decode_and_probe(data)
    assert difference(found, PICTURE) == 0 and not facts.plain and probe(data) == facts


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_jpegs_match_pillow_at_every_scale(mode, progressive):
    data = encoded(picture(2, (203, 117)).convert(mode), progressive=progressive)
    for side in (117, 58, 29, 14):
        stock = Image.open(io.BytesIO(data))
        stock.draft(None, (side, side))
        assert difference(decode(data, at_least=(side, side)), stock.convert("RGB")) == 0


@given(st.integers(1, 220), st.integers(1, 220), st.sampled_from([1, 6]))
def test_a_reduced_scale_is_never_too_small_nor_twice_what_is_needed(width, height, orientation):
    data = saved(Image.new("RGB", (203, 117)), "JPEG", orientation)
    full, found = probe(data), decode(data, at_least=(width, height))
    assert found.width >= min(width, full.width) and found.height >= min(height, full.height)
    assert found.width <= max(2 * width, full.width / 8 + 1) or found.height <= 2 * height


@pytest.mark.parametrize(
    ("format", "dtype", "scale"),
    [
        ("PNG", "u2", 257),
        ("TIFF", ">u2", 257),
        ("PPM", "u2", 257),
        ("PNG", "u2", 4095 / 255),
        ("PNG", "u2", 1),
        ("TIFF", "i4", 257),
        ("TIFF", "f4", 1 / 255),
    ],
)
def test_deep_grey_keeps_its_levels(format, dtype, scale):
    gray = PICTURE.convert("L")
    data = encoded(Image.fromarray((np.asarray(gray, float) * scale).astype(dtype)), format)
    assert difference(decode(data), gray.convert("RGB")) == 0
    assert not probe(data).plain


def test_transparency_is_laid_over_white():
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([9, 9, 9, 0, 0, 0])
    rgba = Image.frombytes("RGBA", (2, 1), bytes([9, 9, 9, 0, 0, 0, 0, 255]))
    files = [
        encoded(rgba, "PNG"),
        encoded(rgba, "TIFF"),
        encoded(rgba, "WEBP", lossless=True),
        encoded(rgba.convert("LA"), "PNG"),
        encoded(rgba.convert("RGB"), "PNG", transparency=(9, 9, 9)),
        encoded(palette, "GIF", transparency=0),
        encoded(palette, "PNG", transparency=b"\0\xff"),
        png(2, 1, 4, 0, b"\0\x30", png_chunk(b"tRNS", b"\0\3")),
        png(2, 1, 16, 0, b"\0\x30\x01\0\0", png_chunk(b"tRNS", b"\x30\x01")),
        png(2, 1, 16, 2, b"\0" + b"\x30\x01" * 3 + bytes(6), png_chunk(b"tRNS", b"\x30\x01" * 3)),
    ]
    for data in files:
        found, facts = decode_and_probe(data)
        assert found.tobytes() == bytes([*WHITE, 0, 0, 0]) and not facts.plain
    assert decode(encoded(Image.new("RGBA", (1, 1), (0, 0, 255, 51)), "PNG")).getpixel((0, 0)) == (
        204,
        204,
        255,
    )


def test_an_opaque_alpha_channel_is_plain_once_decoded():
    data = encoded(PICTURE.convert("RGBA"), "PNG")
    assert decode_and_probe(data)[1].plain and not probe(data).plain


@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_file_fails_quietly(format, capfd):
    for share in (0.02, 0.5, 0.9):
        with pytest.raises(ImageError, match="does not decode"):
            decode(FILES[format][: int(len(FILES[format]) * share)])
    assert capfd.readouterr().err == ""


def test_a_corrupt_tiff_fails():
    data = bytearray(encoded(PICTURE, "TIFF", compression="tiff_lzw"))
    data[20:200] = b"\xff" * 180
    with pytest.raises(ImageError, match="does not decode"):
        decode(bytes(data))


def test_a_truncated_jpeg_fails_even_where_pillow_is_told_to_allow_it(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(ImageError, match="truncated"):
        decode(FILES["JPEG"][:-200], at_least=(8, 8))


@given(st.sampled_from(FORMATS), st.integers(0, 400), st.binary(min_size=1, max_size=4))
def test_damage_gives_a_picture_or_an_image_error(format, place, junk):
    data = FILES[format]
    with contextlib.suppress(ImageError):
        assert decode(data[:place] + junk + data[place + len(junk) :], at_least=(8, 8)).mode == "RGB"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"\n<svg/>", "web page or XML"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (encoded(PICTURE, "EPS"), "supported format"),
        (b"\0\0\0\x14ftypqt  \0\0\0\0qt  ", "supported format"),
    ],
    ids=["empty", "svg", "lfs", "eps", "video"],
)
def test_other_files_are_named(data, words):
    with pytest.raises(ImageError, match=words):
        decode(data)


def test_the_pixel_limit_is_checked_on_the_header():
    size = FILES["JPEG"].index(b"\xff\xc0") + 5
    jpeg = FILES["JPEG"][:size] + struct.pack(">HH", 60_000, 60_000) + FILES["JPEG"][size + 4 :]
    for data in (jpeg, png(60_000, 60_000, 8, 2, b"")):
        with pytest.raises(ImageError, match=f"60000x60000 pixels, over the limit of {MAX_PIXELS:,}"):
            decode(data)
    assert probe(png(16_320, 12_240, 8, 2, b"")).width == 16_320


def test_pillow_and_warnings_stay_as_the_user_has_them():
    decode(FILES["HEIF"])
    assert "HEIF" not in Image.OPEN
    with pytest.raises(UserWarning):
        warnings.warn("the user's own", stacklevel=1)


def test_public_samples(data_dir):
    folder = data_dir / "image_formats"
    files = [path for path in folder.glob("*/*.*") if path.suffix != ".README"]
    assert len(files) > 200
    for path in files:
        found, facts = decode_and_probe(path.read_bytes())
        assert found.mode == "RGB" and found.size == (facts.width, facts.height)
        if facts.plain:
            assert difference(found, Image.open(io.BytesIO(path.read_bytes())).convert("RGB")) == 0, path
    for name in ("Landscape", "Portrait"):
        paths = sorted(folder.glob(f"exif_orientation/{name}_*"))
        shown = [decode(path.read_bytes(), at_least=(64, 64)) for path in paths]
        assert all(difference(one, shown[1]) < 10 for one in shown)


@pytest.mark.parametrize(("size", "reduced"), [((400, 100), (100, 25)), ((90, 380), (45, 190))])
def test_a_thumbnail_is_decoded_by_its_longer_side(size, reduced):
    found, facts = decode_and_probe(encoded(picture(3, size)), longer_side=96)
    assert (facts.width, facts.height) == size
    assert difference(found.convert("L"), picture(3, size).resize(reduced).convert("L")) < 5
