"""Staging rows that come only once, as Arrow files in the job's folder.

With a fit, they are packed as they come, and only the packed rows are staged. Each attempt writes files of new names,
and a job reads only the parts that it is given. So a retried bundle leaves unused files, but no extra rows.
"""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial

import pyarrow as pa

from ...quantization.errors import BadValueError, DataError
from ..base.batches import bad_value_message
from ..base.records import encode_schema
from ..filesystems import files
from ..job.folder import JOB_DIGITS, JobFile, JobFolder
from ..job.scratch import remove_empty_folders
from ..output.gigl import shard_columns
from ..passes.shard_writer import RejectWriter
from ..passes.write import PackedStatistics
from ..planning.setup import TableSetup
from ..sources import Piece
from ..sources.chunks.convert import MemoryChunk
from ..sources.chunks.memory import MemorySource
from ..sources.chunks.rows import is_untyped, widest_keys, with_widest_keys
from ..sources.chunks.staged import INPUT_SCHEMA, StagedPart, place_by_id
from ..sources.chunks.untyped import with_absent_keys, with_sparse_types
from ..sources.files.format import row_place
from ..table.packing import RowParser, batch_rows
from ..table.roles import UnknownWidthError, resolve

_PART_BYTES = 2**28


def new_job() -> str:
    """The name of a job whose rows cannot be recognised again."""
    return secrets.token_hex(JOB_DIGITS // 2)


class _PartWriter(ExitStack):
    """An open part. `source_schema` is that of the rows, and `schema` that of the file."""

    def __init__(self, folder: JobFolder, table: str, source_schema: pa.Schema, schema: pa.Schema) -> None:
        super().__init__()
        path, encoded = folder.path(folder.name(JobFile.STAGED_ROWS, token=_token())), encode_schema(source_schema)
        self.part = StagedPart(
            table=table, path=path, rows=0, weight=0, batch_rows=[], schema_hash=files.checksum(encoded.encode())
        )
        self.rejects_path = folder.path(folder.name(JobFile.STAGED_REJECTS, token=_token()))
        self.rejects, self.size = RejectWriter(self.rejects_path, self), 0
        sink = self.enter_context(files.filesystem(path).create(path))
        self._writer = self.enter_context(pa.ipc.new_file(sink, schema.with_metadata({INPUT_SCHEMA: encoded})))

    def write(self, batch: pa.RecordBatch) -> None:
        self._writer.write_batch(batch)
        self.part.batch_rows.append(len(batch))
        self.size += batch.nbytes


def _token() -> str:
    """A job may stage millions of files, so an attempt's 32 bits alone could repeat."""
    return secrets.token_hex(3)


def _is_settled(schema: pa.Schema) -> bool:
    return not is_untyped(schema) and pa.null() not in schema.types


class _Packer:
    """Packs the chunks of one schema with a table's reused fit."""

    def __init__(self, setup: TableSetup, chunk: MemoryChunk) -> None:
        assert setup.reused
        self.fit, self._options = setup.reused.fit, setup.input_options
        source = MemorySource(chunk.path, "", [chunk], self._options)
        survey = source.survey(setup.roles)
        self._empty_is_missing, self.source_schema = source.empty_is_missing, survey.schema
        if _is_settled(chunk.schema):
            self.spec = setup.resolve_columns(survey, lambda _: ())
        else:  # Other rows may settle these types, so the checks against the output wait for them.
            if is_untyped(chunk.schema):
                self.source_schema = with_widest_keys(survey.schema, widest_keys(chunk.schema))
                survey.schema = with_absent_keys(survey.schema, setup.roles)
            else:
                survey.schema = with_sparse_types(survey.schema, setup.roles)
            self.spec = resolve(
                survey.schema, setup.config, self.fit.fit_options, lambda _: (), self.fit, self._options
            )
        self.parser = RowParser(self.spec, self.fit, skip=setup.config.on_bad_row == "skip")
        self.columns = shard_columns(self.spec, self.fit, setup.config.format)

    def read(self, chunk: MemoryChunk) -> Iterator[tuple[pa.RecordBatch, list[BadValueError]]]:
        source = MemorySource(chunk.path, "", [chunk], self._options)
        source.empty_is_missing = self._empty_is_missing
        piece = Piece(source.fragments[0], 0, chunk.rows, 0, chunk.rows)
        for batch in source.read(piece, self.spec.input_schema, batch_rows(self.spec.layout.width)):
            yield batch.data, batch.problems


class Stager:
    """Stages one table's chunks. Call `finish`, or else `abandon`.

    Args:
        folder: The job's folder.
        setup: The table's options and fit.
        name: What messages call the rows.
        is_ordered: Whether these are all the rows in order, so that messages can number them.
    """

    def __init__(self, folder: JobFolder, setup: TableSetup, name: str, is_ordered: bool) -> None:
        self._folder, self._setup, self._name, self._is_ordered = folder, setup, name, is_ordered
        self._parts: list[StagedPart] = []
        self._open: _PartWriter | None = None
        self._schema: pa.Schema | None = None
        self._packer: _Packer | None = None
        self._statistics: PackedStatistics | None = None
        self._rows = 0

    def add(self, chunks: Iterable[MemoryChunk]) -> None:
        """Stage the chunks. Raises `DataError` for a bad row, if there is a fit and bad rows are not skipped."""
        for chunk in chunks:
            if self._schema is None or not chunk.schema.equals(self._schema, check_metadata=True):
                self._close_part()
                if self._setup.reused:
                    self._packer = _Packer(self._setup, chunk)
                elif self._schema is None and self._is_ordered:
                    self._check_options(chunk)
                self._schema = chunk.schema
            if self._packer:
                self._pack(chunk, self._packer)
            else:
                for batch in chunk.read(0, chunk.rows, chunk.schema.names):
                    self._write(self._part(chunk.schema, chunk.schema), batch, batch)

    def _check_options(self, chunk: MemoryChunk) -> None:
        """Fail now rather than after the last row, if the first batch already shows a mistake."""
        if _is_settled(chunk.schema):
            survey = MemorySource(chunk.path, "", [chunk], self._setup.input_options).survey(self._setup.roles)
            with suppress(UnknownWidthError):
                self._setup.resolve_columns(survey, lambda _: ())

    def _pack(self, chunk: MemoryChunk, packer: _Packer) -> None:
        if self._statistics is None:
            self._statistics = PackedStatistics(packer.spec, packer.fit, True, self._folder.spill_folder(staged=True))
        for data, problems in packer.read(chunk):
            try:
                rows, rejected = packer.parser.parse(data, problems)
            except BadValueError as bad:
                raise DataError(bad_value_message(self._place(data, bad.row), bad)) from None
            writer = self._part(packer.source_schema, packer.columns.written_schema)
            writer.part.fit_id, writer.part.packed_column = packer.fit.fit_id, packer.columns.packed_column
            for problem in rejected:
                writer.rejects.add(partial(self._place, data, problem.row), problem, data.slice(problem.row, 1))
                writer.part.rejects = writer.rejects_path
            if len(rows.data):
                self._statistics.add(rows)
            self._write(writer, data, packer.columns.batch(rows))

    def _place(self, data: pa.RecordBatch, row: int) -> str:
        if self._is_ordered:
            return f"{self._name}, {row_place(self._rows + row)}"
        column = self._setup.config.id
        return place_by_id(self._name, column, data[column][row].as_py() if column in data.schema.names else None)

    def _part(self, source_schema: pa.Schema, schema: pa.Schema) -> _PartWriter:
        if self._open and self._open.size >= _PART_BYTES:
            self._close_part()
        if self._open is None:
            self._open = _PartWriter(self._folder, self._setup.requested_name, source_schema, schema)
        return self._open

    def _write(self, writer: _PartWriter, data: pa.RecordBatch, staged: pa.RecordBatch) -> None:
        writer.write(staged)
        writer.part.rows += len(data)
        writer.part.weight += data.nbytes
        self._rows += len(data)

    def _close_part(self) -> None:
        if writer := self._open:
            self._open = None
            writer.close()
            self._parts.append(writer.part)

    def finish(self) -> list[StagedPart]:
        """Finish the files, and return the parts in order."""
        self._close_part()
        if self._statistics:
            name = self._folder.name(JobFile.STAGED_SUMMARIES, token=_token())
            self._folder.write_statistics(name, self._statistics.result())
            self._parts[-1].summaries = name
        return self._parts

    def abandon(self) -> None:
        """Discard the file that is open."""
        if writer := self._open:
            self._open, error = None, InterruptedError()
            writer.__exit__(type(error), error, None)


def remove_staged(folder: JobFolder) -> None:
    """Remove the rows of a job that has failed. No rerun could use them."""
    staged = [path for path in folder.contents() if folder.is_staged(path)]
    files.parallel_map(folder.delete, staged)
    remove_empty_folders(folder, staged)
