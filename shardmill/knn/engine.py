"""Chooses how a job is searched."""

from shardmill.errors import InputError
from shardmill.knn import plain, points
from shardmill.knn.job import Job, Progress
from shardmill.knn.points import Measure


def check_device(device: str) -> None:
    if device not in ("auto", "cpu"):
        raise InputError(f"The device {device} needs a CUDA GPU, and none was found; use cpu or auto.")


def measure_for(values: int) -> Measure:
    return points.measure


def improve(job: Job, device: str, progress: Progress | None = None) -> None:
    if len(job.query_rows) and len(job.base_rows):
        plain.improve(job, points.measure, progress or (lambda _: None))
