"""Packed features by position or id, as tensors."""

import os
from typing import Any, Literal

import torch

from ..quantization import ConfigError
from ..storage import RowStore
from ..storage.rowstore import Duplicates, as_rows
from .dequantizer import Dequantizer
from .tensors import column_values


class FeatureStore:
    """A float32 matrix `[rows, features]` that stays packed in memory-mapped shards.

    Rows come back as `dtype`. `fill` replaces missing values with each feature's mean or a number.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        table: str | None = None,
        expect_fit_id: str | None = None,
        *,
        dtype: torch.dtype = torch.float32,
        fill: Literal["mean"] | float | None = None,
    ) -> None:
        if isinstance(fill, str) and fill != "mean":
            raise ConfigError(f"fill must be 'mean', a number or None, not {fill!r}")
        self.__setstate__((RowStore(output_dir, table, expect_fit_id), dtype, fill))

    def __getstate__(self) -> tuple[Any, ...]:
        return self._rows, self.dtype, self._fill

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._rows: RowStore = state[0]
        self.dtype, self._fill = state[1:]
        self.codec, self.fit_id = self._rows.codec, self._rows.fit.fit_id
        self.feature_names = self._rows.fit.feature_names
        self._decoder = self.dequantizer()

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), self.codec.width))

    def __getitem__(self, rows: Any) -> torch.Tensor:
        """`[*rows.shape, features]` for row numbers, a slice or a boolean mask. Negative numbers are errors."""
        flat, shape = as_rows(_on_host(rows), len(self))
        values = torch.empty((len(flat), self.codec.width), dtype=torch.float32, device="cpu")
        self._rows.decode(flat, values.numpy())
        return self._decoder.finish(values.view(*shape, self.codec.width))

    def lookup(self, ids: Any, *, duplicates: Duplicates = "error") -> torch.Tensor:
        """The same by id. With `duplicates="latest"`, the last row of a repeated id wins."""
        return self[self._rows.rows_of(_on_host(ids), duplicates=duplicates)]

    def packed(self, rows: Any) -> torch.Tensor:
        """uint8 `[*rows.shape, bytes]`, for `dequantizer()`."""
        return torch.from_numpy(self._rows.packed(_on_host(rows)))

    def dequantizer(self) -> Dequantizer:
        """A new module that decodes `packed(rows)` to `self[rows]`."""
        fill = self._rows.fit.means if isinstance(self._fill, str) else self._fill
        return Dequantizer(self.codec, dtype=self.dtype, fill=fill)

    def column(self, name: str, rows: Any = None) -> torch.Tensor | list[Any]:
        """A passed-through column: a tensor if one can hold it exactly, or else a list."""
        return column_values(self._rows.take([name], _on_host(rows)).column(0))


def _on_host(values: Any) -> Any:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else values
