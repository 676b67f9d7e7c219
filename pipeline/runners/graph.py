"""Handing a job's graph to a runner."""

from functools import cache
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from ...transforms.job import PackFiles
from ...transforms.units import PlanFile
from ..planner import Job


def transform_of(job: Job, cancelled: str | None = None) -> PackFiles:
    folder = job.plan.folder
    plan_file = PlanFile(folder.path(folder.plan), job.checksum)
    return PackFiles(plan_file, len(job.plan.units), job.unfitted, job.plan.pack, cancelled)


def start(transform: PackFiles, runner: Any, options: dict[str, Any]) -> Any:
    """Returns Beam's `PipelineResult`. The local runner returns only when the job has ended."""
    pipeline = beam.Pipeline(runner, PipelineOptions([], **{"save_main_session": False, **options}))
    # Beam builds an argument parser at each look at its options, which is most of the time spent on the graph.
    own = vars(pipeline.options)
    own["view_as"] = cache(pipeline.options.view_as)
    _ = pipeline | "featpack" >> transform
    del own["view_as"]
    return pipeline.run(test_runner_api=False)


def last_error(text: str) -> str:
    """A worker's own error. Runners wrap it in Python's and Java's tracebacks."""
    text = text.replace("\\n", "\n").replace("\\t", "\t")  # Flink quotes them in JSON.
    lines = [line for line in text.splitlines() if line.strip() and not line[0].isspace()]
    own = [line for line in lines if " [while running " in line]
    causes = [line.removeprefix("Caused by: ") for line in lines if line.startswith("Caused by: ")]
    return (own or causes or lines or [""])[-1].split(" [while running ")[0][:1000]
