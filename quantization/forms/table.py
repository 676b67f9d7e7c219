"""Lookup tables: an arbitrary value for each column and code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..base.serialization import checked_array
from ..kernels.jit import address_of, byte_at, copy_bytes, kernel
from ..kernels.memory import prefetch_output, prefetch_row
from . import table_decode
from .affine_decode import lane_shifts
from .bitpack import BitLayout, BitOrder
from .segment import Segment
from .thresholds import Thresholds


@dataclass(eq=False)
class Table(Segment):
    """A lookup table per column. `Table.of_levels` is the easy way to build one.

    Args:
        columns: The indices of the features that the segment holds.
        bits: `[len(columns)]`, the width of each column's codes, 0 to 8.
        values: What each code decodes to: `2**bits[j]` entries for column `j`, concatenated. If a column's last
            entry is NaN, that code marks a missing value.
        thresholds: The rounding rule.
        order: Whether the first code is in the "high" or the "low" bits of a byte. "low" needs one width of 1, 2, 4
            or 8 bits.

    Raises:
        ValueError: `bits`, `order`, the thresholds or an array's shape is invalid.
    """

    form = "table"
    decodes_strided_rows = True
    bits: np.ndarray
    values: np.ndarray
    thresholds: Thresholds
    order: BitOrder = "high"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.bits = checked_array("bits", self.bits, np.int64, len(self.columns))
        self.layout = self._bit_layout()
        self.values = checked_array("values", self.values, np.float32, int((1 << self.bits).sum()))
        self.thresholds.check(self.bits)
        self.starts = np.cumsum(1 << self.bits) - (1 << self.bits)

    def _bit_layout(self) -> BitLayout:
        return BitLayout(self.bits, self.order)

    @classmethod
    def of_levels(
        cls, columns: np.ndarray, levels: Sequence[np.ndarray], thresholds: Thresholds | None = None
    ) -> "Table":
        """Build a table from each column's levels.

        Args:
            columns: The indices of the features.
            levels: For each column, `2**b` levels with b from 0 to 8. They must ascend unless `thresholds` is given.
            thresholds: The rounding rule. By default, values round to the nearest level.

        Returns:
            The segment.

        Raises:
            ValueError: A column has the wrong number of levels, or they do not ascend.
        """
        levels = [np.asarray(column, np.float32) for column in levels]
        bits = np.array([len(column).bit_length() - 1 for column in levels])
        for j, column in enumerate(levels):
            if column.ndim != 1 or len(column).bit_count() != 1:
                raise ValueError(f"a column has 1, 2, 4, ... or 256 levels, but column {j} has {list(column.shape)}")
            if thresholds is None and not (column[:-1] <= column[1:]).all():
                raise ValueError(f"the levels of column {j} must ascend. Sort them, or pass thresholds.")
        return cls(columns, bits, np.concatenate(levels), thresholds or Thresholds.nearest(levels))

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Table":
        return cls(**{**plain, "thresholds": Thresholds.from_plain(plain["thresholds"])})

    @property
    def size(self) -> int:
        return self.layout.size

    @cached_property
    def marks_missing(self) -> np.ndarray:
        return np.isnan(self.values[self.starts + self._last_codes])

    @cached_property
    def _last_codes(self) -> np.ndarray:
        return ((1 << self.bits) - 1).astype(np.uint8)

    @cached_property
    def _byte_values(self) -> np.ndarray:
        """float32 `[size, 256, codes in a byte]`: what each value of each byte decodes to.

        If all columns have the same levels, all bytes share one table, which stays in cache.
        """
        per_byte, levels = 8 // self.layout.uniform, self.values.reshape(len(self.columns), -1)
        shared = (levels.view(np.uint32) == levels[0].view(np.uint32)).all()
        size = 1 if shared else self.size
        levels = np.resize(levels, (size, per_byte, levels.shape[1]))
        one_byte = BitLayout(np.full(per_byte, self.layout.uniform), self.order)
        codes = one_byte.reference_unpack(np.arange(256, dtype=np.uint8)[:, None])
        return np.ascontiguousarray(levels[:, np.arange(per_byte), codes])

    @cached_property
    def _vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """The shifts and the levels, as `select_rows` takes them."""
        levels = self.values.reshape(len(self.columns), -1)
        return lane_shifts(self.layout.positions), table_decode.level_vectors(levels)

    def _encode(self, x: np.ndarray, out: np.ndarray) -> None:
        codes = self.layout.blank_codes(len(x))
        if self.marks_missing.any():
            missing = np.isnan(x)
            self.thresholds.apply(np.where(missing, np.float32(0), x), self.bits, codes)
            codes[:, : len(self.bits)] |= missing * self._last_codes
        else:
            self.thresholds.apply(x, self.bits, codes)
        self.layout.pack(codes, out)

    def _decode(self, addresses: np.ndarray, out: np.ndarray) -> None:
        if self.layout.uniform and table_decode.is_faster(self.layout.uniform, len(self.bits)):
            table_decode.select_rows(addresses, self.size, self.layout.uniform, *self._vectors, out)
        elif self.layout.uniform:
            _decode_bytes(addresses, self.size, self._byte_values, out)
        elif self.size:
            _decode_stream(addresses, self.size, self.layout.positions, self.bits, self.starts, self.values, out)
        else:
            out[:] = self.values

    def reference_encode(self, x: np.ndarray) -> np.ndarray:
        codes = self.thresholds.reference(x, self.bits)
        return self.layout.reference_pack(np.where(np.isnan(x) & self.marks_missing, self._last_codes, codes))

    def reference_decode(self, packed: np.ndarray) -> np.ndarray:
        return self.values[self.starts + self.layout.reference_unpack(packed)]

    def levels(self) -> list[np.ndarray]:
        return np.split(self.values, self.starts[1:])


@kernel
def _decode_bytes(addresses: np.ndarray, size: int, table: np.ndarray, out: np.ndarray) -> None:
    """One look-up per byte. Each width has its own loop, so that the copy has a constant size."""
    per_byte, width, base = table.shape[2], out.shape[1], address_of(table)
    full_bytes, step = width // per_byte, 256 * (len(table) > 1)
    for i in range(len(addresses)):
        prefetch_row(addresses, i, size)
        source, target = addresses[i], address_of(out) + out.strides[0] * i
        prefetch_output(target, 4 * width)
        if per_byte == 1:
            for k in range(full_bytes):
                copy_bytes(target + 4 * k, base + 4 * (step * k + byte_at(source + k)), 4)
        elif per_byte == 2:
            for k in range(full_bytes):
                copy_bytes(target + 8 * k, base + 8 * (step * k + byte_at(source + k)), 8)
        elif per_byte == 4:
            for k in range(full_bytes):
                copy_bytes(target + 16 * k, base + 16 * (step * k + byte_at(source + k)), 16)
        else:
            for k in range(full_bytes):
                copy_bytes(target + 32 * k, base + 32 * (step * k + byte_at(source + k)), 32)
        for j in range(full_bytes * per_byte, width):
            out[i, j] = table[len(table) - 1, byte_at(source + full_bytes), j - full_bytes * per_byte]


@kernel
def _decode_stream(
    addresses: np.ndarray,
    size: int,
    positions: np.ndarray,
    bits: np.ndarray,
    starts: np.ndarray,
    values: np.ndarray,
    out: np.ndarray,
) -> None:
    for i in range(len(addresses)):
        prefetch_row(addresses, i, size)
        source = addresses[i]
        for j in range(len(bits)):
            window = byte_at(source + positions[0, j]) << 8 | byte_at(source + positions[1, j])
            out[i, j] = values[np.uint64(starts[j] + (window >> positions[2, j] & ((1 << bits[j]) - 1)))]
