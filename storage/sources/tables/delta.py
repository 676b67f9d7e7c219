"""Delta tables, through deltalake."""

import json
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, ClassVar, Self
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from ....quantization.errors import ConfigError, DataError, listing
from ...base.records import encode_schema
from ...filesystems import files
from ..files.discovery import natural_key
from ..options import InputOptions
from .delta_pruning import prunes_exactly
from .file_table import FileTableSource, numbered
from .filters import enclosed, named_columns
from .libraries import import_library, library_errors, no_snapshot, own_path, parse_snapshot
from .projection import Identity, repeated, to_text, with_identities
from .records import Commit, Part, Pin, digest
from .source import has_files

# featpack reads the data files itself, so a feature that deltalake learns later is not thereby understood here.
_READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}
DELTA_LOG = "/_delta_log"
_LOADING = threading.Lock()


def _load(folder: str, version: int | None = None) -> Any:
    settings = files.filesystem(folder).library_settings(folder)
    at = "" if version is None else f"version {version} of "
    with library_errors(f"{at}the Delta table {folder} cannot be read", settings=settings.items()):
        return import_library("deltalake", "delta").DeltaTable(folder, version, settings)


def _commit_path(folder: str, version: int) -> str:
    return f"{folder}{DELTA_LOG}/{version:020}.json"


def _travel(table: Any, folder: str, snapshot: str) -> None:
    wanted, absent = parse_snapshot(snapshot), no_snapshot(f"the Delta table {folder}", snapshot, table.version())
    if isinstance(wanted, str):
        raise ConfigError(
            f"--snapshot {snapshot}: a Delta table takes a version's number, or a time such as 2026-01-31."
        )
    try:
        with library_errors(f"the Delta table {folder} cannot be read"):
            table.load_as_version(wanted)
    except DataError:
        raise absent from None
    if isinstance(wanted, datetime):  # deltalake gives the first version for any time before that.
        commit = files.filesystem(folder).stat(_commit_path(folder, table.version()))
        if commit and commit.modified - wanted.timestamp() >= 0.001:
            raise absent


def _columns(table: Any) -> pa.Schema:
    metadata = table.metadata()
    mode, partitions = metadata.configuration.get("delta.columnMapping.mode", "none"), metadata.partition_columns

    def identify(column: pa.Field) -> Identity:
        mapping = {} if mode == "none" else column.metadata
        name = mapping.get(b"delta.columnMapping.physicalName", column.name.encode()).decode()
        return Identity(name, int(mapping[b"delta.columnMapping.id"]) if mode == "id" else None, [name])

    def from_the_log(column: pa.Field) -> Identity:
        return Identity(identify(column).key, None, [])

    return pa.schema(
        with_identities([column], from_the_log if column.name in partitions else identify)[0]
        for column in pa.schema(table.schema().to_arrow())
    )


def _resolved(folder: str, uri: str) -> str:
    """The path of a file that the log names. That of a shallow clone lies in another table."""
    path = unquote(uri)
    return own_path(path) if path.startswith(("/", "file:/")) or files.is_remote(path) else f"{folder}/{path}"


def _library_folder(table: Any) -> str:
    """The table's folder as deltalake spells it, with links resolved."""
    return _resolved("", table.table_uri)


def _is_compaction(commit: bytes) -> bool:
    actions = [json.loads(line) for line in commit.splitlines() if line.strip()]
    changes = [action[key].get("dataChange") for action in actions for key in ("add", "remove") if action.get(key)]
    return bool(changes) and all(change is False for change in changes)


