"""A flow of your own: shardmill's tasks, with a licence filter between two of them.

python examples/custom_flow.py photos.csv

The table has a `path` or `url` column, and a `license` column.
"""

import argparse

from prefect import flow, task

from shardmill import tasks
from shardmill.flows import RunResult

OPEN_LICENCES = {"cc0", "cc-by"}


@task
def licensed(samples: tasks.Samples) -> tasks.Samples:
    rows = samples.table().select(["id", "license"]).to_pylist()
    closed = [row["id"] for row in rows if (row["license"] or "").lower() not in OPEN_LICENCES]
    return samples.drop(closed, reason="No open licence.")


@flow
def open_photos(recipe: str, store: str | None = None) -> RunResult:
    samples = tasks.list_sources(recipe, store=store)
    # Before ingest, so that nothing without a licence is even downloaded.
    samples = licensed(samples)
    samples = tasks.ingest(samples)
    samples = tasks.embed(samples)
    samples = tasks.neighbors(samples)
    samples = tasks.audit(samples)
    samples = tasks.apply_steps(samples)
    samples = tasks.select(samples)
    return tasks.publish(tasks.write(samples))


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("recipe", help="a recipe file, or a table of images")
    arguments.add_argument("--store")
    options = arguments.parse_args()
    result = open_photos(options.recipe, options.store)
    print(result.uri, result.counts)
