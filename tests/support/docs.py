"""The project's pages, their fenced blocks, and its source files."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FOLDERS = ("shardmill", "cli", "deployments", "flows", "tasks")
SOURCES = [path for folder in FOLDERS for path in sorted((ROOT / folder).rglob("*.py"))]


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"


def blocks_of(page):
    text = page.read_text()
    fences = list(re.finditer(r"^```(\w*)\n(.*?)^```$", text, re.M | re.S))
    assert 2 * len(fences) == text.count("```"), f"{page} has a fence that is indented or left open"
    return [Block(page, text.count("\n", 0, fence.start()) + 1, *fence.groups()) for fence in fences]
