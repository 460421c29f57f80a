"""`shardmill knn`: nearest neighbours for a file of vectors."""

from pathlib import Path
from typing import Literal


def knn(
    features: Path,
    /,
    *,
    k: int = 50,
    metric: Literal["l2", "cosine"] = "l2",
    queries: Path | None = None,
    dataset: str | None = None,
    device: str = "auto",
    exact: Literal["true", "false", "auto"] = "true",
    out: Path | None = None,
    json: bool = False,
) -> None:
    """Find the nearest neighbours of every vector in a .npy or HDF5 file.

    Parameters
    ----------
    features
        A matrix with one vector a row. It may be larger than memory.
    k
        How many neighbours to find for each vector.
    metric
        The L2 distance, or 1 − cosine.
    queries
        A second file, whose vectors are searched for. Without it, each row's neighbours are the other rows.
    dataset
        The matrix to use, in an HDF5 file that holds several.
    device
        auto, cpu, cuda (every GPU) or cuda:N.
    exact
        false takes near-linear time, for a measured recall of at least 0.95. auto is exact up to a
        million rows.
    out
        The HDF5 file to write, with `indices` and `distances`. By default FEATURES with the suffix
        .neighbors.h5.
    json
        Print the summary as one JSON object.
    """
    from dataclasses import asdict
    from json import dumps

    from rich.console import Console
    from rich.progress import Progress

    from shardmill.knn.files import search_file

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bars:
        bar = bars.add_task("neighbors", total=1)
        done = search_file(
            features,
            k=k,
            metric=metric,
            queries=queries,
            dataset=dataset,
            device=device,
            exact="auto" if exact == "auto" else exact == "true",
            out=out,
            progress=lambda fraction: bars.update(bar, completed=fraction),
        )
    recall = "" if done.recall is None else f", with a measured recall of {done.recall:.3f}"
    summary = (
        f"Found the {done.k} nearest of {done.rows:,} rows for {done.queries:,} queries "
        f"in {done.seconds:.1f} s{recall}: {done.out}"
    )
    print(dumps(asdict(done)) if json else summary)
