"""The step before pass 1 under `--fit-rows`: read a sample of each table, and fit it."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from ..quantization.errors import FeatpackError
from ..quantization.statistics.table import Statistics
from ..storage.job.folder import Fitted
from ..storage.job.plan import Plan, SampledPiece
from ..storage.job.sample_fit import read_sample_fit
from ..storage.passes import progress
from ..storage.sources import Batch
from ..storage.table.packing import RowParser, TableCollector, batch_rows, fit_table
from .spill import LazyParts, Spilled, keyed_parts
from .steps import Fault, PlanFile, UnitDoFn, is_transient

# Bounds the rows drawn from a piece that is read whole, since they wait in memory until its end.
_MAX_HELD_VALUES = 2**25


class SampleUnit(UnitDoFn):
    """Emits `((table, part), summary)` for the unit's share of the sample. Bad rows are left for pass 1 to report."""

    def __init__(self, plan: PlanFile, tables: frozenset[int]) -> None:
        super().__init__(plan)
        self._tables = tables

    def work(self, plan: Plan, unit: int) -> Iterator[Any]:
        index, sample = plan.units[unit].table, plan.units[unit].sample
        if index not in self._tables or not sample or read_sample_fit(plan, index):
            return
        spec = plan.tables[index].spec.model_copy(update={"label": None})
        parser, collector = (
            RowParser(spec, skip=True),
            TableCollector(spec, spec.fit_options, plan.folder.spill_folder()),
        )
        for sampled in sample:
            for data in _sampled_rows(plan, index, sampled, spec.fit_schema):
                rows, _ = parser.parse(data)
                if len(rows.data):
                    collector.add(rows)
        yield from keyed_parts(plan.folder, index, collector.result().parts)


def _sampled_rows(plan: Plan, index: int, sampled: SampledPiece, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    table = plan.tables[index]
    width, piece = table.spec.layout.width, table.piece(sampled.span)
    size = batch_rows(width) if sampled.whole else min(batch_rows(width), sampled.rows)
    with closing(table.source.read(piece, schema, size)) as batches:
        readable = (_without_problems(plan, batch) for batch in batches)
        if not sampled.whole:
            yield from _first_rows(readable, sampled.rows)
            return
        count = min(sampled.rows, _MAX_HELD_VALUES // max(width, 1))
        yield from _random_rows(readable, count, np.random.default_rng(sampled.span[:2]))


def _without_problems(plan: Plan, batch: Batch) -> pa.RecordBatch:
    progress.report(plan.job, 1, 0)  # Raises if the job was cancelled.
    bad = [problem.row for problem in batch.problems]
    return batch.data.take(np.delete(np.arange(len(batch.data)), bad)) if bad else batch.data


def _first_rows(batches: Iterable[pa.RecordBatch], count: int) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        yield batch.slice(0, count)
        if (count := count - len(batch)) <= 0:
            return


def _random_rows(
    batches: Iterable[pa.RecordBatch], count: int, random: np.random.Generator
) -> Iterator[pa.RecordBatch]:
    """A uniform sample of `count` rows, however they are divided into batches: those that draw the lowest keys."""
    held: list[tuple[np.ndarray, pa.RecordBatch]] = []
    limit = 1.0

    def trim() -> None:
        nonlocal limit
        keys = np.concatenate([[], *(keys for keys, _ in held)])
        if len(keys) > count:
            limit = np.partition(keys, count)[count]
            for index, (keys, rows) in enumerate(held):
                held[index] = keys[keys < limit], rows.filter(keys < limit)

    for batch in batches:
        keys = random.random(len(batch))
        held.append((keys[keys < limit], batch.filter(keys < limit)))
        if sum(len(keys) for keys, _ in held) > 2 * count:
            trim()
    trim()
    yield from (rows for _, rows in held)


def save_sample_fit(element: tuple[int, Iterable[tuple[str, Spilled]]], plan_file: PlanFile) -> list[Fault]:
    """Fit a table's sample, and save that for pass 1 and for a rerun. Of two attempts, the first to finish counts.

    It returns no faults. All the rows may allow a fit that the sample does not, and if not, pass 1 reports why.
    """
    index, parts = element[0], LazyParts(element[1])
    plan_file.run(lambda plan: _fit(plan, index, parts))
    return []


def _fit(plan: Plan, index: int, parts: LazyParts) -> None:
    folder = plan.folder
    try:
        statistics = Statistics(dict(parts))
        fit = fit_table(plan.tables[index].spec, statistics)
        fitted = Fitted(fit=folder.write_fit(index, fit), sampled_rows=statistics.rows)
        folder.claim(folder.sample_fitted(index), fitted)
    except (FeatpackError, OSError) as error:
        if is_transient(error):
            raise
