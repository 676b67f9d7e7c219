"""Iceberg tables, through pyiceberg."""

import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, Self
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ....quantization.errors import ConfigError, DataError
from ...base.columns import plain_array, plain_type
from ...base.records import encode_schema
from ...filesystems import files
from ...filesystems.remote_file import RemoteFile
from ..options import InputOptions
from .data_files import FORMATS, reading
from .delta import DELTA_LOG
from .file_table import FileTableSource
from .iceberg_catalog import CATALOG_SCHEME, METADATA_SUFFIX, open_table
from .libraries import import_library, library_errors, no_snapshot, own_path, parse_snapshot
from .projection import Identity, field_id, to_text, with_identities
from .records import Commit, Part, Pin, digest
from .source import has_files

# A catalog may hand out credentials that expire, so workers ask again after so many seconds.
_CREDENTIAL_SECONDS = 600
_DELETE_BATCH_ROWS = 2**16
_LOADING = threading.Lock()


def _snapshot(metadata: Any, table: str, text: str | None) -> Any:
    if (latest := metadata.current_snapshot()) is None and text is None:
        raise DataError(f"the Iceberg table {table} has no rows: it has no snapshot.")
    if text is None:
        return latest
    wanted = metadata.refs[text].snapshot_id if text in metadata.refs else parse_snapshot(text)
    if isinstance(wanted, datetime):
        earlier = [entry for entry in metadata.snapshot_log if entry.timestamp_ms <= wanted.timestamp() * 1000]
        wanted = earlier[-1].snapshot_id if earlier else None
    if (found := metadata.snapshot_by_id(wanted)) is None:
        raise no_snapshot(f"the Iceberg table {table}", text, metadata.current_snapshot_id)
    return found


def _value_text(value: Any, kind: pa.DataType) -> str:
    return to_text(pa.scalar(value.bytes if isinstance(value, UUID) else value, plain_type(kind)))


def _mapped_names(mapped_fields: Any) -> Iterator[tuple[int, list[str]]]:
    for mapped in mapped_fields:
        yield mapped.field_id, mapped.names
        yield from _mapped_names(mapped.fields)


def _columns(metadata: Any) -> pa.Schema:
    from pyiceberg.io.pyarrow import schema_to_pyarrow

    schema, names = metadata.schema(), dict(_mapped_names(metadata.name_mapping() or ()))

    def identify(column: pa.Field) -> Identity:
        number = field_id(column) or 0
        default = schema.find_field(number).initial_default
        text = None if default is None else _value_text(default, column.type)
        return Identity(str(number), number, names.get(number, []), text)

    return pa.schema(with_identities(schema_to_pyarrow(schema), identify))


def _order(snapshot: Any) -> list[int]:
    return [snapshot.sequence_number or 0, snapshot.timestamp_ms]


