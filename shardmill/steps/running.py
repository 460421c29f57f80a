"""Calling a step on batches of samples. An exception fails the sample that causes it, and no other."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from shardmill.errors import InputError
from shardmill.images import ImageError
from shardmill.samples.schema import USER_PREFIX
from shardmill.steps.batch import Batch, ReadError, StepModel
from shardmill.steps.cache import READS_FEATURES, READS_ROWS, StepCache, result_keys
from shardmill.steps.code import is_installed
from shardmill.steps.columns import own_column, stacked
from shardmill.steps.loading import LoadedStep
from shardmill.store import files
from shardmill.store.objects import Store

_BATCH_ROWS = 32
# A batch holds its images decoded.
_BATCH_PIXELS = 128 << 20
_LONGEST_REASON = 300


def run_step(
    step: LoadedStep,
    samples: pa.Table,
    store: Store,
    models: Mapping[str, StepModel],
    progress: Callable[[int], None],
) -> dict[str, str]:
    """Store the results, and give the reason of each sample that failed, by id. A failure is not stored."""
    results, failures = [], {}
    try:
        for batch in _batches(samples):
            for rows, answer in _answers(step, batch, store, models):
                if isinstance(answer, str):
                    failures[rows["id"][0].as_py()] = answer
                else:
                    results.append(answer)
            progress(len(batch))
    except ReadError as error:
        raise error.__cause__ or error from None
    if results:
        StepCache(store, step.name, step.key).append(stacked(f"The step {step.name}", results))
    return failures


def _batches(samples: pa.Table) -> Iterator[pa.Table]:
    pixels = samples["width"].to_numpy().astype(np.int64) * samples["height"].to_numpy()
    start = 0
    while start < len(samples):
        count = max(1, int((np.cumsum(pixels[start : start + _BATCH_ROWS]) <= _BATCH_PIXELS).sum()))
        yield samples[start : start + count]
        start += count


def _answers(
    step: LoadedStep, rows: pa.Table, store: Store, models: Mapping[str, StepModel]
) -> list[tuple[pa.Table, pa.Table | str]]:
    """A batch that fails is tried again, one sample at a time."""
    if not isinstance(answer := _call(step, rows, store, models), str) or len(rows) == 1:
        return [(rows, answer)]
    return [each for row in range(len(rows)) for each in _answers(step, rows[row : row + 1], store, models)]


def _call(step: LoadedStep, rows: pa.Table, store: Store, models: Mapping[str, StepModel]) -> pa.Table | str:
    """The batch's rows for the cache, or the reason why the step gave none."""
    batch, maker = Batch(store, rows, models), f"The step {step.name}"
    try:
        answer = step.function(batch, **step.options)
        if isinstance(answer, Mapping):  # a generator's work, and its exceptions, are the step's too
            answer = {key: list(each) if isinstance(each, Iterator) else each for key, each in answer.items()}
    except (Exception, SystemExit) as error:
        if isinstance(error, InputError) and not isinstance(error, ImageError):  # no sample is to blame
            raise InputError(f"{maker}: {error}") from error
        reason = files.redact(f"the step {step.name} raised {type(error).__name__}: {error}")
        return (reason[:_LONGEST_REASON] + _place(error)).encode(errors="replace").decode()
    if isinstance(answer, pa.Table):
        answer = dict(zip(answer.column_names, answer.columns, strict=True))
    if not hasattr(answer, "items"):
        kind = type(answer).__name__
        raise InputError(f"{maker} returned a {kind}; return a dict of columns, such as {{'score': [...]}}.")
    reads = READS_FEATURES * ("features" in vars(batch)) + READS_ROWS * ("rows" in vars(batch))
    columns = {
        "key": result_keys(rows, reads),
        "sha256": rows["sha256"],
        "reads": np.full(len(rows), reads, np.int8),
        "models": pa.array([list(models)] * len(rows), pa.list_(pa.string())),
    }
    for name, values in answer.items():
        columns[f"{USER_PREFIX}{name}"] = own_column(maker, name, values, len(rows))
    return pa.table(columns)


def _place(error: BaseException) -> str:
    """The last line of the user's own code, since a run shows no traceback."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if not is_installed(Path(frame.filename))] or frames[:1]
    return f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
