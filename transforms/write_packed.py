"""The end of a user's own pipeline: stage its rows, and run the job on them."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import GoogleCloudOptions
from apache_beam.pvalue import AsList
from apache_beam.transforms.window import GlobalWindows

from ..quantization.errors import ConfigError, FeatpackError, error_for
from ..storage import Manifest, Output
from ..storage.direct.options import DirectConfig, by_table, checked_workers, direct_config
from ..storage.direct.staging import Stager, new_job, remove_staged
from ..storage.filesystems import buckets, files
from ..storage.job.folder import JobFile, JobFolder, Result
from ..storage.planning.appending import SourceMaker
from ..storage.planning.job import Job
from ..storage.planning.prepare import prepare
from ..storage.planning.setup import naming, set_up_tables
from ..storage.sources.chunks.convert import Batcher, MemoryChunk, element_chunks
from ..storage.sources.chunks.staged import StagedPart, StagedSource
from .job import PackFiles
from .steps import PlanFile, count, is_transient, read_stop_marker

_NAME = "the PCollection"
# The number of units is not known when the graph is built. This gives their summaries a fanout of 16.
_ASSUMED_UNITS = 256


class WritePacked(beam.PTransform):
    """Writes a bounded PCollection as a normal output, and outputs its `Manifest` once that is committed.

    Elements are rows (dicts, `beam.Row`, named tuples) or batches (Arrow, data frames, matrices). With `tables`, apply
    it to a dict of PCollections by table name. The output's row order is not defined.

    Each bundle stages its rows in the output folder, and only the files' names are shuffled. With `fit`, or when
    appending, the rows are packed before they are staged. A retried or duplicated bundle never doubles or loses a row.

    Args:
        output: The output's folder or URL, which every worker must be able to reach.
        workers: The least number of units of work to aim for. It does not start any workers.
        **options: The column, fit and output options of a job, such as `id`, `bits`, `fit`, `append` and `max_error`.

    Raises:
        ConfigError: An option is invalid. When it is applied: the output exists and neither `overwrite` nor `append`
            is set, or the input is unbounded. Bad data and failed gates fail the pipeline, and publish nothing.
    """

    def __init__(self, output: str | os.PathLike[str], *, workers: int = 4, **options: Any) -> None:
        super().__init__()
        self._config, self._workers = direct_config(output, options), checked_workers(workers)

    def expand(self, rows: Any) -> beam.PCollection:
        config, tables = self._config, by_table(self._config, rows)
        if not all(isinstance(table, beam.PCollection) for table in tables.values()):
            raise ConfigError("WritePacked takes a PCollection, or with `tables` a dict of them.")
        pipeline, output = next(iter(tables.values())).pipeline, str(config.output)
        _check_pipeline(pipeline, list(tables.values()), output)
        with buckets.using(config.access):
            setups, access = set_up_tables(config, is_new=True), buckets.current()
        # Chosen here, so that a runner that restarts the whole pipeline after the commit finds the job done.
        folder = JobFolder(output, new_job())
        plan, marker = PlanFile(folder.path(folder.plan), folder.job, access), _stop_marker(folder)
        parts = [
            table
            | f"Unwindow[{name}]" >> beam.WindowInto(GlobalWindows())
            | f"Stage[{name}]" >> beam.ParDo(_Stage(config, name, folder, access))
            for name, table in tables.items()
        ] | "Parts" >> beam.Flatten(pipeline=pipeline)
        planned = (
            pipeline
            | "Once" >> beam.Impulse()
            | "Plan" >> beam.FlatMap(_plan, config, folder, access, self._workers, AsList(parts))
        )
        unfitted = range(len(tables)) if any(setup.reused is None for setup in setups.values()) else ()
        statuses = planned | "Pack" >> PackFiles(
            plan, _ASSUMED_UNITS, unfitted, (), True, marker, raises=False, edits=config.append
        )
        return pipeline | "End" >> beam.Impulse() | "Result" >> beam.Map(_result, folder, access, AsList(statuses))


def _check_pipeline(pipeline: beam.Pipeline, tables: list[beam.PCollection], output: str) -> None:
    if not all(table.is_bounded for table in tables):
        raise ConfigError("WritePacked commits once, when all rows are there, so it needs a bounded PCollection.")
    if pipeline.options.view_as(GoogleCloudOptions).template_location:
        raise ConfigError("WritePacked names its job as the graph is built. Use a Flex Template, not a classic one.")
    if "Dataflow" in type(pipeline.runner).__name__ and not files.is_remote(output):
        raise ConfigError(f"Dataflow's workers cannot reach {output}. Give a gs:// or s3:// folder.")


def _stop_marker(folder: JobFolder) -> str:
    return folder.path(folder.name(JobFile.STOP_MARKER, token=folder.job[:6]))


class _Stage(beam.DoFn):
    """Stages a bundle's rows, and emits its parts as JSON when it ends."""

    def __init__(self, config: DirectConfig, table: str, folder: JobFolder, access: buckets.Access) -> None:
        self._config, self._table, self._folder, self._access = config, table, folder, access
        self._stager: Stager | None = None

    def setup(self) -> None:
        with buckets.using(self._access):
            self._setup = set_up_tables(self._config, is_new=False)[self._table]

    def start_bundle(self) -> None:
        self.teardown()
        self._batcher = Batcher(self._setup.roles.ignores)
        self._stager = Stager(self._folder, self._setup, _NAME, is_ordered=False)

    def process(self, element: Any) -> None:
        self._add(element_chunks(self._batcher, "an element", element))

    def _add(self, chunks: Iterator[MemoryChunk]) -> None:
        assert self._stager
        for chunk in chunks:
            with buckets.using(self._access), naming(self._table, self._config):
                self._stager.add([chunk])
            count("rows_staged", chunk.rows)

    def finish_bundle(self) -> Iterator[Any]:
        assert self._stager
        self._add(self._batcher.flush())
        with buckets.using(self._access):
            parts = self._stager.finish()
        yield from (GlobalWindows.windowed_value(part.model_dump_json(exclude_defaults=True)) for part in parts)

    def teardown(self) -> None:
        if self._stager:
            self._stager.abandon()


def _plan(
    _: bytes, config: DirectConfig, folder: JobFolder, access: buckets.Access, workers: int, staged: list[str]
) -> list[bytes]:
    """Plan the job on the staged parts. Outputs one element if there is work to do.

    The first plan counts. After a restart the parts may be others, but each attempt's hold all rows once.
    """
    parts = [StagedPart.model_validate_json(part) for part in sorted(set(staged))]
    sources: dict[str, SourceMaker] = {
        name: partial(StagedSource, _NAME, folder.job, [part for part in parts if part.table == name], is_ordered=False)
        for name in config.table_configs()
    }
    with buckets.using(access):
        if read_stop_marker(_stop_marker(folder)):
            return []
        try:
            return [b""] * isinstance(prepare(config, workers, True, sources=sources, name=folder.job), Job)
        except FeatpackError as error:
            if is_transient(error):
                raise
            result = Result(status=error.exit_status, message=str(error))
            files.write_bytes(_stop_marker(folder), result.model_dump_json().encode())
            return []


def _result(_: bytes, folder: JobFolder, access: buckets.Access, statuses: list[int]) -> Manifest:
    """The side input holds this back until the job has ended."""
    with buckets.using(access):
        remove_staged(folder)
        if failure := read_stop_marker(_stop_marker(folder)):
            raise error_for(failure.status, failure.message)
        return Output(folder.output).manifest
