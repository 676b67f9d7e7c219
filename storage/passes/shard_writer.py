"""Writing a unit's shard and rejected rows, and recording what its receipt says of them."""

import io
import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, BinaryIO, Self, cast

import pyarrow as pa
import xxhash

from ...quantization.errors import BadValueError
from ..access.shapes import is_regular_without_nulls
from ..base.consecutive import ConsecutiveIds
from ..filesystems import files
from ..job.folder import JobFile, JobFolder, Receipt, new_attempt
from ..job.plan import Plan
from ..output.gigl import shard_columns
from ..output.manifest import Shard
from ..output.shards import ShardFormat, Stamp, shard_format
from ..table.fit import Fit


class RejectWriter:
    """Writes rejected rows as JSON Lines. The file is created on first use, and is finished when `stack` closes."""

    def __init__(self, path: str, stack: ExitStack) -> None:
        self._path, self._stack = path, stack
        self._sink: BinaryIO | None = None

    @property
    def is_used(self) -> bool:
        """Whether there is a file."""
        return self._sink is not None

    def add(self, place: Callable[[], str], problem: BadValueError, row: pa.RecordBatch) -> None:
        """Write one row's place, problem and values."""
        values = {name: _as_json(column[0]) for name, column in zip(row.schema.names, row.columns, strict=True)}
        entry = {"place": place(), "column": problem.column, "reason": problem.problem, "values": values}
        self.write(json.dumps(entry).encode() + b"\n")

    def write(self, lines: bytes) -> None:
        """Write the content of another such file."""
        if self._sink is None:
            self._sink = self._stack.enter_context(files.filesystem(self._path).create(self._path))
        self._sink.write(lines)


def _as_json(value: pa.Scalar) -> Any:
    """A rejected row's value in strict JSON: what JSON has no type for, NaN included, becomes text."""
    try:
        plain = value.as_py()
    except (ValueError, OverflowError):  # Such as a timestamp finer than Python's.
        return str(value.cast(pa.string()))
    return json.loads(json.dumps(plain, default=str), parse_constant=str)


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


class ShardFile(ExitStack):
    """A shard that is being written. It appears under `name` when the `with` block ends without an error."""

    def __init__(
        self, folder: JobFolder, name: str, kind: ShardFormat, schema: pa.Schema, stamp: Stamp, id_column: str | None
    ) -> None:
        super().__init__()
        self._folder, self._path, self._kind, self._schema, self._stamp = folder, name, kind, schema, stamp
        self._id, self._ids, self._rows, self._arrow_bytes = id_column, ConsecutiveIds(), 0, 0

    def __enter__(self) -> Self:
        path = self._folder.path(self._path)
        with ExitStack() as opened:
            self._sink = _HashingSink(opened.enter_context(files.filesystem(path).create(path)))
            self._writer = opened.enter_context(
                self._kind.writer(cast(BinaryIO, self._sink), self._schema, self._stamp)
            )
            self.push(opened.pop_all())
        return self

    def write(self, batch: pa.RecordBatch) -> None:
        """Add a batch of the shard's schema."""
        self._writer.write_batch(batch)
        self._rows += len(batch)
        self._arrow_bytes += batch.nbytes
        if self._id:
            self._ids.add(batch.column(self._id))

    def listing(self) -> Shard:
        """The finished shard as a manifest lists it."""
        return Shard(
            path=self._path,
            rows=self._rows,
            bytes=self._sink.size,
            checksum=self._sink.hasher.hexdigest(),
            tag=self._stamp.tag,
            arrow_bytes=self._arrow_bytes,
            first_id=self._ids.first,
        )


class ShardWriter(ShardFile):
    """One attempt at a unit's shard and its rejected rows."""

    def __init__(self, plan: Plan, unit: int, fit: Fit) -> None:
        index = plan.units[unit].table
        table, self._unit = plan.tables[index], unit
        spec, kind = table.spec, shard_format(table.format)
        self.columns = shard_columns(spec, fit, table.format)
        self._name = partial(plan.folder.name, table=index, unit=unit, attempt=new_attempt())
        path, stamp = self._name(JobFile.SHARD, suffix=kind.job_suffix), Stamp(fit.fit_id, f"{plan.job}/{unit}")
        super().__init__(plan.folder, path, kind, self.columns.written_schema, stamp, spec.id)
        self.rejects = RejectWriter(plan.folder.path(self._name(JobFile.UNIT_REJECTS)), self)
        keys = (spec.id, spec.label, *((spec.edges.src, spec.edges.dst) if spec.edges else ()))
        self._extras = [spec.stored_name(name) for name in spec.passed if name not in keys]
        stored = [*map(spec.stored_name, spec.passed), *fit.vocabularies]
        self._watched = [name for name in stored if is_regular_without_nulls(self.columns.schema.field(name).type)]
        self._passed_bytes, self._null_columns = 0, set[str]()

    def write(self, batch: pa.RecordBatch) -> None:
        """Add a batch of `columns.written_schema`."""
        super().write(batch)
        self._passed_bytes += batch.select(self._extras).nbytes
        self._null_columns.update(name for name in self._watched if batch.column(name).null_count)

    def receipt(self, read: int, rejected: int, empty_rows: Mapping[str, int]) -> Receipt:
        """The unit's receipt, once the shard is finished."""
        return Receipt(
            unit=self._unit,
            read=read,
            rejected=rejected,
            empty_rows=dict(empty_rows),
            passed_bytes=self._passed_bytes,
            null_columns=sorted(self._null_columns),
            shard=self.listing(),
            rejects=self._name(JobFile.UNIT_REJECTS) if self.rejects.is_used else None,
            summaries=self._name(JobFile.UNIT_SUMMARIES),
        )