@dataclass
class IcebergSource(FileTableSource):
    """A snapshot of an Iceberg table. Filters are pyiceberg's row filters."""

    kind: ClassVar[str] = "iceberg"
    _io: tuple[float, Any] | None = field(default=None, repr=False, compare=False)
    """The catalog's `FileIO`, after the time at which it was got."""

    @classmethod
    def recognizes(cls, path: str) -> bool:
        if path.startswith(CATALOG_SCHEME) or (path.endswith(METADATA_SUFFIX) and files.is_file(path)):
            return True
        return has_files(f"{path}/metadata", METADATA_SUFFIX)

    @classmethod
    def open(cls, path: str, options: InputOptions) -> Self:
        # UniForm writes both kinds of metadata, and a migration leaves the old kind behind.
        if not path.endswith(METADATA_SUFFIX) and has_files(f"{path}{DELTA_LOG}"):
            raise ConfigError(
                f"{path} is both a Delta and an Iceberg table, and either may lag behind the other. Name the one that "
                f"is written to: {path}{DELTA_LOG}, or its *.metadata.json file or iceberg://CATALOG/NAMESPACE.TABLE."
            )
        table = open_table(path)
        metadata, snapshot = table.metadata, _snapshot(table.metadata, path, options.snapshot)
        if options.snapshot is not None and snapshot.schema_id is not None:  # As in pyiceberg's own scans.
            metadata = metadata.model_copy(update={"current_schema_id": snapshot.schema_id})
        with library_errors(f"the Iceberg table {path} cannot be read"):
            columns, schema = encode_schema(_columns(metadata)), metadata.schema().model_dump_json()
        pin = Pin(
            path,
            own_path(metadata.location),
            str(metadata.table_uuid),
            snapshot.snapshot_id,
            _order(snapshot),
            columns,
            iceberg_schema=schema,
            catalog_io=table.catalog_io,
        )
        return cls(options, pin, opened=table._replace(metadata=metadata))

    @cached_property
    def _schema(self) -> Any:
        return import_library("pyiceberg.schema", "iceberg").Schema.model_validate_json(self.pin.iceberg_schema)

    def _arrow_filter(self, where: str) -> pc.Expression:
        schema = self._schema
        from pyiceberg.expressions.parser import parse
        from pyiceberg.expressions.visitors import bind
        from pyiceberg.io.pyarrow import expression_to_pyarrow

        with library_errors(f"--where {where} is not a filter for {self.name}", ConfigError):
            return expression_to_pyarrow(bind(schema, parse(where), case_sensitive=True), schema)

    def parts(self, version: int, where: str | None) -> list[Part]:
        from pyiceberg.manifest import DataFileContent
        from pyiceberg.table import ALWAYS_TRUE, ManifestGroupPlanner

        metadata, io, sequence = self.opened.metadata, self.opened.io, {}
        if where is not None:
            self._arrow_filter(where)

        def check(entry: Any) -> bool:
            file = entry.data_file
            if file.content == DataFileContent.EQUALITY_DELETES:
                raise self._unreadable(f"equality deletes, such as {file.file_path}", "Compact the table to apply them")
            if file.key_metadata:
                raise self._unreadable(f"encrypted files, such as {file.file_path}", "Pack a decrypted copy")
            if file.file_format.lower() not in (*FORMATS, "puffin"):
                raise self._unreadable(
                    f"{file.file_format.value} files, such as {file.file_path}", "Rewrite them as Parquet"
                )
            sequence[file.file_path] = entry.sequence_number or 0
            return True

        with library_errors(f"version {version} of {self.name} cannot be read", settings=io.properties.items()):
            manifests = metadata.snapshot_by_id(version).manifests(io)[::-1]  # The newest is listed first.
            tasks = ManifestGroupPlanner(metadata, io, where or ALWAYS_TRUE).plan_files(manifests, check)
            tasks = sorted(tasks, key=lambda task: sequence[task.file.file_path])
            parts = [self._part(task, version, where is not None) for task in tasks]
        return self._with_own_deletes(parts)

    def _with_own_deletes(self, parts: list[Part]) -> list[Part]:
        """A delete file may be listed for all of a partition. The files that it leaves alone must keep their keys."""

        def targets(delete: tuple[str, str, int]) -> set[str]:
            if delete[1] == "puffin":
                return {vector.referenced_data_file for vector in self._deletion_vectors(users[delete], delete)}
            batches = self._delete_batches(users[delete], delete, ["file_path"])
            return {path for batch in batches for path in pc.unique(plain_array(batch.column(0))).to_pylist()}

        users = {delete: part for part in parts for delete in part.delete_files}
        found = dict(zip(users, files.parallel_map(targets, users), strict=True))
        for part in parts:
            part.delete_files = [each for each in part.delete_files if part.path in found[each]]
            part.key = digest(part.path, part.delete_files)
        return parts

    def _delete_batches(self, part: Part, delete: tuple[str, str, int], columns: list[str]) -> Iterator[pa.RecordBatch]:
        path, format, size = delete
        with reading(path, self.open_needed(part, path, size), format) as file:
            yield from file.read(columns, _DELETE_BATCH_ROWS, 0, sum(rows for rows, _ in file.groups))

    def _deletion_vectors(self, part: Part, delete: tuple[str, str, int]) -> list[Any]:
        """All those of a Puffin file."""
        vectors, (path, _, size) = import_library("pyiceberg.table.deletion_vector", "iceberg"), delete
        with self.open_needed(part, path, size) as opened:
            content = opened.read()
        with library_errors(f"the deletion vectors in {path} cannot be read"):
            return list(vectors.deletion_vectors_from_puffin_file(vectors.PuffinFile(content)))

    def _unreadable(self, what: str, remedy: str) -> DataError:
        return DataError(f"{self.name} has {what}, which pyiceberg cannot read. {remedy}.")

    def _part(self, task: Any, version: int, filtered: bool) -> Part:
        from pyiceberg.io.pyarrow import schema_to_pyarrow
        from pyiceberg.transforms import IdentityTransform

        file, constants = task.file, {}
        for index, partition in enumerate(self.opened.metadata.specs()[file.spec_id].fields):
            value, number = file.partition[index], partition.source_id
            is_column = isinstance(partition.transform, IdentityTransform) and self._schema.find_column_name(number)
            if is_column and value is not None:
                constants[str(number)] = _value_text(value, schema_to_pyarrow(self._schema.find_type(number)))
        deletes = sorted((d.file_path, d.file_format.lower(), d.file_size_in_bytes) for d in task.delete_files)
        return Part(
            file.file_path,
            "",
            version,
            file.file_size_in_bytes,
            filtered=filtered,
            constants=constants,
            format=file.file_format.lower(),
            delete_files=deletes,
        )

    def compacting_commits(self, since: Pin) -> tuple[list[Commit], bool]:
        from pyiceberg.table.snapshots import Operation, ancestors_of

        metadata, commits = self.opened.metadata, list[Commit]()
        for snapshot in ancestors_of(metadata.snapshot_by_id(self.pin.version), metadata):
            if _order(snapshot) <= since.order:
                return commits, True
            parent: Any = snapshot.parent_snapshot_id
            if snapshot.summary and snapshot.summary.operation == Operation.REPLACE:
                if metadata.snapshot_by_id(parent) is None:
                    break
                commits.append(Commit(parent, snapshot.snapshot_id, _order(snapshot)))
            if parent == since.version:
                return commits, True
        return commits, False

    def open_file(self, path: str, size: int) -> pa.NativeFile:
        if not self.pin.catalog_io:
            return super().open_file(own_path(path), size)
        with _LOADING:
            if self._io is None or time.monotonic() - self._io[0] > _CREDENTIAL_SECONDS:
                self._io = time.monotonic(), open_table(self.pin.table).io
            io = self._io[1]
        with library_errors(f"{path} cannot be read", settings=io.properties.items()):
            exists = io.new_input(path).exists()
        if not exists:
            raise FileNotFoundError(path)

        def fetch(start: int, stop: int) -> bytes:
            with library_errors("it cannot be read", settings=io.properties.items()), io.new_input(path).open() as file:
                file.seek(start)
                return bytes(file.read(stop - start))

        return RemoteFile.of(files.FileStat(path, size, "", 0), fetch)

    def check_file(self, part: Part, schema: pa.Schema) -> None:
        has_ids = any(field_id(column) is not None for column in schema)
        if not has_ids and not any(Identity.of(column).names for column in self.columns):
            raise DataError(
                f"it has no field ids, and {self.name} has no schema.name-mapping.default to find its columns."
            )

    def deleted_rows(self, part: Part) -> np.ndarray:
        found = [np.zeros(0, np.int64)]
        for delete in part.delete_files:
            if delete[1] == "puffin":
                vectors = self._deletion_vectors(part, delete)
                found += [each.to_vector().to_numpy() for each in vectors if each.referenced_data_file == part.path]
                continue
            for batch in self._delete_batches(part, delete, ["file_path", "pos"]):
                found.append(batch["pos"].filter(pc.equal(plain_array(batch["file_path"]), part.path)).to_numpy())
        return np.concatenate(found)

    def passing_rows(self, batches: pa.RecordBatchReader, where: str) -> np.ndarray:
        expression, found = self._arrow_filter(where), [np.zeros(0, np.int64)]
        for batch in batches:
            with library_errors(f"--where {where} cannot be evaluated", ConfigError):
                found.append(pa.table(batch).filter(expression).columns[-1].to_numpy())
        return np.concatenate(found)
