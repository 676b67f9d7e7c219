"""Random access to a packed table, in NumPy."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from ...quantization.errors import ConfigError, did_you_mean, listing
from ...quantization.kernels.arrays import output_array
from ...quantization.kernels.jit import frozen
from ...quantization.kernels.memory import gather_bytes
from ..categories.vocabulary import Vocabulary
from ..errors import DuplicateIdError, ManifestError, RowIndexError, UnknownIdError
from ..filesystems import files
from ..output.folder import Output, OutputTable
from ..output.manifest import Shard
from ..table.sparse import SparseRows
from .cache import cached_paths
from .decoded import RowDecoder
from .id_keys import as_ids
from .id_table import IdTable
from .ids import IdIndex
from .index_plan import plan_index, plan_single_table
from .mapping import MAX_MAPPED, ShardMap, verified_batches
from .paging import is_cold, request_buffers, request_in_background, request_slices, values_per_request
from .take import is_addressable, take_columns
from .view import View

Duplicates = Literal["error", "latest"]


def shards_digest(shards: list[Shard]) -> str:
    """A hash that changes whenever the rows or their order do."""
    return files.checksum(" ".join(shard.checksum for shard in shards).encode())


def tables_of_versions(folder: str, name: str) -> Iterator[OutputTable]:
    """Where to look for the shards of a pickled store: the table now, and before each delete, upsert or compaction."""
    return (output.table(name) for output in Output(folder).versions())


def replaced(folder: str) -> ManifestError:
    """The error for a pickled store whose version is gone."""
    return ManifestError(f"{folder} was replaced after this store was opened. Open it again.")


def as_rows(rows: Any, total: int) -> tuple[np.ndarray, tuple[int, ...]]:
    """Row numbers, a slice or a boolean mask as flat int64, and the shape that the result takes."""
    if type(rows) is np.ndarray and rows.ndim == 1 and rows.dtype == np.int64 and rows.flags.c_contiguous:
        return frozen(rows), rows.shape
    array = np.arange(*rows.indices(total)) if isinstance(rows, slice) else np.asarray(rows)
    if array.dtype == bool and array.shape == (total,):
        array = np.flatnonzero(array)
    if isinstance(rows, tuple) or (array.size and array.dtype.kind not in "iu"):
        got = "a tuple" if isinstance(rows, tuple) else f"{array.dtype} of shape {list(array.shape)}"
        raise RowIndexError(f"rows must be 64-bit integers, a slice or a mask of {total:,} booleans, not {got}")
    return frozen(np.ascontiguousarray(array, np.int64).reshape(-1)), array.shape


def check_rows(rows: np.ndarray, total: int) -> None:
    """Raise `RowIndexError` unless all `rows` are in `range(total)`."""
    if len(rows) and not 0 <= rows.min() <= rows.max() < total:
        raise RowIndexError(f"row {rows[(rows < 0) | (rows >= total)][0]} is out of range for {total:,} rows")


class RowStore:
    """Random access to the rows of one packed table, by position or id, as NumPy arrays.

    Local Arrow shards are memory-mapped. Others are first copied to a local cache. The store pickles as a path, and
    keeps the version that it opened until `refresh`. Any read raises `ShardError` if it finds a shard absent or
    damaged.

    The store is also an Arrow stream of its decoded rows, which DuckDB, Polars and pandas read. See `to_reader`.

    Args:
        output_dir: An output's folder or URL, or an open `Output`.
        table: The table's name. Optional if the output has only one.
        expect_fit_id: The fit id that the table must have.
        max_mapped: The most shards to keep mapped at once.

    Attributes:
        fit: The table's `Fit`.
        codec: The `Codec` of its packed rows.
        schema: The shards' Arrow schema.

    Raises:
        ManifestError: The folder is not a complete output.
        ConfigError: The table is unknown or ambiguous, or the output holds only a fit.
        FitMismatchError: The fit id is not `expect_fit_id`.
        ShardError: A local shard is absent or has the wrong size.
    """

    _copies_subfolder = ""

    def __init__(
        self,
        output_dir: str | os.PathLike[str] | Output,
        table: str | None = None,
        expect_fit_id: str | None = None,
        *,
        max_mapped: int = MAX_MAPPED,
    ) -> None:
        opened = (output_dir if isinstance(output_dir, Output) else Output(output_dir)).table(table)
        opened.require_rows()
        self._open(opened, expect_fit_id, max_mapped)

    def _open(self, table: OutputTable, expect_fit_id: str | None, max_mapped: int) -> None:
        shards = table.entry.shards
        self.table, self.fit, self.shards = table, table.fit(expect_fit_id), shards
        self.codec, self.schema = self.fit.codec, table.entry.shard_schema
        size, packed = self.codec.bytes_per_row, table.entry.packed_column
        if size and (packed not in self.schema.names or self.schema.field(packed).type != pa.binary(size)):
            raise ManifestError(f"{table.output.folder}: the shards' schema has no column {packed!r} of {size} bytes.")
        if not files.is_remote(table.output.folder):
            for shard in shards:
                table.locate(shard)
        self._max_mapped = max(max_mapped, 1)
        self._map = ShardMap(table, shards, self._max_mapped, self._copies_subfolder)
        self._rows, self._row_size, self._request_rows = int(self._map.starts[-1]), size, values_per_request(size)

    def __getstate__(self) -> tuple[Any, ...]:
        location = self.table.output.folder, self.table.name
        return *location, self.fit.fit_id, len(self.shards), shards_digest(self.shards), self._max_mapped

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        folder, name, fit_id, count, digest, max_mapped = state
        for table in tables_of_versions(folder, name):
            # Ignore runs appended since pickling. They could even change whether a column is regular.
            entry, ends = table.entry, accumulate(len(run.shards) for run in table.entry.runs)
            entry.runs = [run for run, end in zip(entry.runs, ends, strict=True) if end <= count]
            entry.rows = sum(run.rows for run in entry.runs)
            if entry.fit_id != fit_id or shards_digest(entry.shards) == digest:
                return self._open(table, fit_id, max_mapped)
        raise replaced(folder)

    def refresh(self) -> bool:
        """Move to the output's latest version. Row numbers may change, and ids do not.

        Returns:
            Whether the table's rows or their shards have changed.

        Raises:
            FitMismatchError: The output was replaced by one with another fit. The store is then unchanged.
        """
        latest = self.latest()
        has_changed = shards_digest(latest.shards) != shards_digest(self.shards)
        self.__dict__ = vars(latest)
        return has_changed

    def latest(self) -> Self:
        """A new store of the output's latest version. Raises `FitMismatchError` if that has another fit."""
        return type(self)(self.table.output.folder, self.table.name, self.fit.fit_id, max_mapped=self._max_mapped)

    def __len__(self) -> int:
        return self._rows

    def _gather(self, rows: np.ndarray, out: np.ndarray, read: Callable[[np.ndarray, np.ndarray], object]) -> None:
        """Call `read(addresses, part of out)` while the rows' shards are mapped."""
        view = self._map.view
        if (addresses := view.addresses(rows)) is not None:
            self._read(view, rows, addresses, out, read)
            return
        check_rows(rows, self._rows)
        for view, positions in self._map.groups(rows):
            group = frozen(rows[positions])
            addresses = view.addresses(group)
            assert addresses is not None
            part = out[positions]
            self._read(view, group, addresses, part, read)
            if not isinstance(positions, slice):
                out[positions] = part

    def _read(
        self,
        view: View,
        rows: np.ndarray,
        addresses: np.ndarray,
        out: np.ndarray,
        read: Callable[[np.ndarray, np.ndarray], object],
    ) -> None:
        if len(rows) > self._request_rows:
            for part in request_slices(len(rows), self._row_size):
                self._read(view, rows[part], addresses[part], out[part], read)
            return
        self._map.readahead.prepare(view, rows, addresses)
        read(addresses, out)

    def prefetch(self, rows: Any, columns: Sequence[str] = ()) -> None:
        """Start reading packed rows from disk in the background, if they are not in the page cache.

        A shard that needs a copy in the cache is copied before this returns.

        Args:
            rows: Row numbers of any shape, a slice or a boolean mask. Only the first 128 MiB of pages are read.
            columns: Names in `schema`. Those that hold one number for each row, and no nulls, are read too.

        Raises:
            ConfigError: A column is unknown.
            RowIndexError: A row is negative, out of range or not an integer.
        """
        flat, _ = as_rows(rows, self._rows)
        check_rows(flat, self._rows)
        flat, view = flat[: self._request_rows], self._map.view
        if (addresses := view.addresses(flat)) is None:
            view, positions = next(self._map.groups(flat))
            addresses = view.addresses(flat := frozen(flat[positions]))
        wanted = [(addresses, self._row_size)]
        for field in self._fields(columns):
            if is_addressable(field.type):
                wanted.append((view.column_addresses(field.name, field.type.byte_width, flat), field.type.byte_width))
        for addresses, size in wanted:
            if addresses is not None and is_cold(addresses, size):
                request_in_background(addresses, size, view)

    def _fields(self, columns: Sequence[str]) -> list[pa.Field]:
        for name in set(columns) - set(self.schema.names) if columns else ():
            known = self.table.columns
            raise ConfigError(f"there is no column {name!r}.{did_you_mean(name, known)} There are {listing(known)}.")
        return [self.schema.field(name) for name in columns]

    def decode(self, rows: Any, out: np.ndarray | None = None) -> np.ndarray:
        """Decode rows to floats.

        Args:
            rows: Row numbers of any shape, a slice or a boolean mask.
            out: A C-contiguous float32 array of the result's shape, to write into.

        Returns:
            float32 `[*rows.shape, features]`, with NaN for a missing value.

        Raises:
            RowIndexError: A row is negative, out of range or not an integer.
            ConfigError: `out` has the wrong shape, dtype or layout.
        """
        flat, shape = as_rows(rows, self._rows)
        out = output_array(out, (*shape, self.codec.width), np.float32)
        if not out.flags.c_contiguous:
            raise ConfigError("out must be C-contiguous")
        self.decode_flat(flat, out.reshape(len(flat), self.codec.width))
        return out

    def decode_flat(self, rows: np.ndarray, out: np.ndarray) -> None:
        """`decode` without argument conversion, for training loops, where the overhead of each call counts.

        Args:
            rows: Contiguous int64 `[n]`, as `as_rows` returns.
            out: C-contiguous float32 `[n, features]`, to write into.

        Raises:
            RowIndexError: A row is out of range.
        """
        self._gather(rows, out, self.codec.decode_scattered)

    def packed(self, rows: Any) -> np.ndarray:
        """Gather rows without decoding them.

        Args:
            rows: Row numbers of any shape, a slice or a boolean mask.

        Returns:
            uint8 `[*rows.shape, bytes_per_row]`.

        Raises:
            RowIndexError: A row is negative, out of range or not an integer.
        """
        flat, shape = as_rows(rows, self._rows)
        out = np.empty((len(flat), self.codec.bytes_per_row), np.uint8)
        self._gather(flat, out, lambda addresses, part: gather_bytes(addresses, part.shape[1], part))
        return out.reshape(*shape, out.shape[1])

    def take(self, columns: list[str], rows: Any = None) -> pa.Table:
        """Gather stored columns, such as the id or the label.

        Args:
            columns: Names in `schema`.
            rows: Row numbers, a slice or a boolean mask. By default all rows.

        Returns:
            An Arrow table with the rows in the order requested.

        Raises:
            ConfigError: A column is unknown.
            RowIndexError: A row is negative, out of range or not an integer.
        """
        schema = pa.schema(self._fields(columns))
        if rows is None:
            return pa.Table.from_batches(list(self.batches(columns)), schema)
        flat, _ = as_rows(rows, self._rows)
        check_rows(flat, self._rows)
        return take_columns(self._map, schema, flat)

    def batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        """Iterate over all rows in order.

        Args:
            columns: Names in `schema`.

        Yields:
            Views of the mapped shards, or copies if there are more shards than `max_mapped`.
        """
        fits = len(self.shards) <= self._map.max_mapped
        for index, shard in enumerate(self.shards):
            for batch in self._map.shard(index).batches if shard.rows else []:
                selected = batch.select(columns)
                request_buffers(selected.columns)
                yield selected if fits else selected.take(np.arange(len(selected)))

    def to_reader(self, columns: Sequence[str] | None = None) -> pa.RecordBatchReader:
        """Stream all rows in order, decoded a batch at a time. Nothing is mapped, or copied to the cache.

        The id, the label and the kept columns come first, then the features under their names in the input. A scalar is
        float32, a vector a fixed-size list of it, a matrix such lists nested, and a sparse feature a struct of
        `indices` and `values`. A missing value is null. Of a feature that was also kept, the exact copy is
        `<name>.original`. A categorical column has its values, with null for an unknown one.

        Args:
            columns: The names to give, in this order. By default all. Without a dense feature, none is decoded.

        Returns:
            A reader that can be consumed once.

        Raises:
            ConfigError: A column is unknown.
        """
        decoder = RowDecoder(self.table, self.fit, [columns] if isinstance(columns, str) else columns, nulls=True)
        batches = decoder.decode(self.table.all_batches(decoder.stored_columns))
        return pa.RecordBatchReader.from_batches(decoder.schema, batches)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Arrow's PyCapsule interface to `to_reader()`. Each call starts a new stream."""
        return self.to_reader().__arrow_c_stream__(requested_schema)

    def __arrow_c_schema__(self) -> object:
        """The stream's schema. Without this, DuckDB would take `schema` for it, which is that of the packed rows."""
        return self.to_reader().schema.__arrow_c_schema__()

    def sparse(self, name: str, rows: Any = None) -> SparseRows:
        """Decode a sparse feature.

        Args:
            name: The feature's name.
            rows: Row numbers, a slice or a boolean mask. By default all rows.

        Returns:
            CSR arrays `offsets`, `indices` and `values`, and the feature's dimension, `size`.

        Raises:
            ConfigError: There is no such sparse feature.
            RowIndexError: A row is negative, out of range or not an integer.
        """
        features = {feature.name: feature for feature in self.fit.sparse}
        if name not in features:
            raise ConfigError(f"there is no sparse feature {name!r}.{did_you_mean(name, features)}")
        return features[name].decode(self.take([field.name for field in features[name].fields(name)], rows))

    def vocabulary(self, name: str) -> Vocabulary:
        """The `Vocabulary` of a categorical column, whose codes `take` gives. Raises `ConfigError` if there is none."""
        return self.fit.vocabulary(name)

    @property
    def id_column(self) -> str:
        """The name of the id column. Raises `ConfigError` if the table has none."""
        if self.table.entry.id is None:
            raise ConfigError(f"{self.table.output.folder} was packed without --id, so its rows have no ids.")
        return self.table.entry.id

    @property
    def index_name(self) -> str:
        """The name under which the cache may hold the file of `build_index`. It changes whenever the shards do."""
        return plan_single_table(self.table.entry).parts[0].name

    def build_index(self, path: Path) -> None:
        """Write the index of all ids to `path` as one file, verifying the shards that it reads."""

        def obtain(name: str, write: Callable[[Path], None]) -> Path:
            write(path)
            return path

        IdIndex.open(plan_single_table(self.table.entry), self.schema.field(self.id_column).type, self._ids, obtain)

    def _ids(self, shard: Shard) -> Iterator[pa.Array]:
        return (batch.column(0) for batch in verified_batches(self.table, shard, [self.id_column], cache=True))

    @cached_property
    def index(self) -> IdIndex:
        """The id index. The first use loads its files from the cache, and builds there those that are absent."""
        folder, kind = self.table.output.folder, self.schema.field(self.id_column).type
        plan = plan_index(self.table.entry)
        if plan.parts and any(cached_paths(folder, self.index_name, IdTable.is_whole)):
            plan = plan_single_table(self.table.entry)
        if plan.consecutive and self.take([self.id_column], [0]).column(0)[0].as_py() != plan.consecutive.start:
            first = next(shard for shard in self.shards if shard.rows)
            raise self.table.damaged(first, f"does not start with the id {first.first_id} that the manifest lists")

        def open_index() -> IdIndex:
            return IdIndex.open(plan, kind, self._ids, lambda _, builder: builder.cached(folder))

        try:
            return open_index()
        except FileNotFoundError:  # A reader of a later manifest has just pruned the cache.
            return open_index()

    def check_unique(self, index: IdIndex) -> None:
        """Raise `DuplicateIdError` if `index` holds an id more than once."""
        if index.repeats:
            first, second = index.first_repeat
            value = self.take([self.id_column], [first]).column(0)[0].as_py()
            raise DuplicateIdError(
                f"{self.table.output.folder}: the id {value!r} is a duplicate, in rows {first} and {second} "
                f"({index.repeats:,} such rows in all). Remove the repeats, or look up with duplicates='latest'."
            )

    def rows_of(self, ids: Any, *, duplicates: Duplicates = "error", allow_unknown: bool = False) -> np.ndarray:
        """Look up row numbers by id.

        Args:
            ids: Integers, strings or UUIDs, as an array of any shape or a list.
            duplicates: If the table repeats any id, "error" raises, and "latest" picks the last row with each id.
            allow_unknown: Return -1 for an unknown id instead of raising.

        Returns:
            int64 row numbers in the shape of `ids`.

        Raises:
            UnknownIdError: No row has one of the ids.
            DuplicateIdError: The table repeats an id, and `duplicates` is "error".
            ConfigError: The table has no id column, or the ids are of the wrong type.
        """
        if duplicates not in ("error", "latest"):
            raise ConfigError(f"duplicates must be 'error' or 'latest', not {duplicates!r}")
        if duplicates == "error":
            self.check_unique(self.index)
        flat, shape = as_ids(ids)
        rows = self.index.find(flat)
        if not allow_unknown and len(rows) and rows.min() < 0:
            unknown = listing(map(repr, flat.filter(rows < 0).to_pylist()), 5)
            raise UnknownIdError(f"unknown id: no row of {self.table.output.folder} has {self.id_column} {unknown}.")
        return rows.reshape(shape)
