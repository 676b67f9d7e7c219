"""The part of a plan that changes rows which are already packed, and the records that its steps pass on."""

from typing import Literal

from pydantic import Field

from ..base.records import Record
from ..output.manifest import Shard


class TableEdit(Record):
    """What is to become of one table's packed rows."""

    name: str
    ids: Literal["file", "runs", "new"] | None = None
    """The ids to look for: those that the user listed, those of `dropped_runs`, or those of the job's new run."""
    dropped_runs: list[str] = Field(default_factory=list)
    new_run: str | None = None
    """The run that the job packs. It replaces any run of that name."""
    upsert: bool = False
    """Whether new rows supersede the rows of earlier runs that have their ids."""
    later_wins: bool = False
    """Whether new rows are themselves superseded by the rows of later runs."""
    guarded_run: str | None = None
    """A run that had rows deleted, and whose input the job reads again. No new row may then have an unknown id."""
    format: str | None = None
    """Another format for all the shards."""
    shard_bytes: int | None = None
    """Merge small shards up to this size."""
    lean: bool = False


class Edit(Record):
    """A delete, a compaction, or what an append does to earlier rows."""

    tables: list[TableEdit]
    listed_ids: int = 0
    """The number of ids in the job's file of them."""
    header: str | None = None
    """The user's file of ids, if its header might be an id. The header is then the last of the listed ids."""
    with_edges: bool = False
    units: int = 1
    """About how many workers the edit can keep busy."""
    weight: int = 0
    """The bytes of the shards to rewrite, if that is known beforehand."""

    def of(self, table: str) -> TableEdit | None:
        """The edit of the named table."""
        return next((edit for edit in self.tables if edit.name == table), None)


class Search(Record):
    """One shard's columns, to be looked up among the `ids` of the table `ids_of`."""

    table: str
    shard: int
    """Its number in the table, or in the job's new run if it `is_new`."""
    is_new: bool = False
    columns: list[str]
    ids_of: str
    hits: str | None = None
    """Once searched, the arrays `rows` of the shard and `ids`, the numbers of their ids. None if there is no hit."""


class Rewrite(Record):
    """One shard to write: the rows from `start` to `stop` of consecutive `sources`, but for those `removed`."""

    number: int
    table: str
    first: int
    """The number of the first source in the table, or in the job's new run if it `is_new`."""
    is_new: bool = False
    sources: list[Shard]
    start: int
    stop: int
    rows: int
    """How many are left."""
    removed: str | None = None
    """The array `rows`, which ascend and count from the first source's first row."""


class Rewritten(Record):
    """A finished `Rewrite`."""

    number: int
    shard: Shard
    labels: list[bool | int | str] = Field(default_factory=list)
    """The classes of the removed rows."""


class RunRemoval(Record):
    """The rows that a job removes from one run."""

    count: int
    rows: str
    """The array `rows`, which ascend and count from the run's first row."""


class TableChange(Record):
    """What a job did to one table, or in a dry run would do."""

    rows: int
    """The table's rows afterwards."""
    added_rows: int = 0
    removed_rows: int = 0
    """Deleted, superseded or in a replaced run."""
    dropped_runs: list[str] = Field(default_factory=list)
    """The runs that were deleted whole, or have lost their last row."""
    shards_replaced: int = 0
    """Earlier shards that the table no longer has."""
    shards_written: int = 0
    """Shards that were written in their place."""


class TableDecision(Record):
    """How one table's shards and runs change."""

    change: TableChange
    replaced: list[int] = Field(default_factory=list)
    """The numbers of the shards that go. Their remaining rows are in rewrites."""
    removals: dict[str, RunRemoval] = Field(default_factory=dict)
    """By the name of the run."""


class Decision(Record):
    """All that an edit does, once the shards have been searched."""

    tables: dict[str, TableDecision]
    rewrites: list[Rewrite]
    not_found: list[int] = Field(default_factory=list)
    """The numbers of the listed ids that no row has."""


class Outcome(Record):
    """`change.json`: what an edit did. It holds no id."""

    tables: dict[str, TableChange]
    not_found: list[int]
    warnings: list[str]
