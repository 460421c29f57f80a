"""The commands that look at a published dataset: inspect, diff, verify, export and pin."""

from shardmill.cli.printing import print_facts, print_json, print_line, size_text
from shardmill.errors import InputError, ShardmillError

_SHOWN = 20
# The heading of each kind of change, and what is said of each sample.
_CHANGES = {
    "added": ("added", ""),
    "removed": ("removed", "  ({status})"),
    "relabeled": ("relabeled", "  ({old_label} -> {label})"),
    "moved": ("moved", "  ({old_split} -> {split})"),
    "changed": ("changed", ""),
    "captions": ("with changed captions", "  ({old_captions} -> {captions})"),
    "objects": ("with changed objects", "  ({old_objects} -> {objects} objects)"),
    "columns": ("changed values in columns", "  ({column}: {old_value} -> {value})"),
}


def inspect(dataset: str, /, *, json: bool = False) -> None:
    """Show what a dataset holds.

    Parameters
    ----------
    dataset
        A version's folder, or a dataset's folder for its latest version.
    json
        Print the result as one JSON object.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    from shardmill.store.versions import open_version

    version = open_version(dataset)
    samples = version.table(columns=["status", "label", "labels"])
    kept = samples.filter(pc.equal(samples["status"], "kept"))
    several = pc.list_flatten(kept.filter(pc.is_null(kept["label"]))["labels"])
    labels = pc.value_counts(
        pa.chunked_array([*kept["label"].chunks, *several.chunks], pa.string())
    ).to_pylist()
    by_class = dict.fromkeys(version.classes, 0) | {
        row["values"]: row["counts"] for row in labels if row["values"]
    }
    sizes = {
        name: [entry["bytes"] for path, entry in version.files.items() if path.startswith(f"{name}/")]
        for name in version.outputs
    }
    if json:
        print_json({**version.manifest, "uri": version.uri, "class_counts": by_class})
        return
    more = f", and {len(by_class) - _SHOWN:,} more" if len(by_class) > _SHOWN else ""
    print_facts(
        [
            ("Name", version.name),
            ("Version", version.version),
            ("Samples", _counted(version.manifest["counts"])),
            ("Splits", _counted(version.manifest["splits"])),
            ("Classes", (_counted(dict(list(by_class.items())[:_SHOWN])) + more) or "none"),
            *((name, f"{len(files):,} files, {size_text(sum(files))}") for name, files in sizes.items()),
            ("Dataset", version.uri),
            ("Report", version.file_uri("report.html")),
        ]
    )


def _counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def diff(old: str, new: str, /, *, json: bool = False) -> None:
    """Say which kept samples were added or removed, and whose label, split, image or annotations changed.

    Parameters
    ----------
    old
        A version's folder, or a dataset's folder for its latest version.
    new
        The version to compare it with.
    json
        Print every change as one JSON object.
    """
    from shardmill.samples.changes import compare
    from shardmill.samples.schema import from_published
    from shardmill.store.versions import OBJECTS, open_version

    before, after = open_version(old), open_version(new)
    was, now = (each.table(OBJECTS) if OBJECTS in each.files else None for each in (before, after))
    changes = compare(from_published(before.table()), from_published(after.table()), (was, now))._asdict()
    if json:
        print_json(
            {"old": before.version, "new": after.version} | {k: v.to_pylist() for k, v in changes.items()}
        )
        return
    print_line(f"{before.version} -> {after.version}")
    for kind, rows in changes.items():
        heading, detail = _CHANGES[kind]
        names = (
            f" ({', '.join(rows['column'].unique().to_pylist())})" if kind == "columns" and len(rows) else ""
        )
        print_line(f"{len(rows):,} {heading}{names}")
        for row in rows.slice(0, _SHOWN).to_pylist():
            texts = {name: "none" if value is None else str(value)[:200] for name, value in row.items()}
            said = detail.format_map(texts | {"status": row.get("status") or "no longer listed"})
            print_line(f"  {row['source']}{said}")
        if len(rows) > _SHOWN:
            print_line(f"  and {len(rows) - _SHOWN:,} more, which --json lists")


def verify(dataset: str, /, *, json: bool = False) -> None:
    """Check the SHA-256 of every file of a version.

    Parameters
    ----------
    dataset
        A version's folder, or a dataset's folder for its latest version.
    json
        Print the result as one JSON object.
    """
    from shardmill.store import integrity
    from shardmill.store.versions import open_version

    version = open_version(dataset)
    problems = integrity.verify(version)
    if json:
        print_json({"uri": version.uri, "files": len(version.files), "problems": problems})
    elif problems:
        print_facts(problems.items())
    else:
        print_line(f"All {len(version.files):,} files of {version.name} {version.version} are intact.")
    if problems:
        raise ShardmillError(
            f"{len(problems):,} of {len(version.files):,} files are missing or damaged, such as "
            f"{version.file_uri(next(iter(problems)))}; run the recipe with --refresh write to rebuild them."
        )


def export(dataset: str, folder: str, /) -> None:
    """Copy a version's files to a fixed path, in place of an earlier export.

    Parameters
    ----------
    dataset
        A version's folder, or a dataset's folder for its latest version.
    folder
        Where the copy goes: a local folder or an S3 prefix.
    """
    from shardmill.store import integrity
    from shardmill.store.versions import open_version

    version = open_version(dataset)
    copied, deleted = integrity.export_version(version, folder)
    removed = f", {deleted:,} files of the earlier export deleted" if deleted else ""
    print_line(f"{folder} holds {version.name} {version.version} ({copied:,} files copied{removed}).")


def pin(dataset: str, /, *, remove: bool = False) -> None:
    """Keep a version from gc and keep_last.

    Parameters
    ----------
    dataset
        A version's folder, or a dataset's folder for its latest version.
    remove
        Take the pin away.
    """
    from shardmill.store.history import history_of
    from shardmill.store.versions import open_version

    version = open_version(dataset)
    history = history_of(version)
    if history.store.uri(history.folder(version.version)) != version.uri:
        raise InputError(f"{version.uri} is a copy outside any store, so gc never touches it.")
    if remove:
        history.store.delete(history.pin_path(version.version))
    else:
        history.store.write(history.pin_path(version.version), b"")
    print_line(f"{version.name} {version.version} is {'no longer ' * remove}pinned.")
