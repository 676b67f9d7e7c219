"""Pass 1 as Beam steps: gather each unit's statistics, and fit each table from their merge."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam

from ..quantization.errors import FeatpackError
from ..storage.job.plan import Plan
from ..storage.passes.scan import UnitCounts, save_fit, scan_unit
from .spill import LazyParts, Spilled, keyed_parts
from .steps import COUNTS, Fault, PlanFile, UnitDoFn, count


class ScanUnit(UnitDoFn):
    """Emits `((table, part), summary)`, and a `UnitCounts`. Units of a table that already has its fit are skipped."""

    def __init__(self, plan: PlanFile, tables: frozenset[int], sampled: frozenset[int]) -> None:
        super().__init__(plan)
        self._tables, self._sampled = tables, sampled

    def work(self, plan: Plan, unit: int) -> Iterator[Any]:
        index = plan.units[unit].table
        if index not in self._tables or plan.tables[index].reuses_fit:
            return
        counted, statistics = scan_unit(plan, unit, index in self._sampled, count)
        count("rows_counted", counted.read)
        yield beam.pvalue.TaggedOutput(COUNTS, counted)
        yield from keyed_parts(plan.folder, index, statistics.parts)


def fit_scanned(
    element: tuple[int, Iterable[tuple[str, Spilled]]],
    plan_file: PlanFile,
    counts: Iterable[UnitCounts],
    faults: Iterable[Fault],
) -> Iterator[Fault]:
    """Fit a table and save it, unless pass 1 had faults."""
    if any(True for _ in faults):
        return
    index, parts, all_counts = element[0], LazyParts(element[1]), sorted(counts)
    yield from plan_file.run(lambda plan: _fit(plan, index, parts, all_counts))


def _fit(plan: Plan, index: int, parts: LazyParts, all_counts: list[UnitCounts]) -> list[Fault]:
    counts = [counted for counted in all_counts if plan.units[counted.unit].table == index]
    try:
        save_fit(plan, index, parts, counts, count)
    except (FeatpackError, OSError) as error:
        return [Fault.of(error, counts[0].unit)]
    return []
