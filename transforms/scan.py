"""Pass 1: gather each unit's statistics, and fit each table from their merge.

Under `--fit-rows` it also packs the rows, with the fit of a sample. If that proves nearly as good as the fit of all
rows, it becomes the table's, and pass 2 has nothing left to read.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from typing import Any, NamedTuple

import apache_beam as beam

from ..quantization.errors import BadValueError, FeatpackError
from ..quantization.statistics.table import Statistics
from ..storage.base.batches import bad_value_message
from ..storage.job.commit import check_bad_share, no_rows
from ..storage.job.entry import first_reject_message
from ..storage.job.folder import Fitted, JobFile
from ..storage.job.plan import Plan
from ..storage.job.sample_fit import read_sample_fit, shortfall
from ..storage.table.fit import Fit
from ..storage.table.packing import TableCollector, UnseenValueError, fit_table, without_damage
from .spill import LazyParts, Spilled, keyed_parts
from .steps import COUNTS, Fault, PlanFile, UnitDoFn, UnitReader, count
from .write import count_clipped, pack_unit


class UnitCounts(NamedTuple):
    """The rows that pass 1 read, rejected and skipped as empty in one unit."""

    unit: int
    read: int
    rejected: int
    first_rejected: str
    empty_rows: dict[str, int]
    unseen: str = ""
    """Why the fit of the sample could not pack the unit."""


class ScanUnit(UnitDoFn):
    """Emits `((table, part), summary)`, and a `UnitCounts`. Units of a table that already has its fit are skipped."""

    def __init__(self, plan: PlanFile, tables: frozenset[int], sampled: frozenset[int]) -> None:
        super().__init__(plan)
        self._tables, self._sampled = tables, sampled

    def work(self, plan: Plan, unit: int) -> Iterator[Any]:
        index = plan.units[unit].table
        if index not in self._tables:
            return
        sampled = read_sample_fit(plan, index) if index in self._sampled else None
        counted, statistics = _scan_and_pack(plan, unit, sampled) if sampled else _scan(plan, unit)
        count("rows_counted", counted.read)
        yield beam.pvalue.TaggedOutput(COUNTS, counted)
        yield from keyed_parts(plan.folder, index, statistics.parts)


def _scan(plan: Plan, unit: int) -> tuple[UnitCounts, Statistics]:
    table = plan.tables[plan.units[unit].table]
    examples: list[str] = []

    def reject(place: Callable[[], str], problem: BadValueError, _: object) -> None:
        if not examples:
            examples.append(bad_value_message(place(), problem))

    collector = TableCollector(table.spec, table.collect or table.spec.fit_options)
    reader = UnitReader(plan, unit, None, reject)
    for rows in reader:
        collector.add(rows)
    counted = UnitCounts(unit, reader.read, reader.rejected, "".join(examples), dict(reader.empty_rows))
    return counted, collector.result()


def _scan_and_pack(plan: Plan, unit: int, sampled: Fitted) -> tuple[UnitCounts, Statistics]:
    try:
        receipt, statistics = pack_unit(plan, unit, plan.folder.read_fit(sampled.fit), gather=True, sample=True)
    except UnseenValueError as error:
        unseen = str(error)
    else:
        example = first_reject_message(plan.folder.path(receipt.rejects)) if receipt.rejects else ""
        return UnitCounts(unit, receipt.read, receipt.rejected, example, receipt.empty_rows), statistics
    counted, statistics = _scan(plan, unit)
    return counted._replace(unseen=unseen), statistics


def save_fit(
    element: tuple[int, Iterable[tuple[str, Spilled]]],
    plan_file: PlanFile,
    counts: Iterable[UnitCounts],
    faults: Iterable[Fault],
) -> Iterator[Fault]:
    """Fit a table and save it for pass 2 and for a rerun. Of two attempts, the first to finish counts."""
    if any(True for _ in faults):
        return
    index, parts, all_counts = element[0], LazyParts(element[1]), sorted(counts)
    yield from plan_file.run(lambda plan: _fit(plan, index, parts, all_counts))


def _fit(plan: Plan, index: int, parts: LazyParts, all_counts: list[UnitCounts]) -> list[Fault]:
    table, folder = plan.tables[index], plan.folder
    counts = [counted for counted in all_counts if plan.units[counted.unit].table == index]
    try:
        read = sum(counted.read for counted in counts)
        if not read:
            raise no_rows(table.source)
        rejected = sum(counted.rejected for counted in counts)
        check_bad_share(table, rejected, read, next((c.first_rejected for c in counts if c.rejected), ""))
        statistics = Statistics(dict(parts))
        if statistics.rows + rejected != read:
            raise FeatpackError(f"pass 1 read {read:,} rows, but its statistics cover {statistics.rows + rejected:,}.")
        empty_rows = Counter[str]()
        for counted in counts:
            empty_rows.update(counted.empty_rows)
        fit, sampled_rows, notes = _choose_fit(plan, index, statistics, counts)
        if sampled_rows is None:
            statistics = without_damage(statistics)
        else:
            count_clipped(statistics)
        fitted = Fitted(
            fit=folder.write_fit(index, fit),
            sampled_rows=sampled_rows,
            notes=notes,
            summaries=folder.name(JobFile.PASS_1_SUMMARIES, table=index),
            counted={counted.unit: counted.read for counted in counts},
            empty_rows=empty_rows,
        )
        folder.write_statistics(str(fitted.summaries), statistics)
        folder.claim(folder.fitted(index), fitted)
    except (FeatpackError, OSError) as error:
        return [Fault.of(error, counts[0].unit)]
    return []


def _choose_fit(
    plan: Plan, index: int, statistics: Statistics, counts: list[UnitCounts]
) -> tuple[Fit, int | None, list[str]]:
    """The table's fit, the number of rows in the sample if it is the sample's, and warnings for the user."""
    table = plan.tables[index]
    full = fit_table(table.spec, statistics)
    if not any(unit.sample for unit in plan.units if unit.table == index):
        return full, None, []
    reason = next((counted.unseen for counted in counts if counted.unseen), "")
    if (sampled := read_sample_fit(plan, index)) is None:
        reason = "could not be made"
    elif not reason:
        fit = copy(plan.folder.read_fit(sampled.fit))
        fit.means, fit.profiles = full.means, fit.profiles_of(statistics)
        if not (reason := shortfall(table, fit, full, statistics)):
            return fit, sampled.sampled_rows, []
    return full, None, [f"--fit-rows saved no time: the sample's fit {reason}. All rows were fitted and then packed."]
