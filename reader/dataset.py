"""A packed table as batches, for a DataLoader and for DDP."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Self, get_args

import numpy as np
import pyarrow.compute as pc
import torch
import torch.distributed as dist

from ..quantization.errors import ConfigError
from ..quantization.inputs import Fill, Marks, Names, Normalize
from ..storage import Output, Vocabulary
from ..storage.access.mapping import is_mapped_in_place
from ..storage.access.rowstore import shards_digest
from ..storage.access.shapes import table_shapes
from ..storage.filesystems import files
from .dequantizer import Dequantizer, fit_dequantizer
from .loading.choose import all_rows, choose_rows
from .loading.columns import Batch, BatchColumns
from .loading.duplicates import Duplicates
from .loading.lookups import LookupSpec
from .loading.selection import Selection
from .loading.source import RowSource
from .loading.split import Split
from .order import EpochOrder, Remainder, Share
from .resume import Position, ResumeState
from .rounds import RoundsOrder
from .tensors import whole_number

# With random access, a fetch need only be large enough to amortize its overhead per shard.
_FETCH_BYTES = 2**23
_INDEX_BYTES = 96  # The row numbers and sort orders that a fetch holds for each row.
_PREFETCH_ROWS = 4096  # Enough requests at once to keep a solid-state disk busy.


class PackedDataset(torch.utils.data.IterableDataset):
    """An iterable dataset of ready-made batches. Use it as `DataLoader(dataset, batch_size=None)`.

    A batch is a dict. `"x"` holds the features, `[batch_size, features]`. Each selected column has an entry too: a
    tensor for numbers or equally long lists of them, a `SparseFeature` for a sparse feature, and otherwise a list. A
    categorical column has its int64 codes, with lists padded with 0 to `[batch_size, longest]`. The batches and their
    order do not depend on the number of workers.

    Args:
        output_dir: An output's folder or URL.
        batch_size: Rows per batch on each rank.
        shuffle: Whether to shuffle. Call `set_epoch` for a new order in each epoch.
        seed: The shuffle's seed. It must be the same on every rank.
        table: The table's name. Optional if the output has only one.
        expect_fit_id: The fit id that the table must have.
        columns: The pass-through and categorical columns and sparse features to include. By default all.
        packed: Leave `x` as uint8 `[batch_size, bytes_per_row]`, for `dequantizer()` to decode.
        dtype: The floating-point type of the features.
        fill: What replaces a missing value: "mean", a number, or None to keep NaN.
        features: The columns to decode, in order, as for `FeatureStore`. By default all.
        normalize: "standard", "quantile", or a dict of those by column, as for `FeatureStore`.
        missing_marks: The columns that get a mark of their missing values in `x`, as for `FeatureStore`.
        drop_last: Drop a final batch that is short.
        remainder: What happens if the rows do not divide evenly among ranks. "pad" repeats a few rows and "drop" omits
            a few, so that all ranks take the same number of steps. "exact" yields each row once, for evaluation.
        rank: This process's rank. By default that of `torch.distributed`, or 0.
        world_size: The number of ranks. Pass it together with `rank`.
        stream: True reads a group of shards at a time through a shuffle buffer, so that a machine fetches each shard
            about once an epoch. False shuffles all rows, and keeps local copies of all shards if it needs copies. By
            default, only local Arrow shards are not streamed.
        buffer_bytes: The size of each rank's shuffle buffer. A group of shards is about 8 times that at most.
        rows: Only these rows of the table: row numbers, a slice or a boolean mask. Row numbers keep their repeats and,
            without `shuffle`, their order.
        runs: Only the rows of these runs, by name or glob.
        where: Only the rows for which this `pyarrow.compute` expression on pass-through columns is true. It sees
            a categorical column's values, not its codes.
        duplicates: What happens if rows of the chosen `runs` have the same id. "keep" yields them all, "latest" only
            the last, and "error" raises. It applies before `rows` and `where`.
        lookups: Rows of other stores to add to each batch, as `{name: (store, column)}`. The pass-through `column`
            holds an id or a list of ids in each row, and `batch[name]` is `store.lookup` of them. Lists are padded with
            zeros to `[batch_size, longest, features]`. Wherever a row can be absent, the booleans
            `batch[name + "_mask"]` say which were found. A third item may be a dict of options:

            - `missing`, `duplicates`: As for `FeatureStore.lookup`. A null id counts as unknown.
            - `padding_id`: An id that stands for no row.
            - `length`, `keep`: Pad or cut each list to this length, keeping its "first" or "last" ids.
            - `ragged`: Lay the lists' rows end to end, with `batch[name + "_offsets"]`, `[batch_size + 1]`.
            - `columns`: Numeric or categorical columns of the store, each as `batch[name + "_" + column]`.
            - `packed`: Leave the rows as uint8, for `store.dequantizer()`. By default as for the dataset.

    Attributes:
        feature_names: The names of the columns of `x`.
        spans: Where each selected column lies in a row of `x`: a slice, by name.
        shapes: The shape of each selected column in one row, by name: `()` for a scalar.
        inputs: The `ModelInputs` that turns packed rows into `x`.
        fit_id: The id of the table's fit.
        num_rows: The chosen rows, on all ranks together.

    Raises:
        ConfigError: An argument is invalid, or a table, run or column is unknown.
        ManifestError: The folder is not a complete output.
        FitMismatchError: The fit id is not `expect_fit_id`.
        RowIndexError: One of `rows` is negative, out of range or not an integer.
        DuplicateIdError: This table or a lookup's store repeats an id, and its `duplicates` is "error".
        UnknownIdError: While iterating, if a lookup's store lacks an id and its `missing` is "error".
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        batch_size: int = 512,
        shuffle: bool = True,
        seed: int = 0,
        *,
        table: str | None = None,
        expect_fit_id: str | None = None,
        columns: Sequence[str] | None = None,
        packed: bool = False,
        dtype: torch.dtype = torch.float32,
        fill: Fill = None,
        features: Names = None,
        normalize: Normalize = None,
        missing_marks: Marks = False,
        drop_last: bool = False,
        remainder: Remainder = "pad",
        rank: int | None = None,
        world_size: int | None = None,
        stream: bool | None = None,
        buffer_bytes: int = 2**28,
        rows: Any = None,
        runs: str | Sequence[str] | None = None,
        where: pc.Expression | None = None,
        duplicates: Duplicates = "keep",
        lookups: Mapping[str, LookupSpec] | None = None,
    ) -> None:
        if isinstance(stream, str):
            raise ConfigError(f"stream must be True, False or None, not {stream!r}")
        self._set_order(batch_size, shuffle, seed, drop_last, remainder)
        self.packed = packed
        self._fixed_rank = _checked_rank(rank, world_size)
        self._buffer_bytes = whole_number("buffer_bytes", buffer_bytes, 1)

        self._table = Output(output_dir).table(table)
        self._table.require_rows()
        self._fit, self._dtype = self._table.fit(expect_fit_id), dtype
        self.fit_id = self._fit.fit_id
        self._set_decoder(
            fit_dequantizer(self._fit, dtype, fill, features=features, normalize=normalize, missing_marks=missing_marks)
        )
        self._streams = not is_mapped_in_place(self._table) if stream is None else bool(stream)
        self._entries = BatchColumns.of(self._table, self._fit, columns, lookups, dtype, packed, self.inputs.width > 0)
        self._splits = 0
        selection = choose_rows(self._table, self._fit, runs, rows, duplicates, where)
        self._open(selection)
        # A column's type does not depend on which runs were chosen, as far as the manifest can tell.
        with_nulls = {name for run in self._table.entry.runs for name in run.null_columns or ()}
        names = [name for name in self._entries.names if selection is None or name not in with_nulls]
        self._entries.shapes = table_shapes(self._source.store.table, names)

    def _set_decoder(self, decoder: Dequantizer) -> None:
        self._decoder, self.inputs = decoder, decoder.inputs
        self.feature_names, self.spans, self.shapes = self.inputs.feature_names, self.inputs.spans, self.inputs.shapes

    def _set_order(self, batch_size: int, shuffle: bool, seed: int, drop_last: bool, remainder: Remainder) -> None:
        if remainder not in get_args(Remainder):
            raise ConfigError(f"remainder must be 'pad', 'drop' or 'exact', not {remainder!r}")
        if drop_last and remainder == "exact":
            raise ConfigError("remainder='exact' yields every row, so it cannot go with drop_last")
        self.batch_size, self.seed = whole_number("batch_size", batch_size, 1), whole_number("seed", seed, 0)
        self.shuffle, self.drop_last, self.remainder = bool(shuffle), bool(drop_last), remainder

    def _open(self, selection: Selection | None) -> None:
        """Start at epoch 0 of these rows, or of the whole table."""
        self._source, self._resume = RowSource(self._table, selection, self._streams, self.shuffle), ResumeState()
        self.num_rows = int(self._source.shard_rows.sum())

    def _copy(self) -> Self:
        """A shallow copy, still to be given its own source and position by `_open`."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def split(self, *fractions: float, seed: int = 0, by: str | None = None) -> tuple[Self, ...]:
        """Divide the rows by a hash of their ids. An id stays in its part whatever is appended or repacked.

        Args:
            *fractions: About what share of the ids each part gets. They add up to 1.
            seed: Selects the hash. It must be the same on every rank.
            by: A pass-through column of integers or strings to hash in place of the id, such as a user's id.

        Returns:
            A dataset for each fraction, with this one's options, at epoch 0.

        Raises:
            ConfigError: An argument is invalid, or the table has no ids and `by` is not given.
        """
        split = Split(self._table, fractions, whole_number("seed", seed, 0), self._splits, by, self._fit)
        selection = self._source.selection
        selections = split.apply(all_rows(self._table.entry.shards) if selection is None else selection)
        parts = tuple(self._copy() for _ in selections)
        for part, selection in zip(parts, selections, strict=True):
            part._splits += 1
            part._open(selection)
        return parts

    def with_options(
        self,
        *,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        drop_last: bool | None = None,
        remainder: Remainder | None = None,
    ) -> Self:
        """The same rows in other batches, such as a held-out part with `shuffle=False, remainder="exact"`.

        Args:
            batch_size: As for the constructor. None keeps this dataset's value, as it does for the others.
            shuffle: As for the constructor.
            seed: As for the constructor.
            drop_last: As for the constructor.
            remainder: As for the constructor.

        Returns:
            A new dataset, at epoch 0.

        Raises:
            ConfigError: An argument is invalid.
        """
        changed = self._copy()
        changed._set_order(
            self.batch_size if batch_size is None else batch_size,
            self.shuffle if shuffle is None else shuffle,
            self.seed if seed is None else seed,
            self.drop_last if drop_last is None else drop_last,
            self.remainder if remainder is None else remainder,
        )
        changed._open(self._source.selection)
        return changed

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is in no process group, so it has to be told its rank.
        return {**vars(self), "_fixed_rank": self._fixed_rank or _group_rank()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_entries" not in state:  # An earlier release pickled it.
            self._entries = BatchColumns(state["_columns"], state["_sparse"], self._dtype, state["_shapes"])
            self._source, self._splits = RowSource(self._table, None, self._streams, self.shuffle), 0
            self._fit = self._source.store.fit
            self._set_decoder(fit_dequantizer(self._fit, self._dtype, state["_fill"]))

    def dequantizer(self) -> Dequantizer:
        """A new module that decodes the `x` of a packed batch to what this dataset would yield without `packed`."""
        return Dequantizer(self.inputs, dtype=self._dtype)

    def vocabulary(self, name: str) -> Vocabulary:
        """The `Vocabulary` of a categorical column. Raises `ConfigError` if there is no such column."""
        return self._fit.vocabulary(name)

    def unflatten(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        """Divide decoded rows into their columns.

        Args:
            x: `[..., features]`, as in a batch.

        Returns:
            A view `[..., *shape]` of each column, by name.

        Raises:
            ConfigError: `x` has another width.
        """
        return self._decoder.unflatten(x)

    @property
    def epoch(self) -> int:
        """The epoch that `set_epoch` or `load_state_dict` last set, or 0."""
        return self._resume.epoch

    def set_epoch(self, epoch: int) -> None:
        """Select the shuffle of the next iteration.

        Args:
            epoch: A number from 0 up. Setting the epoch of a loaded state keeps that state's position.

        Raises:
            ConfigError: `epoch` is negative or not an integer.
        """
        self._resume.set_epoch(whole_number("epoch", epoch, 0))

    def _rank(self) -> tuple[int, int]:
        return self._fixed_rank or _group_rank() or (0, 1)

    def _share(self) -> Share:
        return Share.of(self.num_rows, *self._rank(), self.remainder)

    def __len__(self) -> int:
        """The number of batches that this rank yields in a whole epoch."""
        steps, leftover = divmod(self._share().rows, self.batch_size)
        return steps + (leftover > 0 and not self.drop_last)

    def _fetch_steps(self) -> int:
        """How many batches' columns to fetch at once. They count twice, since reordering copies them."""
        stored = self._source.bytes_per(len(self._source.store)) - self._table.entry.bytes_per_row
        row_bytes = 2 * max(stored, 8 * len(self._entries.stored)) + _INDEX_BYTES
        return max(min(_FETCH_BYTES, self._buffer_bytes) // (row_bytes * self.batch_size), 1)

    def _window(self) -> int | None:
        """A stream's buffer size in steps. The rows between the chosen ones count, since they are fetched too."""
        if not self._streams:
            return None
        epoch_steps = -(-self.num_rows // (self._rank()[1] * self.batch_size))
        return max(min(self._buffer_bytes // (self._source.bytes_per(self.num_rows) * self.batch_size), epoch_steps), 1)

    def __iter__(self) -> Iterator[Batch]:
        # Not a generator: a worker must read the epoch as it starts, not when it is first asked for a batch.
        return self._batches(*self._resume.begin(self._rank()[0]))

    def _batches(self, first: Position, stride: int) -> Iterator[Batch]:
        size, window = self.batch_size, first.rounds_window or self._window()
        rank, ranks = self._rank()
        shares = [Share.of(self.num_rows, other, ranks, self.remainder) for other in range(ranks)]
        kind = RoundsOrder if first.rounds_window else EpochOrder
        window_rows = window and window * size
        order = kind(self._source.shard_rows, shares, rank, self.shuffle, self.seed, first.epoch, window_rows)
        steps = range(first.step, len(self), stride)
        with closing(self._source.fetches(order, steps, size, self._fetch_steps())) as fetches:
            for rows in fetches:
                yield from self._fetch(rows)

    def _fetch(self, rows: np.ndarray) -> Iterator[Batch]:
        entries = self._entries.batches(self._source.store, rows, self.batch_size)
        ahead = -(-_PREFETCH_ROWS // self.batch_size) * self.batch_size
        for start in range(0, len(rows), self.batch_size):
            batch: Batch = {"x": self._x(rows[start : start + self.batch_size])} if self.inputs.width else {}
            batch |= next(entries)
            # Unshuffled rows are a scan, which the kernel reads ahead by itself.
            if self.shuffle and self.inputs.width and start % ahead == 0:
                first = start + (ahead if start else self.batch_size)
                self._source.store.prefetch(rows[first : start + 2 * ahead])
            self._resume.taken += 1
            yield batch

    def _x(self, rows: np.ndarray) -> torch.Tensor:
        if self.packed:
            return torch.from_numpy(self._source.store.packed(rows))
        return self._decoder.read(self._source.store, rows)

    def _settings(self, rounds_window: int) -> dict[str, Any]:
        """The settings that determine the order of rows."""
        shards = " ".join(str(shard.rows) for shard in self._source.store.shards)
        window = (rounds_window or self._window()) if self.shuffle and self._streams else None
        return {
            "rows": self.num_rows,
            "selection": self._source.digest,
            "fit_id": self.fit_id,
            "batch_size": self.batch_size,
            "shuffle": self.shuffle,
            "seed": self.seed,
            "remainder": self.remainder,
            "world_size": self._rank()[1],
            "buffered_steps": window,
            "shard_groups": True if window and not rounds_window else None,  # The first release saved no such key.
            "shard_sizes": window and files.checksum(shards.encode()),
        }

    def state_dict(self, taken: int | None = None) -> dict[str, Any]:
        """Save the position in the epoch.

        Args:
            taken: The number of batches that the current loop has received. Required with DataLoader workers, because
                they read ahead.

        Returns:
            Plain data, valid for every rank and any number of workers.

        Raises:
            ConfigError: Workers are in use and `taken` is missing.
        """
        epoch, step, window = self._resume.position(None if taken is None else whole_number("taken", taken, 0))
        shards = shards_digest(self._source.store.shards)
        return {"epoch": epoch, "step": step, "shards": shards, **self._settings(window)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume the next iteration from a saved position. Later iterations start at their first batch.

        Warns if the state was saved on different shards.

        Args:
            state: The result of `state_dict`.

        Raises:
            ConfigError: The state was saved with another fit, choice of rows, or setting that affects the order.
        """
        epoch, step = whole_number("epoch", state.get("epoch"), 0), whole_number("step", state.get("step"), 0)
        is_in_rounds = state.get("buffered_steps") and not state.get("shard_groups")
        rounds_window = whole_number("buffered_steps", state["buffered_steps"], 1) if is_in_rounds else 0
        for name, value in self._settings(rounds_window).items():
            if state.get(name) != value:
                raise ConfigError(
                    f"the state was saved with {name}={state.get(name)!r}, but this data set has {value!r}, so rows "
                    "would be lost or repeated. Open it as before, or start a new epoch with set_epoch."
                )
        # Not an error: a repaired output, or the same rows in another format, also has different shards.
        if step and state.get("shards") not in (None, shards_digest(self._source.store.shards)):
            warnings.warn(
                f"the state was saved on other shards than those of {self._table.output.folder}. Unless they hold the "
                "same rows in the same order, the rest of this epoch misses some rows and repeats others.",
                stacklevel=2,
            )
        self._resume.seek(Position(epoch, step, rounds_window))


def _group_rank() -> tuple[int, int] | None:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None


def _checked_rank(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None or whole_number("rank", rank, 0) >= whole_number("world_size", world_size, 1):
        raise ConfigError(f"give both rank and world_size, the first below the second, not {rank} and {world_size}")
    return int(rank), int(world_size)
