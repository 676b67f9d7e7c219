"""Pass 2: pack each unit into a shard. Under `--fit-rows`, pass 1 may have done that already."""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, BinaryIO, cast

import apache_beam as beam
import pyarrow as pa
import xxhash

from ..quantization.errors import BadValueError
from ..quantization.quality.damage import Damage
from ..quantization.scheme import scheme_names
from ..quantization.statistics.table import Statistics
from ..storage.access.shapes import is_regular_without_nulls
from ..storage.base.consecutive import ConsecutiveIds
from ..storage.filesystems import files
from ..storage.job.folder import STAGED_SUFFIX, JobFile, Receipt, new_attempt
from ..storage.job.plan import Plan
from ..storage.output.gigl import shard_columns
from ..storage.output.manifest import Shard
from ..storage.output.shards import Stamp, shard_format
from ..storage.table.fit import Fit
from ..storage.table.packing import TableCollector, TableMeter, damage_parts
from . import progress
from .spill import keyed_parts
from .steps import COUNTS, UnitDoFn, UnitReader, count


class WriteUnit(UnitDoFn):
    """Emits `((table, part), summary)`, and the unit's `Receipt` as JSON. A unit that has a receipt is not redone."""

    def work(self, plan: Plan, unit: int) -> Iterator[Any]:
        index = plan.units[unit].table
        fitted = plan.folder.read_fitted(index)
        fit = plan.folder.read_fit(fitted.fit)
        if fitted.sampled_rows is None:
            receipt, statistics = pack_unit(plan, unit, fit, gather=fitted.summaries is None)
            count_clipped(statistics)
            # A sample's fit that was turned down may have had the same id, and its units hold all statistics.
            parts = statistics.parts if fitted.summaries is None else damage_parts(statistics)
            yield from keyed_parts(plan.folder, index, parts)
        elif finished := _finished(plan, unit, fit):  # Pass 1 has packed it, and has merged its errors.
            receipt = finished
            progress.report(plan.job, 2, plan.units[unit].weight)
        else:
            receipt, _ = pack_unit(plan, unit, fit)
        count("rows_read", receipt.read)
        count("rows_written", receipt.shard.rows)
        count("rows_rejected", receipt.rejected)
        count("bytes_written", receipt.shard.bytes)
        yield beam.pvalue.TaggedOutput(COUNTS, receipt.model_dump_json())


def count_clipped(statistics: Statistics) -> None:
    """Add the values that these statistics show as clipped to the job's counter."""
    count("values_clipped", int(cast(Damage, statistics.parts["damage"]).clipped.sum()))


def pack_unit(
    plan: Plan, unit: int, fit: Fit, *, gather: bool = False, sample: bool = False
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


class _HashingSink(io.RawIOBase):
    def __init__(self, sink: BinaryIO) -> None:
        self._sink, self.hasher, self.size = sink, xxhash.xxh3_64(), 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.hasher.update(data)
        self._sink.write(data)
        self.size += memoryview(data).nbytes
        return memoryview(data).nbytes

    def tell(self) -> int:
        return self.size


def _pack(plan: Plan, unit: int, fit: Fit, gather: bool, sample: bool) -> tuple[Receipt, Statistics]:
    index, folder, system = plan.units[unit].table, plan.folder, files.filesystem(plan.output)
    table = plan.tables[index]
    spec, kind = table.spec, shard_format(table.format)
    columns, meter = shard_columns(spec, fit, table.format), TableMeter(fit)
    collector = (
        TableCollector(spec, spec.fit_options if fit.codec.scheme in scheme_names() else None) if gather else None
    )
    name_of = partial(folder.name, table=index, unit=unit, attempt=new_attempt())
    path = name_of(JobFile.SHARD, suffix=STAGED_SUFFIX if kind.published else kind.suffix)
    rejects, stamp = name_of(JobFile.UNIT_REJECTS), Stamp(fit.fit_id, f"{plan.job}/{unit}")
    extras = [name for name in spec.passed if name not in (spec.id, spec.label)]
    if spec.edges:
        extras = [name for name in extras if name not in (spec.edges.src, spec.edges.dst)]
    written = passed_bytes = arrow_bytes = 0
    ids, null_columns = ConsecutiveIds(), set[str]()
    watched = [name for name in spec.passed if is_regular_without_nulls(columns.schema.field(name).type)]
    with ExitStack() as stack:
        reject_sinks: list[BinaryIO] = []

        def reject(place: Callable[[], str], problem: BadValueError, row: pa.RecordBatch) -> None:
            if not reject_sinks:
                reject_sinks.append(stack.enter_context(system.create(folder.path(rejects))))
            values = {name: _as_json(column[0]) for name, column in zip(row.schema.names, row.columns, strict=True)}
            entry = {"place": place(), "column": problem.column, "reason": problem.problem, "values": values}
            reject_sinks[0].write(json.dumps(entry).encode() + b"\n")

        reader, sink = (
            UnitReader(plan, unit, fit, reject, sample),
            _HashingSink(stack.enter_context(system.create(folder.path(path)))),
        )
        with kind.writer(cast(BinaryIO, sink), columns.written_schema, stamp) as writer:
            for rows in reader:
                batch = columns.batch(rows)
                writer.write_batch(batch)
                written, passed_bytes = written + len(batch), passed_bytes + batch.select(extras).nbytes
                arrow_bytes += batch.nbytes
                if spec.id:
                    ids.add(batch.column(spec.id))
                null_columns.update(name for name in watched if batch.column(name).null_count)
                meter.add(rows)
                if collector:
                    collector.add(rows)
    receipt = Receipt(
        unit=unit,
        read=reader.read,
        rejected=reader.rejected,
        empty_rows=reader.empty_rows,
        passed_bytes=passed_bytes,
        null_columns=sorted(null_columns),
        shard=Shard(
            path=path,
            rows=written,
            bytes=sink.size,
            checksum=sink.hasher.hexdigest(),
            tag=stamp.tag,
            arrow_bytes=arrow_bytes,
            first_id=ids.first,
        ),
        rejects=rejects if reader.rejected else None,
        summaries=name_of(JobFile.UNIT_SUMMARIES),
    )
    return receipt, Statistics({**(collector.result().parts if collector else {}), **meter.result()})


def _as_json(value: pa.Scalar) -> Any:
    """A rejected row's value in strict JSON: what JSON has no type for, NaN included, becomes text."""
    try:
        plain = value.as_py()
    except (ValueError, OverflowError):  # Such as a timestamp finer than Python's.
        return str(value.cast(pa.string()))
    return json.loads(json.dumps(plain, default=str), parse_constant=str)
