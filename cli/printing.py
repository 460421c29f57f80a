"""Results on stdout. Names and paths are printed as they are: never as markup, never wrapped."""

import json
import re
from collections.abc import Iterable

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def print_json(value: object) -> None:
    print(json.dumps(value))


def print_line(text: str = "") -> None:
    # A file name must not be able to send the terminal commands.
    print(_CONTROL.sub(lambda found: repr(found[0])[1:-1], text))


def print_facts(facts: Iterable[tuple[str, object]]) -> None:
    facts = list(facts)
    width = max((len(title) for title, _ in facts), default=0)
    for title, value in facts:
        print_line(f"{title:<{width}}  {value}")


def size_text(size: float) -> str:
    from rich.filesize import decimal

    return decimal(round(size))
