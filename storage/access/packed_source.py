"""A featpack output as input, to pack it again: the `Source` protocol on its decoded rows.

A fragment is a shard, and a piece is a range of its rows. The protocol's docstrings say what each method does.
"""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from ...quantization.errors import ConfigError, DataError, listing
from ..base.columns import with_index_columns
from ..categories.column import original_name
from ..errors import StoreError, StoreUnavailableError
from ..filesystems import files
from ..output.folder import Output, OutputTable
from ..output.manifest import DEFAULT_TABLE, MANIFEST, Shard
from ..sources import Batch, InputOptions, Piece, Roles, Source, Survey, register
from ..sources.files.discovery import natural_key
from ..sources.files.format import row_place, stored_names
from ..sources.peeking import survey_by_peeking
from ..sources.reshape import Conformer
from ..sources.sizes import bounded
from ..sources.unify import absence_notes, unify
from .decoded import RowDecoder


def output_folder(path: str) -> str | None:
    """The folder of the output that an `--input` names, itself or by its manifest. None for any other input."""
    folder = files.absolute(path).removesuffix(f"/{MANIFEST}")
    try:
        content = files.read_if_present(f"{folder}/{MANIFEST}") if files.is_file(f"{folder}/{MANIFEST}") else None
    except StoreUnavailableError:
        raise
    except (StoreError, ConfigError, OSError):  # Such as rights only to a glob's files, or a table's URL.
        return None
    return folder if content and b'"featpack_version"' in content else None


def chosen_table(output: Output, member: str | None) -> OutputTable:
    """The table that `--member` names, or the only one. An append may have that option from a run on `.npz` files."""
    names = list(output.manifest.tables)
    if len(names) > 1 and not member:
        raise ConfigError(f"--input {output.folder} has the tables {listing(names)}. Name one with --member.")
    return output.table(None if names == [DEFAULT_TABLE] else member)


@dataclass
class InputShard:
    """A shard as the manifest listed it when the job was planned."""

    folder: str
    table: str
    name: str
    """Its path within the folder."""
    checksum: str
    path: str = field(init=False)

    def __post_init__(self) -> None:
        self.path = f"{self.folder}/{self.name}"

    @property
    def key(self) -> tuple[str, str]:
        """What tells it from every other shard, even after its output has moved."""
        return self.name, self.checksum


