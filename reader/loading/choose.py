"""Turns the options `runs`, `rows`, `duplicates` and `where` into a selection."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from typing import Any, get_args

import numpy as np
import pyarrow.compute as pc

from ...quantization.errors import ConfigError, did_you_mean, listing
from ...storage import Fit
from ...storage.access.partial_store import with_shards
from ...storage.access.rowstore import as_rows, check_rows
from ...storage.access.shapes import passed_through
from ...storage.base.spans import mask_of, overlaps
from ...storage.errors import RowIndexError
from ...storage.output.folder import OutputTable
from ...storage.output.manifest import Shard
from ...storage.sources.options import Patterns
from ..tensors import on_host
from .duplicates import Duplicates, ShardParts, without_duplicates
from .selection import ListedRows, MaskedRows, Selection, pack_bits
from .where import Where


def choose_rows(
    table: OutputTable,
    fit: Fit,
    runs: str | Sequence[str] | None,
    rows: Any,
    duplicates: Duplicates,
    where: pc.Expression | None,
) -> Selection | None:
    """The rows that pass all the options of `PackedDataset`, or None if none was given."""
    if duplicates not in get_args(Duplicates):
        raise ConfigError(f"duplicates must be 'keep', 'latest' or 'error', not {duplicates!r}")
    condition = None if where is None else Where(table, fit, where, passed_through(table, fit))
    shards, parts = (table.entry.shards, {}) if runs is None else _shards_of_runs(table, runs)
    selection = all_rows(shards) if rows is None else _given_rows(table, on_host(rows), shards)
    if parts:
        bits = (
            pack_bits(mask_of(parts.get(shard.path, [range(shard.rows)]), range(shard.rows)))
            for shard in selection.shards
        )
        (selection,) = selection.divide((each[None] for each in bits), 1)
    if duplicates != "keep":
        selection = without_duplicates(selection, with_shards(table, shards), parts, duplicates)
    if condition:
        (selection,) = condition.apply(selection)
    return None if runs is None and rows is None and where is None and duplicates != "latest" else selection


def all_rows(shards: list[Shard]) -> Selection:
    """Every row of these shards."""
    return MaskedRows.of((shard, None) for shard in shards)


def _shards_of_runs(table: OutputTable, runs: str | Sequence[str]) -> tuple[list[Shard], ShardParts]:
    patterns = [runs] if isinstance(runs, str) else runs
    if not isinstance(patterns, Collection) or not all(isinstance(pattern, str) for pattern in patterns):
        raise ConfigError(f"runs must be a list of names or globs, as strings, not {runs!r}")
    names, chosen = [run.name for run in table.entry.runs], set()
    for pattern in patterns:
        matcher = Patterns(pattern)
        if not (matches := [name for name in names if name in matcher]):
            raise ConfigError(
                f"no run of {table.output.folder} matches {pattern!r}.{did_you_mean(pattern, names)} "
                f"Its runs are {listing(names)}."
            )
        chosen.update(matches)
    if not table.entry.shares_shards:
        return [shard for run in table.entry.runs if run.name in chosen for shard in run.shards], {}
    spans = [rows for run, rows in table.entry.run_spans() if run.name in chosen]
    held = [(shard, parts) for shard, rows in table.entry.shard_spans() if (parts := overlaps(spans, rows))]
    return [shard for shard, _ in held], {
        shard.path: parts for shard, parts in held if sum(map(len, parts)) < shard.rows
    }


def _given_rows(table: OutputTable, rows: Any, shards: list[Shard]) -> Selection:
    """Those of `rows`, numbered through the whole table, that are in `shards`. A mask or slice is never listed."""
    total, paths = table.entry.rows, {shard.path for shard in shards}
    try:
        given = range(total)[rows] if isinstance(rows, slice) else np.asarray(rows)
    except (TypeError, ValueError) as error:
        raise RowIndexError(f"rows must be row numbers, a slice or a mask of {total:,} booleans: {error}") from None
    if isinstance(given, range) and given.step > 0:
        return MaskedRows.of((shard, _range_bits(given, span)) for shard, span in _spans(table, paths))
    given = np.asarray(given)
    if not given.ndim:
        raise RowIndexError(f"rows must be a list, array or tensor of row numbers, a slice or a mask, not {rows!r}")
    if given.dtype == bool and given.shape == (total,):
        return MaskedRows.of((shard, pack_bits(given[span.start : span.stop])) for shard, span in _spans(table, paths))
    flat, _ = as_rows(given, total)
    check_rows(flat, total)
    return ListedRows.of(table.entry.shards, flat, paths)


def _spans(table: OutputTable, paths: set[str]) -> Iterator[tuple[Shard, range]]:
    start = 0
    for shard in table.entry.shards:
        if shard.path in paths:
            yield shard, range(start, start + shard.rows)
        start += shard.rows


def _range_bits(rows: range, span: range) -> np.ndarray | None:
    """The bits of the ascending `rows` within `span`. Those after the last set one may be left out."""
    inside = rows[bisect_left(rows, span.start) : bisect_left(rows, span.stop)]
    if len(inside) == len(span):
        return None
    mask = np.zeros(inside[-1] + 1 - span.start if inside else 0, bool)
    mask[inside.start - span.start :: inside.step] = True
    return pack_bits(mask)
