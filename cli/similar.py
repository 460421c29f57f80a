"""`shardmill similar`: the samples that look most like a picture."""

from pathlib import Path
from typing import Any


def similar(
    dataset: str, query: str, /, *, count: int = 10, sheet: Path | None = None, json: bool = False
) -> None:
    """List the samples that are nearest to an image, or to one of the samples.

    Parameters
    ----------
    dataset
        A version's folder, or a dataset's folder for its latest version.
    query
        An image file, or a sample's id.
    count
        How many samples to list.
    sheet
        Also draw the query and its matches into this .jpg or .png file.
    json
        Print the matches as one JSON object.
    """
    import sys
    from json import dumps

    from shardmill.similar import find_similar, write_sheet
    from shardmill.store.versions import open_version

    version = open_version(dataset)
    found = find_similar(version, query, count)
    if sheet is not None:
        missing = write_sheet(version, found, sheet)
        gaps = f", without {missing} that are neither in an output nor at their source" if missing else ""
        print(f"Drew the pictures in {sheet}{gaps}.", file=sys.stderr)
    if json:
        print(dumps({"version": version.version, "metric": found.metric, "matches": found.matches}))
    else:
        _print_table(found.matches)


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
