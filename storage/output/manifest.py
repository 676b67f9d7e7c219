"""`manifest.json`: the one file that says what an output holds. Writing it is the commit."""

import json
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Annotated, Any

import pyarrow as pa
from pydantic import AfterValidator, Field, ValidationError, model_validator

from ..base.records import FORMAT_VERSION, Record, SparingRecord, decode_schema
from ..errors import FormatVersionError, ManifestError
from ..table.roles import Edges

MANIFEST = "manifest.json"
DEFAULT_TABLE = "default"
_WRONG_ROWS = "the shards' rows do not add up to the stated rows"


def _inside(path: str) -> str:
    if {"", ".", ".."} & set(path.split("/")) or set(path) & set("\\:\0"):
        raise ValueError(f"the path {path!r} leaves the output folder")
    return path


RelativePath = Annotated[str, AfterValidator(_inside)]
Count = Annotated[int, Field(ge=0, lt=2**62)]


class Shard(Record):
    """One file of packed rows."""

    path: RelativePath
    rows: Count
    bytes: Count
    checksum: str
    tag: str
    """Also stored in the shard, so that one of the same size cannot take its place unnoticed."""
    staged: RelativePath | None = None
    """Where the file lies until it is moved to `path`, just after the commit."""
    first_id: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    """The first row's id, if the shard's ids are known to be integers that count up by one."""
    arrow_bytes: Count | None = None
    """The size of its rows as Arrow batches. The first release did not record it."""


class Removed(Record):
    """The rows that a run has lost since it was packed. Its statistics and errors still count them."""

    deleted: Count = 0
    superseded: Count = 0
    """By rows with the same ids in later runs."""
    rows: RelativePath
    """An Arrow file with each one's `row` in the run as it was packed, and whether it `is_deleted`."""


class Run(SparingRecord):
    """The rows that one job added to a table."""

    omitted_if_empty = ("removed", "upserted_rows", "guarded")

    name: str
    request: str
    """A hash of the job's config and input files."""
    rows: Count
    rejected: Count = 0
    rejects: list[RelativePath] = Field(default_factory=list)
    replaced_rows: Count | None = None
    """The rows of the earlier run of this name, if there was one."""
    upserted_rows: Count = 0
    """The rows of earlier runs that it superseded."""
    removed: Removed | None = None
    guarded: bool = False
    """Whether input under its name may hold rows that were deleted from another run, or from one that it replaced."""
    fit_rows: Count | None = None
    """If the run made its fit from a sample, the rows in that."""
    lean: bool = False
    """Whether the run keeps no statistics. `summaries` is then a placeholder."""
    null_columns: list[str] | None = None
    """The passed-through columns of integers, booleans or times that have a null. The first release has no record."""
    source: dict[str, Any] | None = None
    """The `kind`, `table`, `version` and `filter` of the input that it read. None for files."""
    plan: RelativePath
    summaries: RelativePath
    quality: RelativePath
    shards: list[Shard]
    """Those whose first row is one of the run's. After a compaction, the last may go on into later runs."""

    @property
    def deleted(self) -> int:
        """The rows that were deleted from it by id."""
        return self.removed.deleted if self.removed else 0

    @property
    def superseded(self) -> int:
        """The rows that it has lost to upserts."""
        return self.removed.superseded if self.removed else 0

    @property
    def packed_rows(self) -> int:
        """The rows that it had when it was packed."""
        return self.rows + self.deleted + self.superseded


class DroppedRun(Record):
    """A run that has no rows left. It is remembered so that an append does not pack its input again."""

    name: str
    request: str
    plan: RelativePath
    place: Count
    """Its index among all the table's runs, dropped or not."""
    packed_rows: Count
    rejected: Count = 0
    deleted: Count = 0
    """As in `Run`. The rest of its rows were superseded, or went when the run was deleted by name."""
    superseded: Count = 0
    guarded: bool = False

    @property
    def rows(self) -> int:
        """It has none."""
        return 0


History = list[Run | DroppedRun]
"""All the runs that a table has had, in order."""


