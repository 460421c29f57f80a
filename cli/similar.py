"""`shardmill similar`: the samples that look most like a picture, or fit a text best."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardmill.dataset import Dataset

_SHEET_COLUMNS = 6
_SHEET_SIDE = 192


def similar(
    dataset: str,
    query: str | None = None,
    /,
    *,
    text: str | None = None,
    count: int = 10,
    sheet: Path | None = None,
    json: bool = False,
) -> None:
    """List the samples that are nearest to an image, to one of the samples, or to a text.

    Parameters
    ----------
    dataset
        A version's folder, or a dataset's folder for its latest version.
    query
        An image file, or a sample's id.
    text
        Words to search by in place of an image, such as "a dog on a sofa".
    count
        How many samples to list.
    sheet
        Also draw the query and its matches into this .jpg or .png file.
    json
        Print the matches as one JSON object.
    """
    import sys
    from json import dumps

    from shardmill.dataset import open_dataset

    opened = open_dataset(dataset)
    matches = opened.similar(query, count, text=text)
    if sheet is not None:
        missing = _write_sheet(opened, query, text, matches, sheet)
        gaps = f", without {missing} that are neither in an output nor at their source" if missing else ""
        print(f"Drew the pictures in {sheet}{gaps}.", file=sys.stderr)
    if json:
        print(
            dumps(
                {
                    "version": opened.version,
                    "metric": opened.metric if text is None else "cosine",
                    "matches": matches,
                }
            )
        )
    else:
        _print_table(matches)


def _print_table(matches: list[dict[str, Any]]) -> None:
    """Plain columns that never wrap, so that an id or a path can be copied whole."""
    names = ["distance", "id", "status", "split", "label", "source"]
    rows = [names]
    for match in matches:
        cells = [f"{match['distance']:.4f}", *(match[name] or "-" for name in names[1:])]
        rows.append(["".join(char if char.isprintable() else "?" for char in cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _write_sheet(
    dataset: "Dataset", query: str | None, text: str | None, matches: list[dict[str, Any]], path: Path
) -> int:
    """Draw the query and its matches, and return how many of their pictures could not be found."""
    from shardmill.dataset import read_query
    from shardmill.errors import InputError
    from shardmill.images import decode
    from shardmill.report.sheets import Tile, contact_sheet
    from shardmill.samples.codes import equals

    def tile(data: bytes | None, lines: list[str]) -> Tile:
        if picture := data and decode(data, at_least=(_SHEET_SIDE, _SHEET_SIDE)):
            picture.thumbnail((_SHEET_SIDE, _SHEET_SIDE))
        return Tile(picture or None, lines)

    def sample_tile(sample: dict[str, Any], heading: str) -> Tile:
        lines = [f"{heading}, {sample['split']}, {sample['status']}", sample["label"] or "", sample["source"]]
        try:
            return tile(dataset.read(sample["id"]), lines)
        except InputError:
            return tile(None, lines)

    if query is None:
        tiles = [tile(None, ["query", text or ""])]
    else:
        own = dataset.samples.filter(equals(dataset.samples["id"], query)) if query.isascii() else None
        tiles = [sample_tile(own.to_pylist()[0], "query") if own else tile(read_query(query), ["query"])]
    tiles += [sample_tile(match, f"{match['distance']:.3f}") for match in matches]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        contact_sheet(tiles, columns=_SHEET_COLUMNS, side=_SHEET_SIDE).save(path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} can't be written ({error}); name a .jpg or .png file.") from error
    return sum(one.picture is None for one in tiles[query is None :])
