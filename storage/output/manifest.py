"""`manifest.json`: the one file that says what an output holds. Writing it is the commit."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import pyarrow as pa
from pydantic import AfterValidator, Field, ValidationError, model_validator

from ..base.records import FORMAT_VERSION, Record, decode_schema
from ..errors import FormatVersionError, ManifestError
from ..table.roles import Edges

MANIFEST = "manifest.json"
DEFAULT_TABLE = "default"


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


class Run(Record):
    """The rows that one job added to a table."""

    name: str
    request: str
    """A hash of the job's config and input files."""
    rows: Count
    rejected: Count = 0
    rejects: list[RelativePath] = Field(default_factory=list)
    replaced_rows: Count | None = None
    """The rows of the earlier run of this name, if there was one."""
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


class TableEntry(Record):
    """One table's columns, runs and metadata files."""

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

    @model_validator(mode="after")
    def _check_rows(self) -> "TableEntry":
        counts = [(run.rows, sum(shard.rows for shard in run.shards)) for run in self.runs]
        if any(stated != held for stated, held in [*counts, (self.rows, sum(run.rows for run in self.runs))]):
            raise ValueError("the shards' rows do not add up to the stated rows")
        if len({shard.path for shard in self.shards}) != len(self.shards):
            raise ValueError("a shard is listed twice")
        return self

    @property
    def shards(self) -> list[Shard]:
        """The shards of all runs, in row order."""
        return [shard for run in self.runs for shard in run.shards]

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


class Manifest(Record):
    """The content of `manifest.json`. Writing it commits a job."""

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
