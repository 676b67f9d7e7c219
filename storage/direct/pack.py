"""`pack`: a job on rows in memory, in this process and without Beam."""

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ...quantization.errors import ConfigError
from ...quantization.statistics.summary import Summary, merge_parts
from ..editing.decide import decide
from ..editing.job_context import close_context, job_context
from ..editing.rewrite import rewrite_shard
from ..editing.search import search_shard
from ..editing.steps import begin, finish
from ..filesystems.buckets import using
from ..job.commit import commit
from ..job.folder import JobFolder
from ..job.plan import Plan
from ..output.folder import Output
from ..output.manifest import Manifest
from ..passes import progress
from ..passes.scan import save_fit, scan_unit
from ..passes.write import write_unit
from ..planning.appending import SourceMaker
from ..planning.job import Job
from ..planning.prepare import prepare
from ..planning.setup import TableSetup, naming, set_up_tables
from ..sources.chunks.content_hash import content_hash
from ..sources.chunks.convert import (
    Batcher,
    MemoryChunk,
    columns_chunk,
    element_chunks,
    is_column,
    is_stream,
    not_rows,
    stream_items,
    table_chunk,
)
from ..sources.chunks.memory import MemorySource
from ..sources.chunks.rows import row_fields
from ..sources.chunks.staged import StagedSource
from .options import by_table, checked_workers, direct_config
from .staging import Stager, new_job, remove_staged

_NAME = "the data"
_Unit = TypeVar("_Unit")
_Result = TypeVar("_Result")


def pack(data: Any, output: str | os.PathLike[str], *, workers: int | None = None, **options: Any) -> Manifest:
    """Fit and pack rows that are in memory, and commit a normal output. The rows keep their order.

    The fit and the packed bytes are those that `featpack run` gives for the same rows. Repeating a call with the same
    table changes nothing, even with `append`. An iterator's rows are always new. Skipped rows and absent columns are
    reported through `warnings`.

    Args:
        data: A NumPy array or torch tensor `[rows, features]`, a pandas or Polars frame, an Arrow table, a Hugging Face
            data set, a dict of columns, or a list of row dicts. Or an iterable of such batches or of rows, which is
            read once, in bounded memory. With `tables`, a dict of these by table name.
        output: The output's folder or URL.
        workers: The number of threads. By default one for each core.
        **options: The column, fit and output options of a job, such as `id`, `bits`, `fit`, `append` and `max_error`.

    Returns:
        The output's manifest.

    Raises:
        ConfigError: An option is invalid, or the output exists and neither `overwrite` nor `append` is set.
        DataError: The data is of an unknown type, or has a bad value.
        GateError: A feature exceeds `max_error` or `max_clipped`.
    """
    config = direct_config(output, options)
    workers, tables = (
        checked_workers(len(os.sched_getaffinity(0)) if workers is None else workers),
        by_table(config, data),
    )
    with using(config.access):
        setups = set_up_tables(config, is_new=False)
        whole = {
            name: None if is_stream(rows) else table_chunk(_NAME, rows, setups[name].roles.ignores)
            for name, rows in tables.items()
        }
        streamed = [name for name, rows in tables.items() if whole[name] is None and not isinstance(rows, list | tuple)]
        folder = JobFolder(str(config.output), new_job())
        if streamed:  # Before the rows are used up.
            set_up_tables(config, is_new=True)
        try:
            sources: dict[str, SourceMaker] = {}
            for name, rows in tables.items():
                with naming(name, config):
                    if name in streamed:
                        sources[name] = _stage(folder, setups[name], rows)
                        continue
                    chunks = [chunk] if (chunk := whole[name]) else list(_chunks(rows, setups[name], is_list=True))
                    token = folder.job if config.allow_duplicates else content_hash(chunks)
                    sources[name] = partial(MemorySource, _NAME, token, chunks)
            job = prepare(config, workers, True, sources=sources, name=folder.job if streamed else None)
            if not isinstance(job, Job):
                return job
            manifest = _run(job, workers)
        except BaseException:
            if streamed:
                remove_staged(folder)
            raise
        for message in _input_warnings(job.plan):
            warnings.warn(message, stacklevel=2)
        return manifest


def _input_warnings(plan: Plan) -> Iterator[str]:
    """The job's warnings that rows or columns did not arrive as they were given."""
    for table in Output(plan.output).tables():
        for run in (run for run in table.entry.runs if run.plan == plan.folder.plan):
            found = table.read_quality(run).warnings
            yield from (each.message for each in found if each.kind in ("input", "padding", "rejected", "replaced"))