def has_deletions(run: Run | DroppedRun) -> bool:
    """Whether the run was deleted whole, or any of its rows by id."""
    return run.rows + run.superseded < run.packed_rows


def is_guarded(run: Run | DroppedRun) -> bool:
    """Whether packing the run's input again could bring deleted rows back."""
    return run.guarded or has_deletions(run)


def spans_of(parts: Sequence[Shard] | Sequence[Run]) -> list[range]:
    """The row numbers of consecutive shards or runs."""
    return [range(*ends) for ends in pairwise(accumulate((part.rows for part in parts), initial=0))]


def history_keys(history: History) -> dict[str, Any]:
    """The keys of a `TableEntry` that hold a history."""
    runs = [run for run in history if isinstance(run, Run)]
    dropped = [run.model_copy(update={"place": at}) for at, run in enumerate(history) if isinstance(run, DroppedRun)]
    return {"rows": sum(run.rows for run in runs), "runs": runs, "dropped_runs": dropped}


class TableEntry(SparingRecord):
    """One table's columns, runs and metadata files."""

    omitted_if_empty = ("dropped_runs",)

    fit_id: str
    rows: Count
    bytes_per_row: Count
    format: str
    packed_column: str
    id: str | None = None
    label: str | None = None
    edges: Edges | None = None
    left_out: list[str] | None = None
    """The input's numeric columns that are not features. Earlier releases did not record them."""
    arrow_schema: str
    """The shards' Arrow schema, as a base64 IPC message."""
    fit: RelativePath
    fit_rows: Count | None = None
    """If the fit was made from a sample of this table's input, the rows in that."""
    lean: bool = False
    """Whether any of the rows lack statistics. The paths of the table's own then all name a placeholder."""
    summaries: RelativePath
    quality: RelativePath
    schema_pbtxt: RelativePath
    statistics_pb: RelativePath
    class_means: RelativePath | None = None
    companions: dict[RelativePath, str] = Field(default_factory=dict)
    """Text files for other projects' readers, by path. They are written just after the commit."""
    runs: list[Run]
    dropped_runs: list[DroppedRun] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_rows(self) -> "TableEntry":
        starts = (span.start for span in spans_of(self.shards))
        placed = (next(starts) in span or not shard.rows for run, span in self.run_spans() for shard in run.shards)
        if not (all(placed) and self.rows == sum(run.rows for run in self.runs) == sum(s.rows for s in self.shards)):
            raise ValueError(_WRONG_ROWS)
        if len({shard.path for shard in self.shards}) != len(self.shards):
            raise ValueError("a shard is listed twice")
        return self

    @property
    def shards(self) -> list[Shard]:
        """The shards of all runs, in row order."""
        return [shard for run in self.runs for shard in run.shards]

    def shard_spans(self) -> list[tuple[Shard, range]]:
        """Each shard with its row numbers."""
        return list(zip(shards := self.shards, spans_of(shards), strict=True))

    def run_spans(self) -> list[tuple[Run, range]]:
        """Each run with its row numbers."""
        return list(zip(self.runs, spans_of(self.runs), strict=True))

    def history(self) -> History:
        """`runs`, with the dropped ones in their places."""
        history: History = [*self.runs]
        for run in sorted(self.dropped_runs, key=lambda run: run.place):
            history.insert(run.place, run)
        return history

    def span_of(self, name: str) -> range:
        """A run's row numbers. For a dropped run or a new name, the empty range where its rows would go."""
        start = 0
        for run in self.history():
            if run.name == name:
                return range(start, start + run.rows)
            start += run.rows
        return range(start, start)

    @property
    def removed_rows(self) -> int:
        """The deleted and superseded rows that the table's statistics, class means and errors still count."""
        return sum(run.packed_rows - run.rows for run in self.runs)

    @property
    def shares_shards(self) -> bool:
        """Whether a shard holds rows of several runs."""
        return any(run.rows != sum(shard.rows for shard in run.shards) for run in self.runs)

    @property
    def null_columns(self) -> list[str] | None:
        """The `null_columns` of all runs, or None unless each has a record of them."""
        recorded = [run.null_columns for run in self.runs]
        return None if None in recorded else sorted({name for names in recorded for name in names or ()})

    @property
    def format_version(self) -> int:
        """The lowest version of the stored format that can express these runs."""
        return 2 if self.shares_shards or self.dropped_runs or self.removed_rows else 1

    @property
    def shard_schema(self) -> pa.Schema:
        """`arrow_schema`, decoded."""
        return decode_schema(self.arrow_schema)

    def merged_paths(self) -> set[str]:
        """The large files that can be made again from the runs' statistics. They go once a commit replaces them."""
        if self.lean or not self.runs or self.summaries in {run.summaries for run in self.runs}:
            return set()
        return set(filter(None, (self.summaries, self.class_means)))

    def metadata_paths(self) -> Iterator[str]:
        """The relative paths of the table's files other than shards."""
        yield from (self.fit, fit_arrays_path(self.fit), self.summaries, self.quality)
        yield from filter(None, (self.schema_pbtxt, self.statistics_pb, self.class_means))
        for run in self.runs:
            yield from (run.plan, run.summaries, run.quality, *run.rejects)
            if run.removed:
                yield run.removed.rows
        yield from (run.plan for run in self.dropped_runs)


