"""A tiny installed package that adds a source and a format, beside plug-ins that are broken."""

from support.sources import write_files

_GOOD = '''
import json
from typing import Literal

from pydantic import Field

from shardmill.recipe import FormatPlugin, SourcePlugin


class Album(SourcePlugin):
    """Photos that an album file lists."""

    kind: Literal["album"] = "album"
    stars: int = Field(0, ge=0)

    def rows(self):
        for line in open(self.uri):
            path, label, stars = line.split()
            if int(stars) >= self.stars:
                yield {"path": path, "label": label, "stars": int(stars)}


class Hex(FormatPlugin):
    format: Literal["hex"] = "hex"
    suffix = ".jsonl"
    upper: bool = False

    def write(self, samples, path):
        with path.open("w") as file:
            for sample in samples:
                image = sample.image.hex().upper() if self.upper else sample.image.hex()
                print(json.dumps(sample.record | {"image": image}), file=file)


class Unfinished(SourcePlugin):
    kind: Literal["unfinished"] = "unfinished"
'''
_ENTRY_POINTS = """
[shardmill.sources]
album = tiny_plugins:Album
broken = tiny_broken:Source
misnamed = tiny_plugins:Album
unfinished = tiny_plugins:Unfinished
unrelated = json:loads
folder = tiny_broken:Source

[shardmill.formats]
hex = tiny_plugins:Hex
broken = tiny_broken:Format
"""


def install(folder):
    """Write the package into a folder, which then belongs on the path."""
    files = {
        "tiny_plugins.py": _GOOD,
        "tiny_broken.py": "import not_installed",
        "tiny_plugins-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: tiny-plugins\nVersion: 1.0\n",
        "tiny_plugins-1.0.dist-info/entry_points.txt": _ENTRY_POINTS,
    }
    return write_files(folder, files)