def _stage(folder: JobFolder, setup: TableSetup, data: Any) -> SourceMaker:
    if isinstance(data, str | bytes | os.PathLike):
        raise ConfigError(
            "pack takes rows in memory. For files and tables, use `featpack run` or featpack.pipeline.run."
        )
    if not (isinstance(data, Iterable) or is_stream(data)):
        raise not_rows(_NAME, data)
    stager = Stager(folder, setup, _NAME, is_ordered=True)
    try:
        stager.add(_chunks(stream_items(data), setup, is_list=False))
        return partial(StagedSource, _NAME, folder.job, stager.finish(), is_ordered=True)
    finally:
        stager.abandon()


def _chunks(items: Iterable[Any], setup: TableSetup, is_list: bool) -> Iterator[MemoryChunk]:
    batcher = Batcher(setup.roles.ignores)
    for index, item in enumerate(items):
        path, fields = f"item {index:,} of {_NAME}", row_fields(item)
        if fields is not None and _holds_columns(path, fields, setup, is_list):
            yield from batcher.add_chunk(columns_chunk(path, fields, batcher.ignores))
        else:
            yield from element_chunks(batcher, path, item)
    yield from batcher.flush()


def _holds_columns(path: str, fields: Mapping[Any, Any], setup: TableSetup, is_list: bool) -> bool:
    """Whether a dict is a batch of columns rather than a row. A row of vectors alone can look just like one."""
    for name in (setup.config.id, setup.config.src):
        if name in fields:
            return is_column(fields[name])  # An id is never a vector.
    for column in setup.reused.fit.layout.columns if setup.reused else ():
        if column.name in fields and (column.width > 1 or not column.vector):
            if not (is_column(values := fields[column.name]) and len(values)):
                return False
            return not column.vector or (is_column(values[0]) and math.prod(np.shape(values[0])) == column.width)
    is_regular = all(map(is_column, fields.values())) and len(set(map(len, fields.values()))) == 1
    has_matrix = _has_matrix(fields)
    if is_regular and has_matrix != is_list:  # A list usually holds rows, and an iterator batches.
        return has_matrix
    if not (is_regular or has_matrix):
        return False
    if is_regular:
        doubt = "a dict of sequences of one length, which could be a batch of columns or one row of vectors"
    else:
        doubt = "a dict with a matrix, which could be one row, or a batch whose other values lack one for each row"
    raise ConfigError(f"{path} is {doubt}. Name its id, or give a batch as an Arrow table and a row as [row].")


def _has_matrix(fields: Mapping[Any, Any]) -> bool:
    nested = filter(None, map(row_fields, fields.values()))
    return any(getattr(value, "ndim", 1) > 1 for value in fields.values()) or any(map(_has_matrix, nested))


def _run(job: Job, workers: int) -> Manifest:
    plan = job.plan
    with progress.listening(plan.job, None):
        for index in job.unfitted:
            units = [number for number, unit in enumerate(plan.units) if unit.table == index]
            counts, summaries = [], dict[str, Summary]()
            for counted, scanned in _each_unit(scan_unit, plan, units, workers):
                counts.append(counted)
                summaries = merge_parts(summaries, scanned.parts)
            save_fit(plan, index, summaries, counts)
        receipts, merged = [], defaultdict[int, dict[str, Summary]](dict)
        for receipt, parts in _each_unit(write_unit, plan, list(range(len(plan.units))), workers):
            index = plan.units[receipt.unit].table
            receipts.append(receipt)
            merged[index] = merge_parts(merged[index], parts)
        if not plan.edit:
            return commit(plan, receipts, merged)
        try:
            context = job_context(plan, [receipt.model_dump_json() for receipt in receipts])
            searches = _each_unit(lambda _, search: search_shard(context, search), plan, begin(plan, context), workers)
            decision = decide(context, searches)
            rewritten = _each_unit(lambda _, each: rewrite_shard(plan, context, each), plan, decision.rewrites, workers)
            return commit(plan, receipts, merged, finish(plan, context, decision, rewritten))
        finally:
            close_context(plan)


def _each_unit(
    step: Callable[[Plan, _Unit], _Result], plan: Plan, units: list[_Unit], workers: int
) -> Iterator[_Result]:
    """Results and the first error come in order."""

    def work(unit: _Unit) -> _Result:
        with progress.working(plan.job):
            return step(plan, unit)

    pool = ThreadPoolExecutor(workers)
    try:
        yield from pool.map(work, units)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
