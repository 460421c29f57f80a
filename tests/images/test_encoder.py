import io

import pytest
from PIL import Image, ImageCms, PngImagePlugin

from shardmill.images import ImageError, decode, probe, reencode, strip_metadata
from shardmill.images.thumbnails import make_thumbnails
from support.pictures import encoded, picture

PICTURE = picture(1)
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def with_metadata(format, orientation=1, image=PICTURE, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    exif[0x8825] = {0x0012: "secret place"}
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Comment", "secret note")
    metadata = {"exif": exif.tobytes(), "xmp": b"<secret/>", "comment": b"secret", "pnginfo": notes}
    return encoded(image, format, icc_profile=PROFILE, **metadata, **options)


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("JPEG", {}),
        ("JPEG", {"progressive": True, "restart_marker_blocks": 2}),
        ("JPEG", {"image": PICTURE.convert("CMYK")}),
        ("MPO", {"save_all": True, "append_images": [picture(2)]}),
        ("PNG", {}),
        ("WEBP", {}),
    ],
)
def test_stripping_is_lossless(format, options, orientation):
    data = with_metadata(format, orientation, **options) + b"secret trailer"
    bare = strip_metadata(data)
    assert data.count(b"secret") > 2 and b"secret" not in bare
    assert decode(bare) == decode(data) and probe(bare) == probe(data)
    assert strip_metadata(bare) == bare and bare.count(b"\xff\xd8\xff") <= 1
    stock = Image.open(io.BytesIO(bare))
    assert dict(stock.getexif()) == ({0x0112: 6} if orientation == 6 else {})
    assert stock.info["icc_profile"] == PROFILE


@pytest.mark.parametrize("format", ["GIF", "AVIF", "TIFF"])
def test_other_formats_are_stripped_into_png(format):
    data = with_metadata(format)
    bare = strip_metadata(data)
    assert b"secret" in data and b"secret" not in bare
    assert probe(bare).format == "png" and decode(bare) == decode(data)


@pytest.mark.parametrize("source", ["JPEG", "PNG"])
@pytest.mark.parametrize("format", ["jpeg", "png", "webp"])
def test_reencoding_gives_an_upright_picture_without_metadata(source, format):
    data = with_metadata(source, orientation=6)
    assert probe(reencode(data, size=None, format=format, quality=80))[:5] == (format, 48, 64, 1, True)
    small = reencode(data, size=(10, 30), format=format, quality=80)
    assert probe(small)[1:3] == (10, 30) and b"secret" not in small


def test_quality_matters():
    data = encoded(PICTURE, "PNG")
    assert len(reencode(data, quality=20)) < len(reencode(data, quality=95))


def test_a_side_too_long_for_the_format_is_named():
    with pytest.raises(ImageError, match="16,383"):
        reencode(encoded(Image.new("L", (20_000, 1)), "PNG"), format="webp")


def test_a_preview_is_the_jpeg_that_pillow_saves():
    small, saved = picture(3, (96, 60)), io.BytesIO()
    small.save(saved, "JPEG", quality=75)
    assert make_thumbnails(small).preview == saved.getvalue()
