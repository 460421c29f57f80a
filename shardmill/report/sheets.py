"""Small pictures that stand by themselves: a chart of the classes, and contact sheets."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw, ImageFont

from shardmill.report import findings
from shardmill.report.cards import previews_or_none
from shardmill.report.counts import class_counts
from shardmill.report.inputs import Previews
from shardmill.samples.rows import pick

_INK, _PALE, _GREEN, _BLANK = "#1c2430", "#cfd6e0", "#1a7f5a", "#eef1f5"
_CHART_CLASSES = 24
_SHEET_PAIRS = 12
_GAP = 8
_LINE = 15


class Tile(NamedTuple):
    picture: Image.Image | None
    lines: list[str]


def contact_sheet(tiles: Sequence[Tile], *, columns: int, side: int) -> Image.Image:
    """Pictures in a grid, each over its lines of text. A missing picture leaves a grey square."""
    font = ImageFont.load_default(12)
    columns = min(columns, len(tiles))
    width, height = side + _GAP, side + _GAP + _LINE * max(len(tile.lines) for tile in tiles) + 2
    size = (columns * width + _GAP, -(-len(tiles) // columns) * height + _GAP)
    sheet = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(sheet)
    for place, (picture, lines) in enumerate(tiles):
        x, y = _GAP + place % columns * width, _GAP + place // columns * height
        draw.rectangle((x, y, x + side - 1, y + side - 1), _BLANK)
        if picture is not None:
            scale = side / max(picture.size)
            fitted = picture.resize(
                (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
            )
            sheet.paste(fitted, (x + (side - fitted.width) // 2, y + (side - fitted.height) // 2))
        for number, line in enumerate(lines):
            draw.text((x, y + side + 2 + number * _LINE), _shortened(line, font, side), _INK, font)
    return sheet


def duplicates_sheet(samples: pa.Table, previews: Previews) -> bytes | None:
    """A WebP of a few duplicates and leaks, each beside its match, or None when there are none."""
    kinds = {"copy": findings.duplicates(samples).groups, "leak": findings.leaks(samples).groups}
    pairs = [
        (place, kind, group.rows[:2])
        for kind, groups in kinds.items()
        for place, group in enumerate(groups)
        if len(group.rows) > 1
    ]
    pairs = sorted(sorted(pairs)[:_SHEET_PAIRS], key=lambda pair: pair[1])
    if not pairs:
        return None
    table = pick(samples, np.array([row for _, _, rows in pairs for row in rows]))
    tiles = []
    for place, preview in enumerate(previews_or_none(table, previews)):
        role = f"its {pairs[place // 2][1]}" if place % 2 else "original"
        picture = Image.open(io.BytesIO(preview)) if preview else None
        tiles.append(Tile(picture, [f"{role}, {table['split'][place]}"]))
    data = io.BytesIO()
    contact_sheet(tiles, columns=6, side=96).save(data, "WEBP", quality=65)
    return data.getvalue()


def class_chart(samples: pa.Table, classes: list[str]) -> bytes:
    """A WebP of the classes before and after. Of many classes it shows some, from largest to smallest."""
    counts = class_counts(samples, classes)
    shown = np.linspace(0, len(classes) - 1, min(len(classes), _CHART_CLASSES)).astype(int)
    font = ImageFont.load_default(13)
    chart = Image.new("RGB", (640, 40 + 22 * len(shown)), "white")
    draw = ImageDraw.Draw(chart)
    some = f", {len(shown)} of {len(classes):,} classes" if len(shown) < len(classes) else ""
    title = f"{counts.split}: kept (green) of listed (grey){some}" if classes else "No sample has a label."
    draw.text((8, 8), _shortened(title, font, 620), _INK, font)
    scale = 340 / max(counts.before.max(initial=1), counts.after.max(initial=1))
    for line, place in enumerate(shown):
        y, before, after = 34 + 22 * line, counts.before[place], counts.after[place]
        draw.text((8, y), _shortened(counts.names[place], font, 135), _INK, font)
        for count, inset, colour in ((before, 0, _PALE), (after, 4, _GREEN)):
            if count:
                draw.rectangle((150, y + inset, 150 + count * scale, y + 16 - inset), colour)
        draw.text((632, y), f"{after:,} of {before:,}", _INK, font, anchor="ra")
    data = io.BytesIO()
    chart.save(data, "WEBP", lossless=True)
    return data.getvalue()


def _shortened(text: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, width: int) -> str:
    """One line that fits. It keeps the end, where file names differ."""
    text = " ".join(text.split())[-width // 2 :]
    if font.getlength(text) <= width:
        return text
    while font.getlength(f"...{text}") > width:
        text = text[1:]
    return f"...{text}"
