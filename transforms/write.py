"""Pass 2: pack each unit into a shard."""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, BinaryIO, cast

import apache_beam as beam
import pyarrow as pa
import xxhash

from ..quantization.base.serialization import from_bytes
from ..quantization.errors import BadValueError
from ..quantization.quality.damage import Damage
from ..quantization.scheme import scheme_names
from ..quantization.statistics.table import Statistics
from ..storage.base.consecutive import ConsecutiveIds
from ..storage.filesystems import files
from ..storage.job.folder import STAGED_SUFFIX, JobFile, Receipt, new_attempt
from ..storage.job.plan import Plan
from ..storage.output.gigl import shard_columns
from ..storage.output.manifest import Shard
from ..storage.output.shards import Stamp, shard_format
from ..storage.table.fit import Fit
from ..storage.table.packing import TableCollector, TableMeter
from . import progress
from .steps import COUNTS, UnitDoFn, UnitReader, count


class WriteUnit(UnitDoFn):
    """Emits `((table, part), summary)`, and the unit's `Receipt` as JSON. A unit that has a receipt is not redone."""

    def work(self, plan: Plan, unit: int) -> Iterator[Any]:
        index, folder = plan.units[unit].table, plan.folder
        fitted = folder.read_fitted(index)
        fit = folder.read_fit(fitted.fit)
        path = folder.name(JobFile.RECEIPT, table=index, unit=unit, fit_id=fit.fit_id)
        if finished := _finished(plan, path):
            receipt, statistics = finished
            count("units_resumed", 1)
            progress.report(plan.job, 2, plan.units[unit].weight)
        else:
            receipt, statistics = _pack(plan, unit, fit, gather=fitted.summaries is None)
            folder.write_statistics(receipt.summaries, statistics)
            folder.write(path, receipt.model_dump_json().encode())
        count("rows_read", receipt.read)
        count("rows_written", receipt.shard.rows)
        count("rows_rejected", receipt.rejected)
        count("bytes_written", receipt.shard.bytes)
        count("values_clipped", int(cast(Damage, statistics.parts["damage"]).clipped.sum()))
        yield beam.pvalue.TaggedOutput(COUNTS, receipt.model_dump_json())
        yield from (((index, name), part) for name, part in statistics.parts.items())


def _finished(plan: Plan, path: str) -> tuple[Receipt, Statistics] | None:
    """An earlier attempt's work, if all of it is still there."""
    folder, system = plan.folder, files.filesystem(plan.output)
    if (content := folder.read(path)) is None:
        return None
    receipt = Receipt.model_validate_json(content)
    shard, summaries = system.stat(folder.path(receipt.shard.path)), folder.read(receipt.summaries)
    if summaries is None or shard is None or shard.size != receipt.shard.bytes:
        return None
    if receipt.rejects and not system.stat(folder.path(receipt.rejects)):
        return None
    return receipt, Statistics.from_plain(from_bytes(summaries))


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


def _pack(plan: Plan, unit: int, fit: Fit, gather: bool) -> tuple[Receipt, Statistics]:
    """With `gather`, also take the statistics that a skipped pass 1 would have."""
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
    ids = ConsecutiveIds()
    with ExitStack() as stack:
        reject_sinks: list[BinaryIO] = []

        def reject(place: Callable[[], str], problem: BadValueError, row: pa.RecordBatch) -> None:
            if not reject_sinks:
                reject_sinks.append(stack.enter_context(system.create(folder.path(rejects))))
            values = {name: _as_json(column[0]) for name, column in zip(row.schema.names, row.columns, strict=True)}
            entry = {"place": place(), "column": problem.column, "reason": problem.problem, "values": values}
            reject_sinks[0].write(json.dumps(entry).encode() + b"\n")

        reader, sink = (
            UnitReader(plan, unit, fit, reject),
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
                meter.add(rows)
                if collector:
                    collector.add(rows)
    receipt = Receipt(
        unit=unit,
        read=reader.read,
        rejected=reader.rejected,
        empty_rows=reader.empty_rows,
        passed_bytes=passed_bytes,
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
