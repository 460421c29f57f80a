"""`shardmill init`: a first recipe for some data."""

import shlex
import sys
from pathlib import Path

from shardmill.errors import InputError


def init(path: str, /, *, out: Path | None = None, name: str | None = None) -> None:
    """Recognise what kind of data a path holds, and write a commented recipe for it.

    Parameters
    ----------
    path
        A folder, a table, an annotation file or an archive: local, on S3 or at a URL. For a dataset on the
        Hugging Face hub, hf://datasets/OWNER/NAME.
    out
        The recipe to write. By default NAME.yaml. An existing file is never overwritten.
    name
        The dataset's name. By default, the last part of the path.
    """
    import pyarrow.compute as pc

    from shardmill.sources import name_for, starter_recipe
    from shardmill.sources.summary import describe

    name = name or name_for(path)
    out = out or Path(f"{name}.yaml")
    if out.exists():
        raise InputError(f"{out} exists already; remove it, or name another file with --out.")
    starter = starter_recipe(path, name, str(out.absolute().parent))
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(starter.text)
    except OSError as error:
        raise InputError(
            f"{out} can't be written ({error.strerror}); name another file with --out."
        ) from error
    listing = starter.listing
    for note in listing.notes:
        print(note, file=sys.stderr)
    print(f"Wrote {out} for {describe(listing, starter.kinds)}.")
    if failed := listing.samples.filter(pc.equal(listing.samples["status"], "failed")).select(
        ["source", "reason"]
    ):
        source, reason = failed.slice(0, 1).to_pylist()[0].values()
        print(f"{len(failed):,} of them will fail, such as {source} ({reason}); check the recipe's paths.")
    print(f"Next: shardmill run {shlex.quote(str(out))}")
