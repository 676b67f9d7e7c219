"""The third step of an edit: copying rows to a new shard. Nothing is decoded, so each row keeps its bytes."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from ..access.download import on_local_disk
from ..base.columns import to_labels
from ..filesystems import files
from ..job.edit import Rewrite, Rewritten
from ..job.folder import JobFile
from ..job.plan import Plan
from ..output.folder import OutputTable
from ..output.gigl import has_gigl_layout, shard_columns
from ..output.manifest import Shard
from ..output.shards import Stamp, shard_format
from ..passes import progress
from ..passes.shard_writer import ShardFile
from .context import EditContext

PROGRESS_STEP = 3


def rewrite_shard(plan: Plan, context: EditContext, rewrite: Rewrite) -> Rewritten:
    """Write the shard and its receipt, unless an earlier attempt has."""
    folder, system = plan.folder, files.filesystem(plan.output)
    receipt = folder.name(JobFile.REWRITE_RECEIPT, unit=rewrite.number)
    if content := folder.read(receipt):
        done = Rewritten.model_validate_json(content)
        if (file := system.stat(folder.path(done.shard.path))) and file.size == done.shard.bytes:
            progress.report(plan.job, PROGRESS_STEP, sum(shard.bytes for shard in rewrite.sources))
            return done
    table, edit = context.table(rewrite.table), context.edit.of(rewrite.table)
    assert table
    entry, labels = table.entry, dict[bool | int | str, None]()
    kind = shard_format((edit and edit.format) or entry.format)
    schema, convert = _conversion(table, kind.name)
    removed = context.arrays.load(rewrite.removed)["rows"] if rewrite.removed else np.zeros(0, np.int64)
    path = folder.name(JobFile.REWRITTEN_SHARD, unit=rewrite.number, suffix=kind.job_suffix)
    with ShardFile(folder, path, kind, schema, Stamp(entry.fit_id, f"{plan.job}/r{rewrite.number}"), entry.id) as shard:
        for first, batch in _batches(plan, table, rewrite):
            start, stop = np.searchsorted(removed, [first, first + len(batch)])
            if start < stop:
                is_kept = np.ones(len(batch), bool)
                is_kept[removed[start:stop] - first] = False
                if entry.label:
                    labels |= dict.fromkeys(to_labels(batch.column(entry.label).filter(~is_kept)).classes)
                batch = batch.filter(is_kept)
            if len(batch):
                shard.write(convert(batch))
    done = Rewritten(number=rewrite.number, shard=shard.listing(), labels=list(labels))
    folder.write(receipt, done.model_dump_json().encode())
    return done


def _conversion(table: OutputTable, format: str) -> tuple[pa.Schema, Callable[[pa.RecordBatch], pa.RecordBatch]]:
    """The schema to write, and how a batch of the table gets it. Only GiGL's layout has columns of its own."""
    entry = table.entry
    if any(has_gigl_layout("gigl", name) for name in (entry.format, format)):
        fit = table.fit()
        if any(has_gigl_layout(fit.codec.scheme, name) for name in (entry.format, format)):
            columns = shard_columns(table.run_input(entry.runs[-1]).spec, fit, format)
            return columns.written_schema, lambda batch: columns.from_stored(batch, entry.packed_column)
    return entry.shard_schema, lambda batch: batch


def _batches(plan: Plan, table: OutputTable, rewrite: Rewrite) -> Iterator[tuple[int, pa.RecordBatch]]:
    """The rewrite's range of rows, with the number of each batch's first."""
    first = 0
    for source in rewrite.sources:
        for batch in _verified_batches(table, source):
            start, stop = max(rewrite.start - first, 0), min(rewrite.stop - first, len(batch))
            if start == 0 and stop == len(batch):
                yield first, batch
            elif start < stop:  # A slice could bring its neighbours' bytes into the file.
                yield first + start, batch.take(np.arange(start, stop))
            first += len(batch)
            progress.report(plan.job, PROGRESS_STEP, source.bytes * len(batch) / max(source.rows, 1))


def _verified_batches(table: OutputTable, shard: Shard) -> Iterator[pa.RecordBatch]:
    """The new shard gets a checksum of its own, which would hide any damage that it had copied."""
    with on_local_disk(table, shard) as local:
        local.check_checksum(shard)
        yield from local.batches(shard)
