"""The `Source` protocol for tables that keep versions. The protocol's docstrings say what its methods do."""

import shlex
from abc import abstractmethod
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar, Self

import pyarrow as pa
from pydantic import ConfigDict, TypeAdapter

from ....quantization.errors import ConfigError, DataError, listing
from ...base.records import decode_schema
from ...errors import AccessDeniedError
from ...filesystems import files
from ..files.format import row_place
from ..matrices import shapes_of, with_shapes
from ..options import InputOptions, Roles
from ..peeking import survey_by_peeking
from ..reshape import Conformer
from ..sizes import bounded
from ..source import Batch, Piece, Source, Survey
from ..structs import holders
from ..unify import simple_type
from .appending import Comparison, compare
from .filters import check_filter, enclosed, named_columns
from .libraries import own_path
from .records import Commit, Compaction, Part, Pin, digest

TablePiece = Piece[Part]
_STORED = TypeAdapter(tuple[Pin, list[Part], list[Compaction], list[str]], config=ConfigDict(defer_build=True))
_STORED_KEYS = ("pin", "parts", "compactions", "outdated")
# The libraries parse and evaluate a chain of ORs recursively.
_FILTERS_AT_ONCE = 32


def has_files(folder: str, suffixes: str | tuple[str, ...] = "") -> bool:
    """Whether a folder has such a file. False without the right to look, which the search for files then reports."""
    if files.is_remote(folder) and not files.extra_for(folder):
        return False
    with suppress(AccessDeniedError, PermissionError):
        return any(file.path.endswith(suffixes) for file in files.filesystem(folder).walk(folder))
    return False


