"""The missing-value mask: bits that turn features of other segments into NaN."""

from dataclasses import dataclass

import numpy as np

from ..base.serialization import checked_array
from ..errors import BadValueError
from ..kernels.arrays import check_out
from ..kernels.jit import byte_at, kernel
from ..kernels.memory import prefetch_row
from .segment import Segment


@dataclass(eq=False)
class Mask(Segment):
    """Feature `columns[j]` is missing where bit `slots[j]` is set, highest bit first. A vector may share one bit.

    The other segments then encode the placeholder `stand_in[j]`. Unlike other forms, `decode` works on the whole row.
    """

    form = "mask"
    holds_nan = True
    slots: np.ndarray
    stand_in: np.ndarray

    def __post_init__(self) -> None:
        super().__post_init__()
        self.slots = checked_array("slots", self.slots, np.int64, len(self.columns))
        self.stand_in = checked_array("stand_in", self.stand_in, np.float32, len(self.columns))
        self._first_of_slot = np.unique(self.slots, return_index=True)[1]
        self._min_width = int(self.columns.max(initial=-1)) + 1
        self._size = int(self.slots.max(initial=-1)) // 8 + 1
        self._check_slots()

    def _check_slots(self) -> None:
        if not np.array_equal(self.slots[self._first_of_slot], np.arange(len(self._first_of_slot))):
            raise ValueError("mask bits must count up from 0")

    @property
    def size(self) -> int:
        return self._size

    def _check_decoded(self, rows: int, out: np.ndarray) -> None:
        width = out.shape[1] if isinstance(out, np.ndarray) and out.ndim == 2 else 0
        check_out(out, (rows, max(width, self._min_width)), np.float32)

    def _decode(self, addresses: np.ndarray, out: np.ndarray) -> None:
        _write_nans(addresses, self.size, self.columns, self.slots, out)

    def reference_encode(self, x: np.ndarray) -> np.ndarray:
        missing = np.isnan(x)
        flags = missing[:, self._first_of_slot]
        if len(self._first_of_slot) < len(self.slots) and (partial := missing != flags[:, self.slots]).any():
            row, column = np.argwhere(partial)[0]
            column = np.flatnonzero(missing[row] & (self.slots == self.slots[column]))[0]
            problem = (
                "only part of the vector is missing, and the fit can only mark all of it. "
                "Fit again with --nullable naming the column, or with --fill."
            )
            raise BadValueError(int(row), int(column), problem)
        return np.packbits(flags, axis=1)

    def reference_decode(self, packed: np.ndarray) -> np.ndarray:
        """Whether each of `columns` is missing."""
        return np.unpackbits(packed, axis=1)[:, self.slots].astype(bool)


@kernel
def _write_nans(addresses: np.ndarray, size: int, columns: np.ndarray, slots: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(addresses)):
        prefetch_row(addresses, i, size)
        flags = 0
        for k in range(size):
            flags |= byte_at(addresses[i] + k)
        if flags:
            for j in range(len(columns)):
                if byte_at(addresses[i] + (slots[j] >> 3)) & (128 >> (slots[j] & 7)):
                    out[i, columns[j]] = np.nan