class _InputTable:
    """An output's table with one column under each name. Where a feature was also kept, that is the exact one."""

    def __init__(self, table: OutputTable) -> None:
        self.table, self.fit = table, table.fit()
        self.shards = {(shard.path, shard.checksum): shard for shard in table.entry.shards}
        whole = RowDecoder(table, self.fit)
        self.kept = list(whole.kept.values())
        self._decoded_names = {whole.kept.get(name, name): name for name in whole.schema.names}
        self._decoded_names |= {original: name for name, original in whole.kept.items()}
        for name in self.fit.vocabularies:
            self._decoded_names[name] = self._decoded_names.pop(original_name(name), name)
        self._sizes = {feature.name: feature.size for feature in self.fit.sparse if feature.name not in self.kept}
        self.schema = self._renamed(pa.RecordBatch.from_pylist([], whole.schema), list(self._decoded_names)).schema

    def _renamed(self, batch: pa.RecordBatch, names: list[str]) -> pa.RecordBatch:
        """A sparse feature also gets its dimension, which its largest index may not show."""
        batch = batch.select([self._decoded_names[name] for name in names]).rename_columns(names)
        for name in self._sizes.keys() & set(names):
            parts = [*batch[name].flatten(), pa.array(np.full(len(batch), self._sizes[name], np.int64))]
            sized = pa.StructArray.from_arrays(parts, ["indices", "values", "size"])
            batch = batch.set_column(names.index(name), name, sized)
        return batch

    def batches(self, shard: Shard, start: int, stop: int, columns: list[str]) -> Iterator[Batch]:
        """A range of a shard's rows, with those of `columns` that the table has, or the structs that hold them."""
        names = stored_names(columns, self.schema.names) or self.schema.names[:1]
        decoder = RowDecoder(self.table, self.fit, [self._decoded_names[name] for name in names])

        def in_range() -> Iterator[pa.RecordBatch]:
            first = 0
            for batch in self.table.batches(shard, decoder.stored_columns):
                yield batch[max(start - first, 0) : stop - first]
                first += len(batch)
                if stop <= first < shard.rows:
                    return

        yield from (Batch(self._renamed(batch, names)) for batch in decoder.decode(in_range()))
        if not start:  # The new output would vouch for a flipped bit with checksums of its own.
            self.table.check_checksum(shard)

    def check_roles(self, roles: Roles, options: InputOptions) -> None:
        """Raise `ConfigError` where the job would misread a column."""
        folder = self.table.output.folder
        for name in (feature.name for feature in self.fit.sparse):
            if name not in roles.sparse and name not in roles.as_dropped and name not in roles.as_exact:
                raise ConfigError(f"--input {folder} has the sparse feature {name!r}. Name it in --sparse or --drop.")
        sentinels = [f"{value:g}" for value in self.fit.missing_values if value not in options.missing_values]
        for name in self.kept if sentinels else ():
            if name in self.fit.layout.spans and roles.allows_feature(name):
                raise ConfigError(
                    f"--input {folder} has kept the feature {name!r} as it came, with {listing(sentinels)} for a "
                    f"missing value. Pass --missing={','.join(sentinels)}."
                )

    def notes(self, roles: Roles) -> Iterator[str]:
        """Warnings of what packing the table again loses."""
        folder, entry, error = self.table.output.folder, self.table.entry, self.table.read_quality().error
        if self.fit.layout.width or self.fit.sparse:
            yield (
                f"The input is decoded from {folder}{f', whose error is {error:.3g}' if error else ''}. The errors of "
                "both packings add up, and the quality and gates of this output are measured against the decoded "
                "values. For the least error, pack the original rows."
            )
        for column in self.table.read_quality().categories:
            if column.unknown and original_name(column.name) not in self.kept and column.name not in roles.as_dropped:
                yield (
                    f"{folder} does not hold the {column.unknown:,} values of {column.name} that its vocabulary lacks, "
                    "so they are missing in this output. To keep them, pack the original rows."
                )
        for role in ("id", "label"):
            if (name := getattr(entry, role)) and not getattr(roles, role) and name not in roles.as_dropped:
                yield f"{folder} has the {role} {name!r}, and this output has no {role}. Pass --{role} {name}."
        if roles.stored is None and (raw := [name for name in self.fit.fit_options.raw if name not in roles.implied]):
            yield f"{folder} stores {listing(raw)} exactly. A new fit does so only with --raw {','.join(raw)}."