@dataclass
class TableSource(Source[Part]):
    """One version of a table, or the parts of it that an append has to pack. A subclass knows one format."""

    kind: ClassVar[str]
    options: InputOptions
    pin: Pin
    fragments: list[Part] = field(default_factory=list)
    compactions: list[Compaction] = field(default_factory=list)
    """Those that an append had to undo. Later appends need them too, when the table's history may have expired."""
    outdated: list[str] = field(default_factory=list)
    """The keys of earlier runs' parts that an upsert found changed or gone."""
    takes_changes: bool = False
    """On the driver: whether this is an upsert."""
    opened: Any = field(default=None, repr=False, compare=False)
    """On the driver: the library's own object for the table."""

    @classmethod
    @abstractmethod
    def recognizes(cls, path: str) -> bool:
        """Whether an absolute path or URL names a table of this format. It needs no library."""

    @classmethod
    @abstractmethod
    def open(cls, path: str, options: InputOptions) -> Self:
        """Pin the version that `options` ask for, without its parts."""

    @abstractmethod
    def parts(self, version: int, where: str | None) -> list[Part]:
        """A version's parts, oldest first, without those that the filter rules out. Only on the driver."""

    @abstractmethod
    def compacting_commits(self, since: Pin) -> tuple[list[Commit], bool]:
        """The compactions since an earlier pin, and whether the table still has all its history since then."""

    @abstractmethod
    def pieces(self, parts: list[Part]) -> list[TablePiece]:
        """The parts' pieces. Raises `DataError` for a part that cannot be read."""

    @abstractmethod
    def stored_batches(
        self, piece: TablePiece, names: Sequence[str], batch_rows: int
    ) -> Generator[pa.RecordBatch, None, None]:
        """The piece's rows that are not deleted and pass the filter, with the table's columns that hold `names`."""

    @abstractmethod
    def position(self, piece: TablePiece, row: int) -> int:
        """Where in its part a row of `stored_batches` is, counting the rows that are left out."""

    @property
    @abstractmethod
    def column_keys(self) -> Mapping[str, object]:
        """By dotted name, what tells a column or a struct's field from another that later takes its name."""

    @property
    def name(self) -> str:
        """The table, for messages."""
        return f"the {self.kind.title()} table {self.pin.table}"

    @property
    def where(self) -> str | None:
        """The filter."""
        return self.options.where and self.options.where.strip()

    @cached_property
    def columns(self) -> pa.Schema:
        """The table's columns at the pinned version."""
        return decode_schema(self.pin.columns)

    @classmethod
    def table_path(cls, paths: Sequence[str]) -> str | None:
        """The absolute path or URL, if `paths` name one table of this format."""
        named = [files.absolute(path) for path in paths if not path.startswith("@")]
        return named[0] if len(named) == len(paths) == 1 and cls.recognizes(named[0]) else None

    @classmethod
    def _pinned_table(cls, paths: Sequence[str], options: InputOptions) -> Self | None:
        if (path := cls.table_path(paths)) is None:
            return None
        for role in options.side_files:
            raise ConfigError(f"--{role}-file goes by position, which a table's rows do not keep. Use --{role} COLUMN.")
        check_filter(options.where or "")
        source = cls.open(path, options)
        source.fragments = source.parts(source.pin.version, source.where)
        return source

    @classmethod
    def find(cls, paths: Sequence[str], options: InputOptions, output: str | None) -> Self | None:
        if (source := cls._pinned_table(paths, options)) is None:
            return None
        if output and f"{output}/".startswith(f"{source.pin.folder}/"):
            raise ConfigError(
                f"--output {output} is in the folder of {source.name}, whose clean-up would delete it. "
                "Give --output a folder of its own."
            )
        if not source._has_rows(source.fragments):
            passing = f" that pass --where {source.where}" if source.where else ""
            raise DataError(f"{source.name} has no rows{passing} at version {source.pin.version}.")
        return source

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any], options: InputOptions) -> Self:
        return cls(options, *_STORED.validate_python([plain[key] for key in _STORED_KEYS]))

    def to_plain(self) -> dict[str, Any]:
        stored = _STORED.dump_python(
            (self.pin, self.fragments, self.compactions, self.outdated), mode="json", exclude_defaults=True
        )
        return dict(zip(_STORED_KEYS, stored, strict=True))

    def identity(self) -> list[Any]:
        keys = [(part.key, part.added_files) for part in self.fragments]
        return [self.kind, self.pin.table, self.pin.version, self.where, digest(self.pin.columns, keys)]

    def pinned(self) -> dict[str, Any]:
        return {"kind": self.kind, "table": self.pin.table, "version": self.pin.version, "filter": self.where}

    def survey(self, roles: Roles) -> Survey[Part]:
        pieces = self.pieces(self.fragments)
        typed = pa.schema((column.name, column.type) for column in self.columns)
        stored = with_shapes(pa.schema((field.name, simple_type(field.type)) for field in typed), shapes_of(typed))
        return survey_by_peeking(self, stored, pieces, roles)

    def cut(self, piece: TablePiece, parts: int) -> list[TablePiece]:
        return piece.split(parts)

    def read(self, piece: TablePiece, schema: pa.Schema, batch_rows: int) -> Generator[Batch, None, None]:
        with closing(self.stored_batches(piece, schema.names, batch_rows)) as batches:
            yield from map(Conformer(schema, self.options, {}), bounded(map(Batch, filter(len, batches))))

    def row_location(self, piece: TablePiece, row: int) -> str:
        return f"{piece.fragment.path}, {row_place(self.position(piece, row))}"

    def _has_rows(self, parts: list[Part]) -> bool:
        for part in reversed(parts):  # A filter more often asks for recent rows.
            for piece in self.pieces([part]):
                with closing(self.stored_batches(piece, [], 1024)) as batches:
                    if piece.rows or any(map(len, batches)):
                        return True
        return False

    def is_same_table(self, run: Self) -> bool:
        return self.pin.table_id == run.pin.table_id

    def _runs_on_this_table(self, runs: Mapping[str, Source[Any]]) -> dict[str, Self]:
        """With the paths of the table's present place. Runs from one place read one table, or one was refused."""
        same_kind = {name: run for name, run in runs.items() if isinstance(run, type(self))}
        places: set[str] = set()
        for run in reversed(same_kind.values()):
            if run.pin.folder not in places and self.is_same_table(run):
                places.add(run.pin.folder)
        return {name: run._moved_to(self.pin) for name, run in same_kind.items() if run.pin.folder in places}

    def _moved_to(self, pin: Pin) -> Self:
        def moved(parts: list[Part]) -> list[Part]:
            old = self.pin.folder
            return [replace(p, path=pin.folder + p.path[len(old) :]) if p.path.startswith(old) else p for p in parts]

        compactions = [replace(each, before=moved(each.before)) for each in self.compactions]
        place = replace(self.pin, table=pin.table, folder=pin.folder, catalog_io=pin.catalog_io)
        return replace(self, pin=place, fragments=moved(self.fragments), compactions=compactions)

    def without_packed(self, runs: Mapping[str, Self], requested: InputOptions, roles: Roles) -> Self:
        on_this_table = self._runs_on_this_table(runs)
        for name, run in runs.items():
            same_place = isinstance(run, TableSource) and (
                run.pin.table == self.pin.table or run.pin.folder == self.pin.folder
            )
            if same_place and name not in on_this_table:
                raise DataError(
                    f"--append: {self.name} has been replaced by another table since the run {name} packed it. "
                    "Pack the new table with --overwrite."
                )
        for name, run in on_this_table.items():
            self._check_same_keys(name, run, roles)
        same_filter = {name: run for name, run in on_this_table.items() if run.where == self.where}
        if not same_filter:
            return self
        # A backfill may ask for a version from before some of the runs. Otherwise that is a rollback.
        later = {
            name: run for name, run in same_filter.items() if self.options.snapshot and run.pin.order > self.pin.order
        }
        earlier = {name: run for name, run in same_filter.items() if name not in later}
        found = self._compare(earlier) if earlier else compare(self.fragments, (), ())
        later_keys = {part.key for run in later.values() for part in run.fragments}
        gained = [part for part in found.gained if part.key not in later_keys]
        if later and gained:
            self._check_backfill(gained, same_filter)
        known = {compaction.version for run in same_filter.values() for compaction in run.compactions}
        compactions = [compaction for compaction in found.undone if compaction.version not in known]
        return replace(
            self,
            fragments=gained if self._has_rows(gained) else [],
            compactions=compactions,
            outdated=[part.key for part in found.lost] * self.takes_changes,
        )

    def with_changes(self, runs: Mapping[str, Self], requested: InputOptions, roles: Roles) -> tuple[Self, list[str]]:
        source = replace(self, takes_changes=True).without_packed(runs, requested, roles)
        outdated = set(source.outdated)
        return source, [name for name, run in runs.items() if any(part.key in outdated for part in run.fragments)]

    def _check_same_keys(self, run_name: str, run: Self, roles: Roles) -> None:
        """Dropping a column and adding another of its name changes every row, but no file that a run has read."""
        then, filtered = run.column_keys, named_columns(run.where or "", run.column_keys)
        for name in (name for name, key in self.column_keys.items() if then.get(name, key) != key):
            enclosing = [*holders([name]), name]
            if any(each in roles.as_used or roles.stored_type(each) or each in filtered for each in enclosing):
                raise DataError(
                    f"--append: the column {name!r} of {self.name} has been replaced by another of that name since "
                    f"the run {run_name} read it at version {run.pin.version}, so the packed rows are out of date. "
                    "Pack the table again with --overwrite in place of --append."
                )

    def _compare(self, runs: Mapping[str, Self], pending: Sequence[Part] = ()) -> Comparison:
        """This version against the runs' parts and any `pending` ones. Raises `DataError` if it has lost rows."""
        by_age = sorted(runs.values(), key=lambda run: run.pin.order)
        first, last = by_age[0].pin, by_age[-1].pin
        packed: list[Part] = []
        for run in by_age:
            if outdated := set(run.outdated):
                packed = [part for part in packed if part.key not in outdated]
            packed += run.fragments
        packed += pending
        known = {compaction.version: compaction for run in by_age for compaction in run.compactions}
        found, has_history = compare(self.fragments, packed, known.values()), True
        # The runs have recorded the compactions up to the last one's version, unless a run has been replaced since.
        for since in (last, first) if first != last else (last,):
            if found.lost:
                commits, complete = self.compacting_commits(since)
                has_history &= complete or since != last
                known |= {each.version: self._compaction(each) for each in commits if each.version not in known}
                found = compare(self.fragments, packed, known.values())
        if not self.takes_changes and (lost := {part.key: part for part in found.lost if self._had_rows(part)}):
            names = [name for name, run in runs.items() if any(part.key in lost for part in run.fragments)]
            left = [part for name in names for part in runs[name].fragments if part.key not in lost]
            # A run cannot be replaced by one without rows.
            replaceable = names[0] if len(names) == 1 and any(map(self._had_rows, left + found.gained)) else None
            raise self._changed_rows(last, list(lost.values()), replaceable, has_history)
        return found

    def _compaction(self, commit: Commit) -> Compaction:
        old, new = ({p.key: p for p in self.parts(version, self.where)} for version in (commit.parent, commit.version))
        before, after = [old[key] for key in old if key not in new], [new[key] for key in new if key not in old]
        return Compaction(commit.version, commit.order, before, after)

    def _had_rows(self, part: Part) -> bool:
        """False if a run read the part, but the filter let none of its rows through."""
        with suppress(DataError):
            return not part.filtered or self._has_rows([part])
        return True

    def _changed_rows(self, last: Pin, lost: list[Part], run: str | None, has_history: bool) -> DataError:
        problem = (
            f"rows that are packed were changed or deleted in {self.name} between version {last.version} and version "
            f"{self.pin.version}, in {listing((part.path for part in lost), 2)}."
        )
        if not has_history:
            problem += " They may only have been compacted, but the table has no history from that version to tell."
        where = f" --where {shlex.quote(self.where)}" if self.where else ""
        one_run = f", or replace the run that has those rows with --append{where} --run-name {run}" if run else ""
        return DataError(
            f"--append: {problem} --upsert takes in changed rows by their ids, and leaves deleted ones to `featpack "
            f"delete`. Or pack the table again with --overwrite in place of --append{one_run}."
        )

    def _check_backfill(self, gained: list[Part], runs: Mapping[str, Self]) -> None:
        """Parts of an old version are new to the output only if the last run's version has them beside all others."""
        name, last = max(runs.items(), key=lambda item: item[1].pin.order)
        then = self.open(self.pin.table, self.options.replace(snapshot=str(last.pin.version)))
        then.fragments = then.parts(last.pin.version, self.where)
        try:
            then._compare(runs, gained)
        except DataError:
            raise DataError(
                f"--append: the run {name} has packed version {last.pin.version} of {self.name}, which may hold rows "
                f"of the older version {self.pin.version}. Leave --snapshot out, or pack that version with --overwrite."
            ) from None

    def check_duplicates(self, survey: Survey[Part], runs: Mapping[str, Self]) -> list[str]:
        on_this_table, paths = self._runs_on_this_table(runs), {own_path(part.path) for part in self.fragments}
        for name, run in runs.items():
            if name not in on_this_table and (shared := paths & {own_path(each.path) for each in run.fragments}):
                raise DataError(
                    f"--append: the run {name} has packed {min(shared)}, a file of {self.name}, so its rows would be "
                    "there twice. Pack the table with --overwrite, or append it all the same with --allow-duplicates."
                )
        others = {run.where: name for name, run in on_this_table.items() if run.where != self.where}
        filters = iter(others)
        while group := list(islice(filters, _FILTERS_AT_ONCE)):
            if self._overlaps(group):
                where = next(where for where in group if self._overlaps([where]))
                was, now = (f"--where {text}" if text else "no --where" for text in (where, self.where))
                raise ConfigError(
                    f"--append: the run {others[where]} read {self.name} with {was}, and some rows that pass {now} "
                    "pass that too, so they could be there twice. Keep that filter, give one that shares no rows with "
                    "it, or pack the table again with --overwrite."
                )
        return []

    def _overlaps(self, filters: list[str | None]) -> bool:
        """Whether a row that this source reads passes one of the filters."""
        if None in filters:
            return True
        where = enclosed(" OR ".join(enclosed(str(text)) for text in filters))
        where = f"{enclosed(self.where)} AND {where}" if self.where else where
        possible = {part.key for part in self.parts(self.pin.version, where)}
        parts = [part for part in self.fragments if part.key in possible or part.version != self.pin.version]
        both = replace(self, options=self.options.replace(where=where))
        return both._has_rows([replace(part, filtered=True) for part in parts])

    @classmethod
    def reopen(
        cls, runs: Sequence[Self], roles: Roles, paths: Sequence[str], side_files: Mapping[str, str], output: str
    ) -> list[Self]:
        for role in side_files:
            raise ConfigError(f"--{role}-file: the output was packed from a table, which has its own {role}s.")
        if not paths:
            return list(runs)
        if (found := cls._pinned_table(paths, runs[-1].options.without("snapshot"))) is None:
            raise ConfigError(f"--source: {paths[0]} is not a {cls.kind.title()} table.")
        named = {str(index): run for index, run in enumerate(runs)}
        moved = found._runs_on_this_table(named)
        return list((named | moved).values()) if moved else [found]
