"""The `EditContext` of a running job, from the files in its folder."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from ..base.records import encode_schema
from ..filesystems import files
from ..job.folder import JobFile, JobFolder, Receipt, new_attempt, read_plain_file, removed, write_plain_file
from ..job.plan import Plan
from ..output.folder import Output
from ..output.gigl import shard_columns
from ..output.manifest import Manifest, Shard, TableEntry
from .context import EditContext, NewRun, shard_ids

_OPENING = threading.Lock()
_OPEN: dict[JobFolder, tuple[list[str], EditContext]] = {}


@dataclass(frozen=True)
class JobArrays:
    """`Arrays` as scratch files of a job."""

    folder: JobFolder

    def save(self, **arrays: np.ndarray) -> str:
        """Returns the file's name in the output."""
        name = self.folder.name(JobFile.SPILL, token=new_attempt()[:6])
        write_plain_file(self.folder.path(name), arrays)
        return name

    def load(self, name: str) -> Mapping[str, np.ndarray]:
        """Raises `FeatpackError` if the file is gone."""
        try:
            return dict(read_plain_file(self.folder.path(name)))
        except FileNotFoundError:
            raise removed(self.folder.path(name)) from None


def job_context(plan: Plan, receipts: Sequence[str]) -> EditContext:
    """The context of a running job, given the `Receipt` of each unit as JSON. A process's steps share it."""
    with _OPENING:
        if plan.folder not in _OPEN or _OPEN[plan.folder][0] != list(receipts):
            _OPEN.clear()
            _OPEN[plan.folder] = list(receipts), _open_context(plan, receipts)
        return _OPEN[plan.folder][1]


def close_context(plan: Plan) -> None:
    """Free the ids that this process holds for a job that has ended."""
    with _OPENING:
        _OPEN.pop(plan.folder, None)


def _open_context(plan: Plan, receipts: Sequence[str]) -> EditContext:
    folder = plan.folder
    assert plan.edit
    try:
        base = None if plan.base is None else Output.earlier(plan.output, folder.previous_manifest)
        ids = _read_ids(folder.path(folder.ids)) if plan.edit.listed_ids else None
    except FileNotFoundError as error:
        raise removed(error) from None
    finished = plan.in_unit_order(map(Receipt.model_validate_json, receipts))
    new_runs = {
        table.name: _new_run(plan, index, [each.shard for each in finished if plan.units[each.unit].table == index])
        for index, table in enumerate(plan.tables)
    }
    return EditContext(plan.edit, base, JobArrays(folder), new_runs, ids)


def _read_ids(path: str) -> pa.ChunkedArray:
    return pa.ipc.open_file(files.read_bytes(path)).read_all().column(0)


def _new_run(plan: Plan, index: int, shards: list[Shard]) -> NewRun:
    """The shards are not committed yet, so they are read through a table that has only what that needs."""
    table = plan.tables[index]
    fit = plan.folder.read_fit(plan.folder.read_fitted(index).fit)
    columns = shard_columns(table.spec, fit, table.format)
    entry = TableEntry.model_construct(
        fit_id=fit.fit_id,
        bytes_per_row=fit.codec.bytes_per_row,
        format=table.format,
        packed_column=columns.packed_column,
        id=table.spec.id,
        label=table.spec.label,
        arrow_schema=encode_schema(columns.schema),
        runs=[],
    )
    reader = Output.of(plan.output, Manifest.model_construct(tables={table.name: entry})).table(table.name)
    return NewRun(shards, columns.schema.field(entry.id).type if entry.id else None, partial(shard_ids, reader))
