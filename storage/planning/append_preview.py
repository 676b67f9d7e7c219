"""What an append or an upsert would do, from the ids of its input alone."""

from functools import partial

import pyarrow as pa

from ...quantization.errors import ConfigError
from ..editing.context import EditContext, NewRun
from ..editing.dry_run import MemoryArrays, foresee
from ..editing.steps import begin
from ..filesystems import files
from ..job.edit import Edit, Outcome, TableEdit
from ..job.plan import Plan
from ..output.manifest import Shard
from .config import JobConfig
from .pending import pending_job

_BATCH_ROWS = 2**16


def foresee_append(config: JobConfig, workers: int) -> Outcome:
    """Reads one column of the new rows, and holds it in memory. So it cannot tell which rows would be rejected."""
    if not config.append:
        raise ConfigError("--dry-run goes with --upsert or --append. To predict sizes and errors, use `featpack plan`.")
    pending = pending_job(config, pack=True)
    plan = pending.plan("the new run", workers)
    edits = [
        (plan.edit and plan.edit.of(table.name)) or TableEdit(name=table.name, new_run=plan.run_name)
        for table in plan.tables
    ]
    new_runs = {table.name: _new_run(plan, index) for index, table in enumerate(plan.tables)}
    context = EditContext(Edit(tables=edits), pending.base, MemoryArrays(), new_runs)
    begin(plan, context)
    return foresee(context)


def _new_run(plan: Plan, index: int) -> NewRun:
    spec, units = plan.tables[index].spec, [number for number, unit in enumerate(plan.units) if unit.table == index]
    field = spec.input_schema.field(spec.id or 0)
    read = files.parallel_map(partial(_column, plan, index, field), units)
    shards = [Shard.model_construct(tag=str(at), rows=len(column)) for at, column in enumerate(read)]
    return NewRun(shards, field.type, lambda shard: read[int(shard.tag)].chunks)


def _column(plan: Plan, index: int, field: pa.Field, unit: int) -> pa.ChunkedArray:
    """Nulls stand in for a column that is not the id."""
    table = plan.tables[index]
    batches = (
        each.data for piece in plan.pieces(unit) for each in table.source.read(piece, pa.schema([field]), _BATCH_ROWS)
    )
    if table.spec.id:
        return pa.chunked_array([batch.column(0) for batch in batches], field.type)
    return pa.chunked_array([pa.nulls(len(batch)) for batch in batches], pa.null())
