"""What a format's writer is given, and what it hands back."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from shardmill.errors import InputError
from shardmill.formats.removal import Removal
from shardmill.samples.features import FeatureSpec

OptionsT = TypeVar("OptionsT")


@dataclass(frozen=True)
class Dataset:
    """What is true of all the rows. Plain values only."""

    name: str
    classes: list[str]
    # COCO's category records in their JSON order, where the source had them.
    categories: list[dict[str, Any]]
    # Whether any sample has boxes or masks.
    has_objects: bool = False


@dataclass(frozen=True)
class Part:
    """One task's share of an output.

    `rows` are positions in the table given to `plan`, in the order of writing; they may repeat.
    `details` is any JSON that `write` needs, such as the split or the extension that all parts share.
    """

    name: str
    rows: np.ndarray
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Graph:
    """Each of a part's rows' exact `k` nearest others, by the `features` of that name, at unit length."""

    name: str
    features: str
    k: int


@dataclass(frozen=True)
class Rows:
    """A part's samples, in the order of writing, with the means to read what belongs to them."""

    samples: pa.Table
    objects: pa.Table
    # Yields each sample's original bytes, checked against its hash.
    images: Callable[[], Iterator[bytes]]
    # Gives the float32 vectors of a slice of the samples, by a name that `features` declared.
    vectors: Callable[[str, slice], np.ndarray]
    # The indices and distances of the graph that the writer declared for this part.
    neighbors: tuple[np.ndarray, np.ndarray] | None = None
    # The images come from this same output, so they are not resized or encoded a second time.
    converted: bool = False
    # Yields each sample's mask as an upright grey PNG, or None.
    masks: Callable[[], Iterator[bytes | None]] = ().__iter__


class Writer(Generic[OptionsT]):
    """Writes one format into scratch folders, which become `<version>/<format>/`.

    The same rows and options always give the same bytes. A writer never runs a model, and writes nothing
    that the version's name leaves out: no location, score, flag, position or time.
    """

    # Raise it when the same input gives other bytes.
    version = 1

    def __init__(self, options: OptionsT, dataset: Dataset) -> None:
        self.options = options
        self.dataset = dataset

    @staticmethod
    def features(options: OptionsT, main: FeatureSpec) -> Mapping[str, FeatureSpec]:
        """The vectors that this output carries, by name. `main` is the recipe's own `embed`."""
        return {}

    def plan(self, samples: pa.Table) -> list[Part]:
        """Cut the kept samples, given in table order, into parts. Reads no image."""
        raise NotImplementedError

    def dataset_facts(self, samples: pa.Table, objects: pa.Table) -> Any:
        """As JSON, what a part with these rows takes from `dataset`. A change has it written again."""
        return asdict(self.dataset)

    def graph(self, details: dict[str, Any]) -> Graph | None:
        """The graph that a part needs. It is searched beforehand, where the GPUs are."""
        return None

    def write(self, details: dict[str, Any], rows: Rows, folder: Path) -> pa.Table:
        """Write one part's files into an empty folder, and return what `finish` needs to know of them."""
        raise NotImplementedError

    def finish(self, written: list[pa.Table], folder: Path) -> None:
        """Write the files that describe the whole, from what each part returned, in the order of `plan`."""

    def remove(self, removal: Removal) -> set[str]:
        """Write the files that change when samples go, and return those that go with them.

        The other files are copied. Only the published version may be read: its sources may be gone.
        """
        raise InputError(
            f"The {removal.format} output can't take a sample out; run the recipe without that output, "
            "then forget again."
        )
