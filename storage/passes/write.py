"""Pass 2: pack each unit into a shard. Under `--fit-rows`, pass 1 may have done that already."""

from collections.abc import Callable

from ...quantization.quality.damage import Damage
from ...quantization.scheme import scheme_names
from ...quantization.statistics.summary import Summary
from ...quantization.statistics.table import Statistics
from ..filesystems import files
from ..job.folder import JobFile, Receipt
from ..job.plan import Plan
from ..sources.chunks.staged import StagedSource
from ..table.fit import Fit
from ..table.packing import Rows, TableCollector, TableMeter, damage_parts
from ..table.roles import TableSpec
from . import progress
from .join import join_packed
from .reading import UnitReader
from .shard_writer import ShardWriter

Count = Callable[[str, int], None]
"""Adds to the counter of a name."""


def count_nothing(name: str, amount: int) -> None:
    """The `Count` of a job that keeps no counters."""


def write_unit(plan: Plan, unit: int, count: Count = count_nothing) -> tuple[Receipt, dict[str, Summary]]:
    """A unit's receipt, and the summaries that the commit needs of it. A unit that has a receipt is not redone."""
    fitted = plan.folder.read_fitted(plan.units[unit].table)
    fit, parts = plan.folder.read_fit(fitted.fit), dict[str, Summary]()
    if fitted.sampled_rows is None:
        receipt, statistics = pack_unit(plan, unit, fit, gather=fitted.summaries is None, count=count)
        count_clipped(statistics, count)
        # A sample's fit that was turned down may have had the same id, and its units hold all statistics.
        parts = statistics.parts if fitted.summaries is None else damage_parts(statistics)
    elif finished := _finished(plan, unit, fit):  # Pass 1 has packed it, and has merged its errors.
        receipt = finished
        progress.report(plan.job, 2, plan.units[unit].weight)
    else:
        receipt, _ = pack_unit(plan, unit, fit, count=count)
    count("rows_read", receipt.read)
    count("rows_written", receipt.shard.rows)
    count("rows_rejected", receipt.rejected)
    count("bytes_written", receipt.shard.bytes)
    return receipt, parts


def count_clipped(statistics: Statistics, count: Count) -> None:
    """Add the values that these statistics show as clipped to the job's counter."""
    if isinstance(damage := statistics.parts.get("damage"), Damage):
        count("values_clipped", int(damage.clipped.sum()))


def pack_unit(
    plan: Plan, unit: int, fit: Fit, *, gather: bool = False, sample: bool = False, count: Count = count_nothing
) -> tuple[Receipt, Statistics]:
    """Write a unit's shard and receipt, unless an earlier attempt has. The statistics hold the measured errors.

    With `gather`, they also hold all that pass 1 gathers. For `sample`, see `UnitReader`.
    """
    folder = plan.folder
    if (receipt := _finished(plan, unit, fit)) and files.filesystem(plan.output).stat(folder.path(receipt.summaries)):
        statistics = folder.read_statistics(receipt.summaries)
        if "rows" in statistics.parts or not gather:
            count("units_resumed", 1)
            progress.report(plan.job, 1 if sample else 2, plan.units[unit].weight)
            return receipt, statistics
    source = plan.tables[plan.units[unit].table].source
    if isinstance(source, StagedSource) and source.fit_ids != {None}:
        receipt, statistics = join_packed(plan, unit, fit, source)
    else:
        receipt, statistics = _pack(plan, unit, fit, gather, sample)
    folder.write_statistics(receipt.summaries, statistics)
    folder.write(_receipt_name(plan, unit, fit), receipt.model_dump_json().encode())
    return receipt, statistics


def _receipt_name(plan: Plan, unit: int, fit: Fit) -> str:
    return plan.folder.name(JobFile.RECEIPT, table=plan.units[unit].table, unit=unit, fit_id=fit.fit_id)


def _finished(plan: Plan, unit: int, fit: Fit) -> Receipt | None:
    """An earlier attempt's receipt, if its shard and rejects are still there."""
    folder, system = plan.folder, files.filesystem(plan.output)
    if (content := folder.read(_receipt_name(plan, unit, fit))) is None:
        return None
    receipt = Receipt.model_validate_json(content)
    shard = system.stat(folder.path(receipt.shard.path))
    if shard is None or shard.size != receipt.shard.bytes:
        return None
    if receipt.rejects and not system.stat(folder.path(receipt.rejects)):
        return None
    return receipt


class PackedStatistics:
    """Measures the errors of packed rows. With `gather`, it also gathers all that pass 1 would have."""

    def __init__(self, spec: TableSpec, fit: Fit, gather: bool, spill_folder: str | None = None) -> None:
        options = spec.fit_options if fit.codec.scheme in scheme_names() else None
        self._meter = TableMeter(fit)
        self._collector = TableCollector(spec, options, spill_folder) if gather else None

    def add(self, rows: Rows) -> None:
        """Take rows that were parsed with the fit."""
        self._meter.add(rows)
        if self._collector:
            self._collector.add(rows)

    def result(self) -> Statistics:
        """The statistics of all rows added."""
        return Statistics({**(self._collector.result().parts if self._collector else {}), **self._meter.result()})


def _pack(plan: Plan, unit: int, fit: Fit, gather: bool, sample: bool) -> tuple[Receipt, Statistics]:
    statistics = PackedStatistics(plan.tables[plan.units[unit].table].spec, fit, gather, plan.folder.spill_folder())
    with ShardWriter(plan, unit, fit) as shard:
        reader = UnitReader(plan, unit, fit, shard.rejects.add, sample)
        for rows in reader:
            shard.write(shard.columns.batch(rows))
            statistics.add(rows)
    return shard.receipt(reader.read, reader.rejected, reader.empty_rows), statistics.result()
