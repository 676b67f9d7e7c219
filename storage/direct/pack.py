"""`pack`: a job on rows in memory, in this process and without Beam."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ...quantization.errors import ConfigError
from ...quantization.statistics.summary import Summary, merge_parts
from ..filesystems.buckets import using
from ..job.commit import commit
from ..job.folder import JobFolder
from ..job.plan import Plan
from ..output.manifest import Manifest
from ..passes import progress
from ..passes.scan import save_fit, scan_unit
from ..passes.write import write_unit
from ..planning.prepare import Job, SourceMaker, prepare
from ..planning.setup import TableSetup, naming, set_up_tables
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
from ..sources.chunks.memory import MemorySource, content_hash
from ..sources.chunks.rows import row_fields
from ..sources.chunks.staged import StagedSource
from .options import by_table, checked_workers, direct_config
from .staging import Stager, new_job, remove_staged

_NAME = "the data"
_Result = TypeVar("_Result")


def pack(data: Any, output: str | os.PathLike[str], *, workers: int | None = None, **options: Any) -> Manifest:
    """Fit and pack rows that are in memory, and commit a normal output. The rows keep their order.

    The fit and the packed bytes are those that `featpack run` gives for the same rows. Repeating a call with the same
    table changes nothing, even with `append`. An iterator's rows are always new.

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
        whole = {name: None if is_stream(rows) else table_chunk(_NAME, rows) for name, rows in tables.items()}
        streamed = [name for name, rows in tables.items() if whole[name] is None and not isinstance(rows, list | tuple)]
        folder = JobFolder(str(config.output), new_job())
        setups = set_up_tables(config, is_new=bool(streamed))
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
            return _run(job, workers) if isinstance(job, Job) else job
        except BaseException:
            if streamed:
                remove_staged(folder)
            raise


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
    batcher = Batcher()
    for index, item in enumerate(items):
        path, fields = f"item {index:,} of {_NAME}", row_fields(item)
        if fields is not None and _holds_columns(path, fields, setup, is_list):
            yield from batcher.add_chunk(columns_chunk(path, fields))
        else:
            yield from element_chunks(batcher, path, item)
    yield from batcher.flush()


def _holds_columns(path: str, fields: Mapping[Any, Any], setup: TableSetup, is_list: bool) -> bool:
    """Whether a dict is a batch of columns rather than a row. A row of vectors alone can look just like one."""
    if not fields or not all(map(is_column, fields.values())) or len(set(map(len, fields.values()))) > 1:
        return False
    if any(name in fields for name in (setup.config.id, setup.config.src)):  # An id is never a vector.
        return True
    for column in setup.reused.fit.layout.columns if setup.reused else ():
        if len(values := fields.get(column.name, ())) and (column.width > 1 or not column.vector):
            return not column.vector or (is_column(values[0]) and math.prod(np.shape(values[0])) == column.width)
    has_matrix = any(getattr(values, "ndim", 1) > 1 for values in fields.values())
    if has_matrix != is_list:  # A list usually holds rows, and an iterator batches.
        return has_matrix
    raise ConfigError(
        f"{path} is a dict of sequences of one length, which could be a batch of columns or one row of vectors. "
        "Name its id, or give a batch as an Arrow table and a row as [row]."
    )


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
        return commit(plan, receipts, merged)


def _each_unit(step: Callable[[Plan, int], _Result], plan: Plan, units: list[int], workers: int) -> Iterator[_Result]:
    """Results and the first error come in order."""

    def work(unit: int) -> _Result:
        with progress.working(plan.job):
            return step(plan, unit)

    pool = ThreadPoolExecutor(workers)
    try:
        yield from pool.map(work, units)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
