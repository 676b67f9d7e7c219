"""Building and starting a job's Beam pipeline, and extracting the cause from a runner's errors."""

import re
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from ...storage.errors import StoreUnavailableError
from ...storage.filesystems import buckets
from ...storage.planning.job import Job
from ...transforms.job import PackFiles
from ...transforms.steps import PlanFile
from . import beam_internals


def transform_of(job: Job, stop_marker: str | None = None, raises: bool = False) -> PackFiles:
    """Return the transform that runs `job`. See `PackFiles` for `stop_marker` and `raises`."""
    folder = job.plan.folder
    plan_file = PlanFile(folder.path(folder.plan), job.checksum, buckets.current())
    return PackFiles(
        plan_file,
        len(job.plan.units),
        job.unfitted,
        job.sampled,
        job.plan.pack,
        stop_marker,
        raises,
        edits=job.plan.edit is not None,
    )


def start(transform: PackFiles, runner: Any, options: dict[str, Any]) -> Any:
    """Start the pipeline, and return Beam's `PipelineResult`. The local runner blocks until the job ends."""
    pipeline = beam.Pipeline(runner, PipelineOptions([], **{"save_main_session": False, **options}))
    _ = pipeline | "featpack" >> transform
    beam_internals.drop_dead_pool_threads()
    return pipeline.run(test_runner_api=False)


def store_outage(error: Exception) -> str | None:
    """Return the message of the `StoreUnavailableError` that failed the job, or None if the cause was another."""
    text = last_error(str(error))
    if isinstance(error, StoreUnavailableError):
        return text
    match = re.search(rf"\b{StoreUnavailableError.__name__}: (.*)", text)
    return match[1] if match else None


def last_error(text: str) -> str:
    """Extract a worker's error message from the Python and Java tracebacks that runners wrap it in."""
    text = text.replace("\\n", "\n").replace("\\t", "\t")  # Flink returns tracebacks escaped in JSON.
    lines = [line for line in text.splitlines() if line.strip() and not line[0].isspace()]
    worker_errors = [line for line in lines if " [while running " in line]
    causes = [line.removeprefix("Caused by: ") for line in lines if line.startswith("Caused by: ")]
    return (worker_errors or causes or lines or [""])[-1].split(" [while running ")[0][:1000]
