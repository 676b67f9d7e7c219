"""A table's categorical columns: which they are, with what limits, and their parts of its statistics."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import cast

import pyarrow as pa

from ...quantization.base.layout import match_names
from ...quantization.errors import ConfigError, DataError, did_you_mean, listing
from ...quantization.statistics.table import Statistics
from ..base.columns import is_vector
from ..categories.column import MAX_CATEGORIES, Categorical
from ..categories.counts import ValueCounts
from ..categories.values import kind_of

Limit = int | Mapping[str, int | None] | None
"""One limit for all columns, or limits by name or glob, where None lifts the limit."""


def counts_part(index: int) -> str:
    """The name, in a table's statistics, of the `ValueCounts` of its categorical column number `index`."""
    return f"categories_{index}"


def usage_part(index: int) -> str:
    """The same for the `CodeUsage` of its packed rows."""
    return f"damage_categories_{index}"


def value_counts(statistics: Statistics, index: int) -> ValueCounts:
    """The counts of the categorical column number `index`."""
    return cast(ValueCounts, statistics.parts[counts_part(index)])


def with_top_counts(statistics: Statistics, columns: Sequence[Categorical]) -> Statistics:
    """The statistics of all of a job's rows as they are saved: with only the most frequent values, and no files."""
    top = {
        counts_part(index): value_counts(statistics, index).top(column.saved_counts)
        for index, column in enumerate(columns)
    }
    return Statistics(statistics.parts | top) if top else statistics


def choose_categorical(
    schema: pa.Schema, patterns: Sequence[str], keys: Mapping[str, str], skipped: Container[str]
) -> list[Categorical]:
    """The columns that `--categorical` names. A glob takes none of `keys`, which is by role, or of `skipped`."""
    columns = []
    for name in match_names("--categorical", patterns, schema.names):
        if name not in patterns and (name in skipped or name in keys.values()):
            continue
        for role in ("id", "src", "dst"):
            if keys.get(role) == name:
                raise ConfigError(
                    f"--categorical names {name!r}, which is the --{role} and must stay exact. Leave it out of "
                    "--categorical. For a learnt embedding of each id, use its row number from `store.rows_of`."
                )
        held = schema.field(name).type
        if (kind := kind_of(held)) is None:
            raise ConfigError(
                f"--categorical: the column {name!r} holds {held}. Categories are strings, bytes, integers or "
                "booleans, or lists of those."
            )
        columns.append(Categorical(name, kind, is_vector(held), is_label=name == keys.get("label")))
    return columns


def with_limits(columns: Sequence[Categorical], max_categories: Limit, min_count: Limit) -> list[Categorical]:
    """The columns with these limits where they state one. A name takes precedence over a glob, then a longer glob."""
    by_name = {column.name: column for column in columns}
    for key, limits, lifted in (("max_categories", max_categories, MAX_CATEGORIES), ("min_count", min_count, 1)):
        option = f"--{key.replace('_', '-')}"
        if limits is None:
            continue
        if not by_name:
            if isinstance(limits, Mapping):
                raise ConfigError(f"{option} needs --categorical.")
            continue  # It may be a default for several tables.
        stated = limits if isinstance(limits, Mapping) else {"*": limits}
        for pattern in sorted(stated, key=lambda name: (name in by_name, len(name), name)):
            for name in match_names(option, [pattern], list(by_name), "categorical column"):
                by_name[name] = replace(by_name[name], **{key: stated[pattern] or lifted})  # type: ignore[arg-type]
    return list(by_name.values())


def check_fitted(schema: pa.Schema, columns: Sequence[Categorical]) -> None:
    """Raise `DataError` unless the input has these columns of a fit. It may lack a label."""
    for column in columns:
        if column.name not in schema.names and not column.is_label:
            hint = did_you_mean(column.name, schema.names)
            raise DataError(f"the fit needs the categorical column {column.name!r}, which the input lacks.{hint}")


def check_same_names(patterns: Sequence[str], columns: Sequence[Categorical], origin: str) -> None:
    """Raise `ConfigError` if `--categorical` was given, and does not name just the columns that `origin` has."""
    names = [column.name for column in columns]
    try:
        is_same = not patterns or set(match_names("", patterns, names)) == set(names)
    except ConfigError:
        is_same = False
    if not is_same:
        raise ConfigError(
            f"--categorical is {listing(patterns)}, but {origin} has {listing(names) or 'none'}. "
            "Leave the option out, or fit again on the input."
        )