@dataclass
class DeltaSource(FileTableSource):
    """A version of a Delta table. Filters are in the SQL of DataFusion, which is deltalake's engine."""

    kind: ClassVar[str] = "delta"
    _deleted: dict[int, dict[str, np.ndarray]] = field(default_factory=dict, repr=False, compare=False)
    """By version and path, a bit for each row."""

    @classmethod
    def recognizes(cls, path: str) -> bool:
        return has_files(f"{path.removesuffix(DELTA_LOG)}{DELTA_LOG}")

    @classmethod
    def open(cls, path: str, options: InputOptions) -> Self:
        path = path.removesuffix(DELTA_LOG)
        table = _load(path)
        if options.snapshot is not None:
            _travel(table, path, options.snapshot)
        if unknown := set(table.protocol().reader_features or ()) - _READER_FEATURES:
            raise DataError(
                f"the Delta table {path} has the reader feature {listing(sorted(unknown))}, which cannot be read. "
                "Drop the feature from the table, or pack a copy without it."
            )
        with library_errors(f"the Delta table {path} cannot be read"):
            version, columns = table.version(), encode_schema(_columns(table))
        return cls(options, Pin(path, path, table.metadata().id, version, [version], columns), opened=table)

    def _at(self, version: int) -> Any:
        return self.opened if self.opened and version == self.pin.version else _load(self.pin.folder, version)

    def parts(self, version: int, where: str | None) -> list[Part]:
        table = self._at(version)
        with library_errors(f"version {version} of {self.name} cannot be read"):
            columns, added = _columns(table), pa.table(table.get_add_actions())
        described = {"path", "size_bytes", "modification_time", "deletion_vector"}
        actions = added.select([name for name in added.column_names if name in described]).to_pylist()
        partitions = table.metadata().partition_columns
        values = {Identity.of(columns.field(name)).key: name for name in partitions}
        parts = []
        for index, action in enumerate(actions):
            vector, held = action.get("deletion_vector") or {}, added["partition"][index] if partitions else {}
            part = Part(
                _resolved(self.pin.folder, action["path"]),
                digest(action["path"], action["size_bytes"], vector.get("cardinality") and sorted(vector.items())),
                version,
                action["size_bytes"],
                deleted=vector.get("cardinality") or 0,
                constants={key: to_text(held[name]) for key, name in values.items() if held[name].is_valid},
            )
            parts.append(part)
        order = sorted(range(len(parts)), key=lambda i: (actions[i]["modification_time"], natural_key(parts[i].path)))
        parts = [parts[index] for index in order]
        return parts if where is None else self._pruned(parts, table, columns, where)

    def _pruned(self, parts: list[Part], table: Any, columns: pa.Schema, where: str) -> list[Part]:
        with library_errors(f"--where {where} is not a filter for {self.name}", ConfigError):
            table.scan(columns.names[:1], enclosed(where))
        named = pa.schema(map(columns.field, named_columns(where, columns.names)))
        if len(named) and set(named.names) <= set(table.metadata().partition_columns):
            return self._in_partitions(parts, named, where) if parts else []
        ruled_out = set[str]()
        if prunes_exactly(where, named):
            with suppress(Exception):  # deltalake raises no narrower class for a literal that its column cannot hold.
                possible = table.file_uris(file_pruning_predicate=enclosed(where))
                ruled_out = self._paths(table, table.file_uris()) - self._paths(table, possible)
        for part in parts:
            part.filtered = True
        return [part for part in parts if part.path not in ruled_out]

    def _in_partitions(self, parts: list[Part], named: pa.Schema, where: str) -> list[Part]:
        """A filter on the partition columns `named` lets all of a file's rows through, or none."""
        values = {}
        for column in named:
            key = Identity.of(column).key
            values[column.name] = pa.concat_arrays([repeated(p.constants.get(key), column.type, 1) for p in parts])
        passing = self.passing_rows(numbered(named, iter([pa.record_batch(values)])), where)
        return [parts[index] for index in sorted(passing)]

    def _paths(self, table: Any, uris: list[str]) -> set[str]:
        """deltalake escapes URLs, but not local paths."""
        folder = _library_folder(table)
        return {self._own_path(folder, unquote(uri) if files.is_remote(uri) else uri) for uri in uris}

    def _own_path(self, library_folder: str, path: str) -> str:
        return self.pin.folder + path[len(library_folder) :] if path.startswith(f"{library_folder}/") else path

    def compacting_commits(self, since: Pin) -> tuple[list[Commit], bool]:
        def is_compaction(version: int) -> bool | None:
            commit = files.read_if_present(_commit_path(self.pin.folder, version))
            return None if commit is None else _is_compaction(commit)

        versions = range(since.version + 1, self.pin.version + 1)
        found = dict(zip(versions, files.parallel_map(is_compaction, versions), strict=True))
        gone = {version for version in versions if found[version] is None}
        return [Commit(v - 1, v, [v]) for v in versions if found[v] and v - 1 not in gone], not gone

    def deleted_rows(self, part: Part) -> np.ndarray:
        with _LOADING:
            if part.version not in self._deleted:
                self._deleted[part.version] = self._deletion_vectors(part.version)
        bits = self._deleted[part.version].get(part.path, np.zeros(0, np.uint8))
        if len(rows := np.flatnonzero(np.unpackbits(bits))) != part.deleted:
            raise DataError(f"its deletion vector has {len(rows):,} rows, but the log says {part.deleted:,}.")
        return rows

    def _deletion_vectors(self, version: int) -> dict[str, np.ndarray]:
        """deltalake gives only all of a version's at once, so each process asks once."""
        table, found = self._at(version), {}
        with library_errors(f"the deletion vectors of version {version} of {self.name} cannot be read"):
            for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
                for uri, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
                    path = self._own_path(_library_folder(table), _resolved("", uri))
                    found[path] = np.packbits(~kept.values.to_numpy(zero_copy_only=False))
        return found

    def check_file(self, part: Part, schema: pa.Schema) -> None:
        if part.deleted:
            self.deleted_rows(part)

    def passing_rows(self, batches: pa.RecordBatchReader, where: str) -> np.ndarray:
        """deltalake evaluates a filter only on a whole table, so the filter's columns become a temporary one."""
        deltalake, number = import_library("deltalake", "delta"), batches.schema.names[-1]
        plain = deltalake.ColumnProperties(dictionary_enabled=False, statistics_enabled="NONE")
        writer = deltalake.WriterProperties(compression="UNCOMPRESSED", default_column_properties=plain)
        no_statistics = {"delta.dataSkippingNumIndexedCols": "0"}
        with tempfile.TemporaryDirectory(prefix="featpack-") as folder:
            deltalake.write_deltalake(folder, batches.read_all(), writer_properties=writer, configuration=no_statistics)
            with library_errors(f"--where {where} cannot be evaluated", ConfigError):
                passing = pa.table(deltalake.DeltaTable(folder).scan([number], enclosed(where)))
        return np.asarray(passing[number].to_numpy())
