"""Packed features by position or id, as tensors."""

import copy
import math
import numbers
import os
import warnings
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import torch

from ..quantization import ConfigError
from ..quantization.inputs import Fill, Marks, ModelInputs, Names, Normalize
from ..quantization.kernels.arrays import aligned_empty
from ..quantization.kernels.memory import gather_bytes
from ..storage import Output, RowStore, Vocabulary
from ..storage.access.rowstore import Duplicates, as_rows, check_rows, shards_digest
from ..storage.access.shapes import Shapes, passed_through, table_shapes
from ..storage.categories.vocabulary import code_array
from .batches import SparseFeature
from .dequantizer import Dequantizer
from .device_gather import fused_gather, is_device_index
from .matrix import empty_matrix, load_matrix, row_addresses
from .search import Metric, topk
from .tensors import Values, column_values, device_and_dtype, on_host, whole_number
from .threads import in_threads

Missing = Literal["error", "zeros", "mean", "nan"] | float
_CPU = torch.device("cpu")


class FeatureStore:
    """A feature matrix `[rows, features]` that stays packed, and decodes the rows that you index.

    The packed rows stay in memory-mapped shards unless `to`, `pin_memory_` or `share_memory_` loads them.

    Args:
        output_dir: An output's folder or URL, or an open `Output`.
        table: The table's name. Optional if the output has only one.
        expect_fit_id: The fit id that the table must have.
        dtype: The floating-point type of decoded rows.
        fill: What replaces a missing value: "mean" for each feature's mean, a number, or None to keep NaN.
        threads: The most threads for one large gather on the CPU.
        features: The columns to decode, in order: names, globs, or single features such as "emb[3]". By default all.
        normalize: "standard" for mean 0 and variance 1, "quantile" for a standard normal distribution, or a dict of
            those or None by column name or glob. It uses the statistics of the fitted rows, and follows `fill`.
        missing_marks: The selected columns, by name or glob, that get a column `missing(NAME)` after all features. It
            is 1 where the value was missing, and else 0. True marks all that can be missing.

    Attributes:
        feature_names: The names of the matrix's columns.
        spans: Where each selected column lies in a decoded row: a slice, by name.
        shapes: The shape of each selected column in one row, by name: `()` for a scalar.
        inputs: The `ModelInputs` that turns packed rows into this matrix's rows.
        fit_id: The id of the table's fit.
        codec: The `Codec` of the packed rows, with all features and no normalization.
        device: Where the packed rows are, and where decoded rows are returned.

    Raises:
        ConfigError: An argument is invalid, or the table is unknown or ambiguous.
        ManifestError: The folder is not a complete output.
        FitMismatchError: The fit id is not `expect_fit_id`.
        ShardError: A local shard is absent or has the wrong size.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str] | Output,
        table: str | None = None,
        expect_fit_id: str | None = None,
        *,
        dtype: torch.dtype = torch.float32,
        fill: Fill = None,
        threads: int = 1,
        features: Names = None,
        normalize: Normalize = None,
        missing_marks: Marks = False,
    ) -> None:
        threads = whole_number("threads", threads, 1)
        options = copy.deepcopy({"features": features, "normalize": normalize, "missing_marks": missing_marks})
        self.__setstate__((RowStore(output_dir, table, expect_fit_id), dtype, fill, threads, None, options))

    def __getstate__(self) -> tuple[Any, ...]:
        """A private copy in host memory is not pickled: the receiver maps the shards, and so shares their pages."""
        send_matrix = self.device != _CPU or self.is_shared()
        return self._rows, self.dtype, self._fill, self.threads, self._matrix if send_matrix else None, self._options

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._rows: RowStore = state[0]
        self.dtype, self._fill, self.threads = state[1:4]
        self.codec, self.fit_id = self._rows.codec, self._rows.fit.fit_id
        self._options: dict[str, Any] = state[5] if len(state) > 5 else {}  # Earlier releases pickled none.
        self.inputs: ModelInputs = self._rows.fit.inputs(fill=self._fill, **self._options)
        self.feature_names, self.spans, self.shapes = self.inputs.feature_names, self.inputs.spans, self.inputs.shapes
        self._shapes: dict[str, Shapes] = {}
        self._attach(state[4])

    def _attach(self, matrix: torch.Tensor | None) -> Self:
        self._matrix, self.device = matrix, _CPU if matrix is None else matrix.device
        self._on_cpu, self._decoder = self.device == _CPU, self.dequantizer()
        self._device_decoders = {self.device: self._decoder}
        return self

    def refresh(self) -> bool:
        """Move to the output's latest version. Row numbers may change, and ids do not.

        A store whose rows are loaded loads them again, into the same kind of memory. Layers and graphs that were built
        from the store keep the rows that they have.

        Returns:
            Whether the table's rows or their shards have changed.

        Raises:
            FitMismatchError: The output was replaced by one with another fit. The store is then unchanged.
        """
        latest, matrix = self._rows.latest(), self._matrix
        has_changed = shards_digest(latest.shards) != shards_digest(self._rows.shards)
        if has_changed and matrix is not None:
            matrix = empty_matrix(latest, device=self.device, pin_memory=self.is_pinned())
            matrix = load_matrix(latest, matrix.share_memory_() if self.is_shared() else matrix)
        self.__setstate__((latest, self.dtype, self._fill, self.threads, matrix, self._options))
        return has_changed

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"FeatureStore({len(self):,} x {self.inputs.width}, {self.nbytes:,} bytes on {self.device})"

    @property
    def shape(self) -> torch.Size:
        """`[rows, features]`."""
        return torch.Size((len(self), self.inputs.width))

    def size(self, dim: int | None = None) -> Any:
        """`shape`, or its entry `dim`, as for a tensor."""
        return self.shape if dim is None else self.shape[dim]

    @property
    def nbytes(self) -> int:
        """The size of the packed rows in bytes."""
        return len(self) * self.codec.bytes_per_row

    @property
    def columns(self) -> list[str]:
        """The names of the pass-through and categorical columns, for `column`."""
        return passed_through(self._rows.table, self._rows.fit)

    @property
    def categorical_names(self) -> list[str]:
        """The names of the categorical columns, for `vocabulary` and `column`."""
        return list(self._rows.fit.vocabularies)

    @property
    def sparse_names(self) -> list[str]:
        """The names of the sparse features, for `sparse`."""
        return [feature.name for feature in self._rows.fit.sparse]

    @property
    def label(self) -> str | None:
        """The name of the label column, or None."""
        return self._rows.table.entry.label

    def __getitem__(self, rows: Any) -> torch.Tensor:
        """Decode rows by position.

        Args:
            rows: Row numbers of any shape, a slice or a boolean mask.

        Returns:
            `[*rows.shape, features]` of `dtype`, on the store's device.

        Raises:
            RowIndexError: A row is negative, out of range or not an integer.
        """
        if not self._on_cpu:
            return self.gather(rows)
        flat, shape = as_rows(on_host(rows), len(self._rows))
        values = aligned_empty((len(flat), self.inputs.width), np.float32)
        if self.threads > 1:
            in_threads(self._decode, flat, values, self.threads)
        else:
            self._decode(flat, values)
        tensor = torch.from_numpy(values if len(shape) == 1 else values.reshape(*shape, self.inputs.width))
        return tensor if self.dtype is torch.float32 else tensor.to(self.dtype)

    def _decode(self, rows: np.ndarray, out: np.ndarray) -> None:
        if (matrix := self._matrix) is None:
            self._rows._gather(rows, out, self.inputs.decode_scattered)
        else:
            self.inputs.decode_scattered(row_addresses(matrix, rows), out)

    def unflatten(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        """Divide decoded rows into their columns.

        Args:
            x: `[..., features]`, as this store returns it.

        Returns:
            A view `[..., *shape]` of each column, by name.

        Raises:
            ConfigError: `x` has another width.
        """
        return self.inputs.unflatten(x)

    def packed(self, rows: Any) -> torch.Tensor:
        """Gather rows without decoding them, for `dequantizer()`.

        Args:
            rows: Row numbers of any shape, a slice or a boolean mask.

        Returns:
            uint8 `[*rows.shape, bytes_per_row]` on the store's device. It is pinned if the store is, except in a
                DataLoader worker.

        Raises:
            RowIndexError: A row is negative, out of range or not an integer.
        """
        if (matrix := self._matrix) is None:
            return torch.from_numpy(self._rows.packed(on_host(rows)))
        if not self._on_cpu:
            index = self._device_rows(rows)
            return matrix.index_select(0, index.reshape(-1)).view(*index.shape, matrix.shape[1])
        flat, shape = as_rows(on_host(rows), len(self))
        # A forked worker cannot reach the accelerator's driver, not even to ask about pinning.
        pinned = torch.utils.data.get_worker_info() is None and matrix.is_pinned()
        out = torch.empty((len(flat), matrix.shape[1]), dtype=torch.uint8, device=_CPU, pin_memory=pinned)
        gather_bytes(row_addresses(matrix, flat), matrix.shape[1], out.numpy())
        return out.view(*shape, matrix.shape[1])

    def prefetch(self, rows: Any, columns: Sequence[str] = ()) -> None:
        """Start reading rows from disk in the background, for a later gather. A loaded store does nothing.

        Args:
            rows: Row numbers of any shape, a slice or a boolean mask. Only the first 128 MiB of pages are read.
            columns: Pass-through columns. Those that hold one number for each row, and no nulls, are read too.

        Raises:
            ConfigError: A column is unknown.
            RowIndexError: A row is negative, out of range or not an integer.
        """
        if self._matrix is None and (self.inputs.width or columns):
            self._rows.prefetch(on_host(rows), columns)

    def gather(self, rows: Any, device: Any = None, *, non_blocking: bool = False) -> torch.Tensor:
        """Decode rows by position on a device. Only packed bytes cross to it, and it reads a pinned store directly.

        Args:
            rows: Row numbers of any shape, a slice or a boolean mask.
            device: Where to decode. By default the store's device, as for `store[rows]`.
            non_blocking: If `rows` is on that device, do not wait for the Triton kernel's range check. A row out of
                range then fails a device-side assertion, as in torch's own indexing.

        Returns:
            `[*rows.shape, features]` of `dtype`, on `device`.

        Raises:
            RowIndexError: A row is negative, out of range or not an integer.
        """
        device = self.device if device is None else torch.empty(0, device=device).device  # "cuda" gets its index.
        if self._on_cpu and device == _CPU:
            return self[rows]
        if device not in self._device_decoders:
            self._device_decoders[device] = self.dequantizer().to(device)
        decoder, matrix = self._device_decoders[device], self._matrix
        values = None if matrix is None else fused_gather(decoder, matrix, rows, device, non_blocking)
        return decoder(self.packed(rows).to(device, non_blocking=self._on_cpu)) if values is None else values

    def _device_rows(self, rows: Any) -> torch.Tensor:
        """Checked row numbers on the device."""
        if is_device_index(rows, self.device):
            if rows.numel() and not rows.is_meta:
                check_rows(on_host(torch.stack(rows.aminmax())), len(self))
            return rows
        flat, shape = as_rows(on_host(rows), len(self))
        check_rows(flat, len(self))
        return torch.tensor(flat, device=self.device).view(shape)

    def rows_of(self, ids: Any, *, duplicates: Duplicates = "error") -> torch.Tensor:
        """Look up row numbers by id.

        Args:
            ids: Integers, strings or UUIDs, as a tensor or array of any shape or a list.
            duplicates: If the table repeats any id, "error" raises, and "latest" picks the last row with each id.

        Returns:
            int64 row numbers in the shape of `ids`, on the CPU.

        Raises:
            UnknownIdError: No row has one of the ids.
            DuplicateIdError: The table repeats an id, and `duplicates` is "error".
            ConfigError: The table has no id column, or an argument is invalid.
        """
        return torch.from_numpy(self._rows.rows_of(on_host(ids), duplicates=duplicates))

    def lookup(self, ids: Any, *, missing: Missing = "error", duplicates: Duplicates = "error") -> torch.Tensor:
        """Decode rows by id.

        Args:
            ids: Integers, strings or UUIDs, as a tensor or array of any shape or a list.
            missing: What an unknown id gives: "error", or a row of "zeros", the features' "mean", "nan" or a number.
                Only the mean is normalized. The row's missing marks are 1.
            duplicates: If the table repeats any id, "error" raises, and "latest" picks the last row with each id.

        Returns:
            `[*ids.shape, features]` of `dtype`, on the store's device.

        Raises:
            UnknownIdError: No row has one of the ids, and `missing` is "error".
            DuplicateIdError: The table repeats an id, and `duplicates` is "error".
            ConfigError: The table has no id column, or an argument is invalid.
        """
        default = None if isinstance(missing, str) and missing == "error" else self._default_row(missing)
        rows = self._rows.rows_of(on_host(ids), duplicates=duplicates, allow_unknown=default is not None)
        if default is None or not (rows < 0).any():
            return self[rows]
        shape, rows = (*rows.shape, self.inputs.width), rows.reshape(-1)
        values = self[np.maximum(rows, 0)] if len(self) else self[:0].new_empty((len(rows), self.inputs.width))
        values[torch.from_numpy(np.flatnonzero(rows < 0))] = values.new_tensor(default)
        return values.view(shape)

    def _default_row(self, missing: Missing) -> np.ndarray:
        inputs, named = self.inputs, {"zeros": 0.0, "nan": math.nan}
        row = np.ones(inputs.width)
        if isinstance(missing, numbers.Real) and not isinstance(missing, bool):
            row[: len(inputs.features)] = float(missing)
        elif isinstance(missing, str) and missing in named:
            row[: len(inputs.features)] = named[missing]
        elif isinstance(missing, str) and missing == "mean":
            row[: len(inputs.features)] = inputs.normalization(self._rows.fit.means[None, inputs.features])[0]
        else:
            raise ConfigError(f"missing must be 'error', 'zeros', 'mean', 'nan' or a number, not {missing!r}")
        return row

    def topk(self, queries: Any, k: int, metric: Metric = "dot") -> tuple[torch.Tensor, torch.Tensor]:
        """Find each query's best rows, exactly as a search of `self[:]` would, in bounded memory.

        Args:
            queries: Finite numbers `[..., features]`, selected and normalized as this store's rows are.
            k: How many rows to return for each query. A store with fewer returns them all.
            metric: "dot" or "cosine", highest first, or "l2" for the Euclidean distance, lowest first.

        Returns:
            float32 scores and int64 row numbers, both `[..., min(k, rows)]`, on the store's device. Ties go to the
                lower row number, and a row with a missing value ranks last.

        Raises:
            ConfigError: `k` or `metric` is invalid, or a query has the wrong length or a value that is not finite.
        """
        return topk(self, queries, k, metric)

    def dequantizer(self) -> Dequantizer:
        """A new module, on the store's device, that decodes `packed(rows)` to `self[rows]`."""
        return Dequantizer(self.inputs, dtype=self.dtype).to(self.device)

    def column(self, name: str, rows: Any = None) -> Values:
        """Read a pass-through column, or the int64 codes of a categorical one.

        Args:
            name: One of `columns`.
            rows: Row numbers, a slice or a boolean mask. By default all rows.

        Returns:
            A CPU tensor `[rows]` or `[rows, length]` if a tensor can hold the whole column exactly, or else a list.

        Raises:
            ConfigError: There is no such column.
            RowIndexError: A row is negative, out of range or not an integer.
        """
        values = self._rows.take([name], on_host(rows)).column(0)
        if name not in self._shapes:
            self._shapes[name] = table_shapes(self._rows.table, [name])
        column = column_values(values, self._shapes[name].get(name))
        return column.long() if isinstance(column, torch.Tensor) and name in self._rows.fit.vocabularies else column

    def batch_column(self, name: str, rows: Any = None) -> Values:
        """`column` as a batch holds it: lists of categories are int64 `[rows, longest]`, padded with the code 0."""
        if name not in self._rows.fit.vocabularies:
            return self.column(name, rows)
        return torch.from_numpy(code_array(self._rows.take([name], on_host(rows)).column(0)))

    def vocabulary(self, name: str) -> Vocabulary:
        """The value of each code of a categorical column.

        Args:
            name: One of `categorical_names`.

        Returns:
            A `Vocabulary`, which reads like a list: `vocabulary[code]` is a value, and `len(vocabulary)` counts the
                codes. The code 0 means missing, and 1 unknown.

        Raises:
            ConfigError: There is no such categorical column.
        """
        return self._rows.vocabulary(name)

    def sparse(self, name: str, rows: Any = None) -> SparseFeature:
        """Decode a sparse feature.

        Args:
            name: One of `sparse_names`.
            rows: Row numbers, a slice or a boolean mask. By default all rows.

        Returns:
            A CSR feature `[rows, dimension]` of `dtype`, on the store's device.

        Raises:
            ConfigError: There is no such sparse feature.
            RowIndexError: A row is negative, out of range or not an integer.
        """
        return SparseFeature.from_rows(self._rows.sparse(name, on_host(rows))).to(self.device, self.dtype)

    def to(self, device: Any = None, dtype: torch.dtype | None = None, non_blocking: bool = False) -> Self:
        """Load all packed rows into a device's memory, or change the decoded type.

        Args:
            device: The target device. A dtype may be passed here instead.
            dtype: The floating-point type of decoded rows.
            non_blocking: As in `torch.Tensor.to`, for rows that are already loaded.

        Returns:
            A new store. This one is unchanged.

        Raises:
            ConfigError: `dtype` is not a floating-point type.
        """
        device, dtype = device_and_dtype(device, dtype)
        moved, matrix = copy.copy(self), self._matrix
        moved.dtype = dtype or self.dtype
        if matrix is not None:
            matrix = matrix.to(device=device, non_blocking=non_blocking)
        elif device is not None:
            matrix = load_matrix(self._rows, empty_matrix(self._rows, device=device))
        return moved._attach(matrix)

    def pin_memory_(self) -> Self:
        """Load the packed rows into pinned memory, and return this store. With no accelerator, only warn."""
        if not torch.cuda.is_available():
            warnings.warn("there is no accelerator, so the store is not pinned", stacklevel=2)
            return self
        if self.is_pinned():
            return self
        return self._attach(load_matrix(self._rows, empty_matrix(self._rows, device=_CPU, pin_memory=True)))

    def share_memory_(self) -> Self:
        """Load the packed rows into shared memory, which other processes get without a copy. Returns this store."""
        if self.is_shared():
            return self
        return self._attach(load_matrix(self._rows, empty_matrix(self._rows, device=_CPU).share_memory_()))

    def is_pinned(self) -> bool:
        """Whether the packed rows are in pinned memory."""
        return self._matrix is not None and self._matrix.is_pinned()

    def is_shared(self) -> bool:
        """Whether the packed rows are in shared memory."""
        return self._matrix is not None and self._on_cpu and self._matrix.is_shared()
