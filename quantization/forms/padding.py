"""The padding bits of matrix columns, which turn a position's features in other segments into zeros."""

from dataclasses import dataclass

import numpy as np

from ..kernels.jit import byte_at, frozen, kernel
from .mask import Mask


@dataclass(eq=False)
class Padding(Mask):
    """Feature `columns[j]` is 0 where bit `slots[j]` is set. The features of one position are adjacent and share a bit.

    The bit is set where all of them are zero. The other segments then encode the placeholder `stand_in[j]`.
    """

    form = "padding"

    def _check_slots(self) -> None:
        super()._check_slots()
        if (np.diff(self.slots) < 0).any():
            raise ValueError("the features of a padding bit must be adjacent")
        self._starts = np.r_[self._first_of_slot, len(self.columns)]

    @property
    def marks_missing(self) -> np.ndarray:
        return np.zeros(len(self.columns), bool)

    def _decode(self, addresses: np.ndarray, out: np.ndarray) -> None:
        _write_zeros(addresses, self._starts, self.columns, out)

    def reference_encode(self, x: np.ndarray) -> np.ndarray:
        return np.packbits(~np.logical_or.reduceat(x != 0, self._first_of_slot, axis=1), axis=1)

    def reference_decode(self, packed: np.ndarray) -> np.ndarray:
        """Whether each of `columns` is padding."""
        return super().reference_decode(packed)

    def replaced(self, x: np.ndarray, target: np.ndarray, values: np.ndarray) -> np.ndarray:
        """A copy of `target` with `values`, one for each of `columns`, where `x` has padding. Both are whole rows."""
        target = np.array(target, order="C")
        if x.shape != target.shape or x.shape[1] < self._min_width or len(values) != len(self.columns):
            raise ValueError(f"cannot replace the padding of {x.shape} in {target.shape}")
        _replace(frozen(x), self._starts, self.columns, frozen(values), target)
        return target


@kernel
def _write_zeros(addresses: np.ndarray, starts: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(addresses)):
        for slot in range(len(starts) - 1):
            if byte_at(addresses[i] + (slot >> 3)) & (128 >> (slot & 7)):
                for j in range(starts[slot], starts[slot + 1]):
                    out[i, columns[j]] = 0


@kernel
def _replace(x: np.ndarray, starts: np.ndarray, columns: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(x)):
        for slot in range(len(starts) - 1):
            at, stop = starts[slot], starts[slot + 1]
            while at < stop and x[i, columns[at]] == 0:
                at += 1
            if at == stop:
                for j in range(starts[slot], stop):
                    out[i, columns[j]] = values[j]