class Manifest(SparingRecord):
    """The content of `manifest.json`. Writing it commits a job."""

    omitted_if_empty = ("retired", "previous", "has_deletions")

    format_version: int = 1
    featpack_version: str
    job: str
    request: str
    rows: Count
    config: dict[str, Any]
    tables: dict[str, TableEntry] = Field(min_length=1)
    checksums: dict[RelativePath, str]
    """Of every file but the shards, which carry their own."""
    withdrawn: list[RelativePath] = Field(default_factory=list)
    """An earlier manifest's unwanted statistics and its files for other projects' readers. They go after the commit."""
    retired: dict[RelativePath, RelativePath] = Field(default_factory=dict)
    """The shards among `withdrawn` that open readers may still need, and the staged names that they go back to."""
    previous: RelativePath | None = None
    """A copy of the last manifest whose shards were rewritten. It is there until `clean` removes those shards."""
    has_deletions: bool = False
    """Whether anything was ever deleted, so that `clean` must also look for it in reports and abandoned jobs."""

    @model_validator(mode="after")
    def _check_version(self) -> "Manifest":
        if any(table.format_version > self.format_version for table in self.tables.values()):
            raise ValueError(_WRONG_ROWS)
        return self

    def listed_paths(self) -> set[str]:
        """Every file that the manifest needs, under any name that it may have just now."""
        paths = set(self.checksums)
        for table in self.tables.values():
            paths.update(table.metadata_paths(), table.companions)
            paths.update(path for shard in table.shards for path in (shard.path, shard.staged) if path)
        return paths

    def to_bytes(self) -> bytes:
        """The manifest as JSON."""
        return self.model_dump_json(indent=1).encode()

    @classmethod
    def parse(cls, content: bytes, path: str) -> "Manifest":
        """Validate the JSON read from `path`. Raises `ManifestError`, or `FormatVersionError` if it is too new."""
        try:
            tree = json.loads(content)
            version = tree["format_version"]
            if version > FORMAT_VERSION:
                raise FormatVersionError(
                    f"{path} has format version {version}, and this featpack reads up to {FORMAT_VERSION}. "
                    "Upgrade featpack."
                )
            return cls.model_validate(tree)
        except FormatVersionError:
            raise
        except ValidationError as error:
            first = error.errors()[0]
            problem = f"{'.'.join(map(str, first['loc']))}: {first['msg'].removeprefix('Value error, ')}"
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            problem = f"{type(error).__name__}: {error}"
        raise ManifestError(f"{path} is damaged, or is not a featpack manifest ({problem}).")


def fit_arrays_path(fit_path: str) -> str:
    """The path of the `.npz` file beside a fit's JSON."""
    return fit_path.removesuffix(".json") + ".npz"