@dataclass
class PackedSource(Source[InputShard]):
    """The shards that one or more outputs listed. Reading one that they no longer list raises `DataError`."""

    kind: ClassVar[str] = "featpack"
    fragments: list[InputShard]
    options: InputOptions
    _tables: dict[tuple[str, str], _InputTable] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def find(cls, paths: Sequence[str], options: InputOptions, output: str | None) -> Self | None:
        found = files.parallel_map(output_folder, paths)
        folders = sorted({folder for folder in found if folder}, key=natural_key)
        if not folders:
            return None
        if None in found:
            raise ConfigError(f"--input mixes the output {folders[0]} with other input. Add one of them with --append.")
        if output in folders:
            raise ConfigError(f"--input and --output are both {output}. Give --output a folder of its own.")
        for option in ("snapshot", "where", "id_file", "label_file"):
            if getattr(options, option) is not None:
                raise ConfigError(f"--{option.replace('_', '-')} does not apply to an output such as {folders[0]}.")
        return cls._of([chosen_table(Output(folder), options.member) for folder in folders], options)

    @classmethod
    def _of(cls, tables: list[OutputTable], options: InputOptions) -> Self:
        source = cls([], options)
        for table in tables:
            table.require_rows()
            place = table.output.folder, table.name
            source.fragments += [InputShard(*place, s.path, s.checksum) for s in table.entry.shards if s.rows]
            source._tables[place] = _InputTable(table)
        return source

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any], options: InputOptions) -> Self:
        keys = ("folder", "table", "name", "checksum")
        return cls([InputShard(*(shard[key] for key in keys)) for shard in plain["shards"]], options)

    def to_plain(self) -> dict[str, Any]:
        return {"shards": [{k: v for k, v in asdict(shard).items() if k != "path"} for shard in self.fragments]}

    def identity(self) -> list[Any]:
        return [(shard.path, shard.checksum) for shard in self.fragments]

    def pinned(self) -> dict[str, Any]:
        places = {(shard.folder, shard.table): None for shard in self.fragments}
        names = (folder if table == DEFAULT_TABLE else f"{table} of {folder}" for folder, table in places)
        return {"kind": self.kind, "table": ", ".join(names), "version": None, "filter": None}

    def _open(self, wanted: InputShard) -> tuple[_InputTable, Shard]:
        place = wanted.folder, wanted.table
        if place not in self._tables:
            self._tables[place] = _InputTable(Output(wanted.folder).table(wanted.table))
        if (shard := self._tables[place].shards.get(wanted.key)) is None:
            raise DataError(f"{wanted.folder} has changed since the job was planned: it no longer lists {wanted.name}.")
        return self._tables[place], shard

    def survey(self, roles: Roles) -> Survey[InputShard]:
        members, pieces = dict[_InputTable, list[InputShard]](), []
        for fragment in self.fragments:
            table, shard = self._open(fragment)
            members.setdefault(table, []).append(fragment)
            weight = 4 * table.fit.layout.width * shard.rows + (shard.arrow_bytes or shard.bytes)
            pieces.append(Piece(fragment, 0, shard.rows, weight, shard.rows))
        for table in members:
            table.check_roles(roles, self.options)
        stored = unify([(table.schema, shards) for table, shards in members.items()], roles, lambda *_: True)
        features = {name for table in members for name in table.fit.layout.spans}
        # Like a data frame's index, a column that was passed through is a feature only if it is named in full.
        passed = [name for name in stored.names if name not in features]
        whole = [name for name in passed if not any(used.startswith(f"{name}.") for used in roles.as_used.names)]
        found = survey_by_peeking(self, stored, pieces, replace(roles, exact=(*roles.exact, *whole)))
        found.schema = with_index_columns(found.schema, [name for name in found.schema.names if name not in features])
        found.notes += absence_notes((table.schema.names, shards) for table, shards in members.items())
        found.notes += [note for table in members for note in table.notes(roles)]
        return found

    def cut(self, piece: Piece[InputShard], parts: int) -> list[Piece[InputShard]]:
        return piece.split(parts)

    def read(self, piece: Piece[InputShard], schema: pa.Schema, batch_rows: int) -> Generator[Batch, None, None]:
        table, shard = self._open(piece.fragment)
        batches = table.batches(shard, piece.start, piece.stop, schema.names)
        parts = bounded(part for batch in batches for part in batch.slices(batch_rows))
        yield from map(Conformer(schema, self.options, {}), parts)

    def row_location(self, piece: Piece[InputShard], row: int) -> str:
        return f"{piece.fragment.path}, {row_place(piece.start + row)}"

    def without_packed(self, runs: Mapping[str, Self], requested: InputOptions, roles: Roles) -> Self:
        packed = [(name, shard) for name, run in runs.items() for shard in run.fragments]
        current = {shard.key for shard in self.fragments}
        for name, shard in packed:
            if (shard.folder, shard.table) in self._tables and shard.key not in current:
                raise DataError(
                    f"{shard.folder} no longer holds rows that the run {name} packed from it, or has rewritten "
                    f"their shards. Replace that run with --run-name {name}, or pack all rows again with --overwrite."
                )
        keys = {shard.key for _, shard in packed}
        return replace(self, fragments=[shard for shard in self.fragments if shard.key not in keys])

    def check_duplicates(self, survey: Survey[InputShard], runs: Mapping[str, Self]) -> list[str]:
        folders: dict[tuple[str, str], str] = {}
        for shard in self.fragments:
            if (first := folders.setdefault(shard.key, shard.folder)) != shard.folder:
                return [f"The inputs {first} and {shard.folder} have shards in common, so their rows repeat."]
        return []

    @classmethod
    def reopen(
        cls, runs: Sequence[Self], roles: Roles, paths: Sequence[str], side_files: Mapping[str, str], output: str
    ) -> list[Self]:
        for role in side_files:
            raise ConfigError(f"--{role}-file does not apply, since {output} was packed from another output.")
        if not paths:
            return list(runs)
        if (moved := cls.find(paths, runs[-1].options, output)) is None:
            raise ConfigError(f"--source: {output} was packed from another output, and {paths[0]} is none.")
        by_key = {shard.key: shard for shard in moved.fragments}
        if any(shard.key not in by_key for run in runs for shard in run.fragments):
            return [moved]
        return [replace(moved, fragments=[by_key[s.key] for s in run.fragments], options=run.options) for run in runs]


register(PackedSource)
