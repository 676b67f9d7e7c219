"""A table's version and its files, as the plan records them."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...filesystems import files


@dataclass
class Pin:
    """One version of a table."""

    table: str
    """How to find it again: its folder, its metadata file or its name in a catalog."""
    folder: str
    table_id: str | None
    """Tells it from another table that was later made in the same place. Lance has none."""
    version: int
    order: list[int]
    """Sorts a table's versions by age, which Iceberg's snapshot ids do not."""
    columns: str
    """The Arrow schema as base64, with the metadata that `projection` needs."""
    iceberg_schema: str | None = None
    """As JSON. Filters are bound to it."""
    catalog_io: bool = False
    """Whether an Iceberg catalog's settings, and not featpack's, give access to the files."""
    field_ids: dict[str, int] = field(default_factory=dict)
    """Lance: by dotted name."""


@dataclass
class Part:
    """A data file, or a Lance fragment, without the rows that were deleted from it."""

    path: str
    key: str
    """Differs for another file, and once more rows are deleted. It stays the same if the table is moved."""
    version: int
    """A version of the table that has it."""
    size: int
    deleted: int = 0
    """Delta and Lance: how many rows are deleted."""
    filtered: bool = False
    """Whether each row must be tested against the filter."""
    constants: dict[str, str] = field(default_factory=dict)
    """Partition values, by `projection.Identity.key`."""
    format: str = "parquet"
    delete_files: list[tuple[str, str, int]] = field(default_factory=list)
    """Iceberg: the path, format and size of each."""
    fragment_id: int = 0
    rows: int = 0
    """Lance: the fragment's rows, with the deleted ones."""
    added_files: list[str] = field(default_factory=list)
    """Lance: a digest of each data file after the first. Adding a column adds one."""
    added_fields: list[int] = field(default_factory=list)
    """Lance: the ids of the fields in those files."""
    null_fields: list[int] = field(default_factory=list)
    """Lance: those of the table's fields that are in no file. Filling one in adds a file too."""


class Commit(NamedTuple):
    """The step from one version to the next."""

    parent: int
    version: int
    order: list[int]
    """As in `Pin`."""


@dataclass
class Compaction:
    """A commit that moved rows from some files to others, and changed none."""

    version: int
    order: list[int]
    before: list[Part]
    after: list[Part]


def digest(*facts: Any) -> str:
    """A short hash of JSON values."""
    return files.checksum(json.dumps(facts).encode())
