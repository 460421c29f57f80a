"""shardmill demo"""

from pathlib import Path
from typing import TYPE_CHECKING

from shardmill.cli.printing import print_facts, print_line
from shardmill.cli.run import print_summary

if TYPE_CHECKING:
    from shardmill.cli.demo_data import Digits

_RECIPE = """\
name: digits
sources:
  - {kind: folder, uri: images}
embed: {model: timm/resnet18.a1_in1k, size: 64}
audit: {duplicates: drop, leaks: drop, labels: drop, outliers: flag}
select: {per_class: 30}
store: store
"""
_FAULTS = {"duplicate": "copies", "leak": "leaks", "mislabeled": "wrong labels", "failed": "broken files"}


def demo(folder: Path = Path("shardmill-demo"), /) -> None:
    """Curate real MNIST digits with planted faults, and say how many were caught.

    Parameters
    ----------
    folder
        Where the demo keeps its images, recipe and store.
    """
    from shardmill import flows
    from shardmill.flows import server

    server.start_early()
    from shardmill.cli.demo_data import make_digits

    digits, recipe = make_digits(), folder / "digits.yaml"
    digits.write(folder / "images")
    if not recipe.exists():
        recipe.write_text(_RECIPE)
    planted = ", ".join(f"{len(digits.planted[status])} {name}" for status, name in _FAULTS.items())
    print_line(
        f"{folder / 'images'} holds {len(digits.files):,} MNIST digits, made long-tailed for the demo."
    )
    print_line(f"Planted among them: {planted}.")
    print_line(f"Running: shardmill run {recipe}")
    result = flows.run(recipe)
    print_line()
    print_summary(result)
    print_line()
    print_facts(_score(digits, str(result.uri)))
    print_line()
    print_line(f"Train on it: python examples/train.py {folder / 'store' / 'datasets' / result.name}")


def _score(digits: "Digits", uri: str) -> list[tuple[str, str]]:
    from shardmill.store.versions import open_version

    rows = open_version(uri).table(columns=["source", "status"]).to_pylist()
    scores = []
    for status, name in _FAULTS.items():
        blamed = {"/".join(Path(row["source"]).parts[-3:]) for row in rows if row["status"] == status}
        faults = digits.planted[status]
        caught = sum(not blamed.isdisjoint(fault) for fault in faults)
        scores.append(
            (name.capitalize(), f"caught {caught} of {len(faults)}; {len(blamed) - caught} flagged wrongly")
        )
    return scores
