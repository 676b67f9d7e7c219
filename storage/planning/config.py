"""The options that decide a job's result."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from ...quantization.base.options import ByName, FitOptions, Names, Options
from ...quantization.errors import ConfigError, did_you_mean
from ..filesystems.buckets import Access
from ..output.manifest import DEFAULT_TABLE
from ..sources import InputOptions
from ..table.roles import ColumnRoles

_SIZES = {"bits", "bytes_per_row", "target_error"}


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


PathText = Annotated[str, BeforeValidator(_as_text), StringConstraints(min_length=1)]
Paths = Annotated[list[PathText], BeforeValidator(_as_list)]
ShardFormatName = Literal["arrow", "parquet", "tfrecord", "tfrecord-gzip", "tfrecord-zlib"]
Share = Annotated[float, Field(ge=0, le=1)]


class AccessOptions(Options):
    """How to reach object stores. Every command takes these."""

    anonymous: Names = Field(default_factory=list)
    """Public buckets to read without credentials, such as s3://NAME."""
    requester_pays: Names = Field(default_factory=list)
    """Buckets that charge their readers, and whose charges you accept."""
    billing_project: str | None = None
    """The Google Cloud project that pays for gs:// buckets in --requester-pays."""

    @property
    def access(self) -> Access:
        """How to authenticate to object stores, and who pays for requests."""
        return Access.parse(self.anonymous, self.requester_pays, self.billing_project)


class TableConfig(InputOptions, FitOptions, ColumnRoles):
    """What can differ between the tables of one job."""

    input: Paths = Field(default_factory=list)
    """A file, folder or glob. May repeat."""
    fit: PathText | None = None
    """Skip pass 1 and use the fit of this earlier output."""
    statistics: Paths = Field(default_factory=list)
    """Skip pass 1 and fit from the merged statistics of these earlier outputs. May repeat."""
    fit_rows: int | None = Field(default=None, ge=1)
    """Fit on about this many rows from all over the input, and then read it once rather than twice."""
    lean: bool = False
    """Keep no input row, and no statistics for a later refit, plan or report."""
    format: ShardFormatName = "arrow"
    """The shards' format."""
    num_shards: int | None = Field(default=None, ge=1, le=100_000)
    """Write exactly this many shards."""
    on_bad_row: Literal["fail", "skip"] = "fail"
    """With skip, bad rows go to a rejects file."""
    max_bad_share: Share = 0.05
    """The largest share of rows that skip may reject."""
    max_clipped: ByName[Share] = None
    """Publish nothing if a feature has a larger share of clipped values. By feature: 0.01,price=0.1,time=off."""
    max_error: ByName[Annotated[float, Field(ge=0)]] = None
    """Publish nothing if a feature has a larger error on the scale of its fit. By feature: 0.05,price=0.2,time=off."""

    @model_validator(mode="after")
    def _name_side_columns(self) -> Self:
        for role in ("id", "label"):
            if getattr(self, f"{role}_file", None) and not getattr(self, role):
                setattr(self, role, role)
        return self

    def given(self, group: type[Options]) -> dict[str, Any]:
        """The options of one group that were set, as JSON values."""
        return self.subset(group).to_plain()


class JobConfig(TableConfig):
    """A job's tables and its output. With `tables`, the other table options are their defaults."""

    output: PathText | None = None
    """The output folder."""
    tables: dict[Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")], TableConfig] = Field(default_factory=dict)
    """Several tables by name, such as a graph's nodes and edges."""
    overwrite: bool = False
    """Replace an existing output. It stays readable until the new one is complete."""
    append: bool = False
    """Add the input files that the output lacks, under its fit."""
    upsert: bool = False
    """Append, and remove the earlier rows that have the new rows' ids."""
    restore_deleted: bool = False
    """Go ahead even if the input could hold rows that were deleted from the output."""
    run_name: str | None = Field(default=None, min_length=1)
    """Name these rows, so that a later --append of the same name replaces them."""
    allow_duplicates: bool = False
    """Append files even if the output holds the same content under other paths."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.overwrite and (self.append or self.upsert):
            raise ValueError(f"--overwrite and --{'upsert' if self.upsert else 'append'} exclude each other.")
        if self.upsert and not self.append:
            self.append = True
        if self.tables and self.input:
            raise ValueError("give `input` for each of `tables`, not beside them.")
        if "jobs" in self.tables:
            raise ValueError("a table cannot be named 'jobs'.")
        return self

    def table_configs(self) -> dict[str, TableConfig]:
        """Each table's options in full, with the node tables of its edges settled."""
        shared = self.subset(TableConfig)
        if not self.tables:
            return {DEFAULT_TABLE: shared}
        tables = {
            name: TableConfig(**layered(shared.to_plain(), table.to_plain())) for name, table in self.tables.items()
        }
        nodes = [name for name, table in tables.items() if not table.src and table.id]
        for name, table in tables.items():
            if table.src and "id" not in self.tables[name].model_fields_set:
                table.id = None  # A shared id or label is the nodes'.
            if table.src and "label" not in self.tables[name].model_fields_set:
                table.label = None
            for key in ("src_table", "dst_table") if table.src and not self.append else ():
                chosen = getattr(table, key) or (nodes[0] if len(nodes) == 1 else None)
                if chosen not in nodes and (nodes or chosen):
                    hint = did_you_mean(chosen or "", nodes)
                    raise ConfigError(f"tables.{name}: {key} must name a table of nodes with an id.{hint}")
                setattr(table, key, chosen)
        return tables


def layered(below: dict[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """`above` over `below`. One way to say the size replaces the others."""
    below = {key: value for key, value in below.items() if key not in overridden_keys(above)}
    return {
        **below,
        **above,
        **({"beam": below["beam"] | above["beam"]} if "beam" in below and "beam" in above else {}),
    }


def overridden_keys(above: Mapping[str, Any]) -> set[str]:
    """The keys of a lower layer that `above` takes the place of."""
    return {*above, *(_SIZES if _SIZES & above.keys() else ())} - {"beam"}
