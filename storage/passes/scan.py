"""Pass 1: gather each unit's statistics, and fit each table from their merge.

Under `--fit-rows` it also packs the rows, with the fit of a sample. If that proves nearly as good as the fit of all
rows, it becomes the table's, and pass 2 has nothing left to read.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from copy import copy
from typing import NamedTuple

from ...quantization.errors import BadValueError, FeatpackError
from ...quantization.statistics.summary import Summary
from ...quantization.statistics.table import Statistics
from ..base.batches import bad_value_message
from ..job.commit import check_bad_share, no_rows
from ..job.entry import first_reject_message
from ..job.folder import Fitted, JobFile
from ..job.plan import Plan
from ..job.sample_fit import read_sample_fit, shortfall
from ..table.categorical import value_counts, with_top_counts
from ..table.fit import Fit
from ..table.packing import TableCollector, UnseenValueError, fit_table, without_damage
from .reading import UnitReader
from .write import Count, count_clipped, count_nothing, pack_unit


class UnitCounts(NamedTuple):
    """The rows that pass 1 read, rejected and skipped as empty in one unit."""

    unit: int
    read: int
    rejected: int
    first_rejected: str
    empty_rows: dict[str, int]
    unseen: str = ""
    """Why the fit of the sample could not pack the unit."""


def scan_unit(
    plan: Plan, unit: int, is_sampled: bool = False, count: Count = count_nothing
) -> tuple[UnitCounts, Statistics]:
    """Gather a unit's statistics. If its table `is_sampled` and the sample has a fit, pack the rows too."""
    sampled = read_sample_fit(plan, plan.units[unit].table) if is_sampled else None
    return _scan_and_pack(plan, unit, sampled, count) if sampled else _scan(plan, unit)


def _scan(plan: Plan, unit: int) -> tuple[UnitCounts, Statistics]:
    table = plan.tables[plan.units[unit].table]
    examples: list[str] = []

    def reject(place: Callable[[], str], problem: BadValueError, _: object) -> None:
        if not examples:
            examples.append(bad_value_message(place(), problem))

    collector = TableCollector(table.spec, table.collect or table.spec.fit_options, plan.folder.spill_folder())
    reader = UnitReader(plan, unit, None, reject)
    for rows in reader:
        collector.add(rows)
    counted = UnitCounts(unit, reader.read, reader.rejected, "".join(examples), dict(reader.empty_rows))
    return counted, collector.result()


def _scan_and_pack(plan: Plan, unit: int, sampled: Fitted, count: Count) -> tuple[UnitCounts, Statistics]:
    try:
        fit = plan.folder.read_fit(sampled.fit)
        receipt, statistics = pack_unit(plan, unit, fit, gather=True, sample=True, count=count)
    except UnseenValueError as error:
        unseen = str(error)
    else:
        example = first_reject_message(plan.folder.path(receipt.rejects)) if receipt.rejects else ""
        return UnitCounts(unit, receipt.read, receipt.rejected, example, receipt.empty_rows), statistics
    counted, statistics = _scan(plan, unit)
    return counted._replace(unseen=unseen), statistics


def save_fit(
    plan: Plan, index: int, parts: Mapping[str, Summary], counts: list[UnitCounts], count: Count = count_nothing
) -> None:
    """Fit a table from its merged summaries, and save that for pass 2 and for a rerun.

    `counts` are those of its units, in order. Of two attempts, the first to finish counts.
    """
    table, folder = plan.tables[index], plan.folder
    read = sum(counted.read for counted in counts)
    if not read:
        raise no_rows(table.source)
    rejected = sum(counted.rejected for counted in counts)
    check_bad_share(table, rejected, read, next((c.first_rejected for c in counts if c.rejected), ""))
    statistics = with_top_counts(Statistics(dict(parts)), table.spec.categorical)
    if statistics.rows + rejected != read:
        raise FeatpackError(f"pass 1 read {read:,} rows, but its statistics cover {statistics.rows + rejected:,}.")
    empty_rows = Counter[str]()
    for counted in counts:
        empty_rows.update(counted.empty_rows)
    fit, sampled_rows, notes = _choose_fit(plan, index, statistics, counts)
    if sampled_rows is None:
        statistics = without_damage(statistics)
    else:
        count_clipped(statistics, count)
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
        fit.vocabularies = {
            name: vocabulary.recounted(value_counts(statistics, column))
            for column, (name, vocabulary) in enumerate(fit.vocabularies.items())
        }
        if not (reason := shortfall(table, fit, full, statistics)):
            return fit, sampled.sampled_rows, []
    return full, None, [f"--fit-rows saved no time: the sample's fit {reason}. All rows were fitted and then packed."]
