"""A hash table from values to their positions. Arrow's `index_in` would build its own again for every batch."""

import numpy as np
import pyarrow as pa

from ...quantization.kernels.jit import frozen, kernel
from .values import to_arrays


class ValueIndex:
    """Finds values among distinct `values` of the same type, none of them null."""

    def __init__(self, values: pa.Array) -> None:
        self._offsets, self._bytes = _as_bytes(values)
        self._slots = np.full(1 << (2 * len(values)).bit_length(), -1, np.int32)
        _insert(_hashes(self._offsets, self._bytes), self._slots)

    def find(self, values: pa.Array) -> np.ndarray:
        """int64: the position of each of `values`, which has no nulls, or -1."""
        offsets, data = _as_bytes(values)
        found: np.ndarray = _find(_hashes(offsets, data), offsets, data, self._slots, self._offsets, self._bytes)
        return found


def value_hashes(values: pa.Array) -> np.ndarray:
    """uint64: a hash of each value that is the same in every process."""
    hashes: np.ndarray = _hashes(*_as_bytes(values))
    return hashes


def _as_bytes(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    arrays = to_arrays(values)
    if (numbers := arrays.get("numbers")) is None:
        return frozen(arrays["offsets"]), frozen(arrays["bytes"])
    return frozen(np.arange(len(numbers) + 1) * numbers.itemsize), frozen(numbers.view(np.uint8))


@kernel
def _hashes(offsets: np.ndarray, data: np.ndarray) -> np.ndarray:
    """FNV-1a, with a last step that brings its well-mixed high bits down to the low ones."""
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for i in range(len(hashes)):
        state = np.uint64(0xCBF29CE484222325)
        for at in range(offsets[i], offsets[i + 1]):
            state = (state ^ np.uint64(data[at])) * np.uint64(0x100000001B3)
        state = (state ^ (state >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        hashes[i] = state ^ (state >> np.uint64(32))
    return hashes


@kernel
def _insert(hashes: np.ndarray, slots: np.ndarray) -> None:
    mask = len(slots) - 1
    for i in range(len(hashes)):
        slot = np.int64(hashes[i] & np.uint64(mask))
        while slots[slot] >= 0:
            slot = (slot + 1) & mask
        slots[slot] = i


@kernel
def _find(
    hashes: np.ndarray,
    offsets: np.ndarray,
    data: np.ndarray,
    slots: np.ndarray,
    known_offsets: np.ndarray,
    known_data: np.ndarray,
) -> np.ndarray:
    mask, found = len(slots) - 1, np.full(len(hashes), -1, np.int64)
    for i in range(len(hashes)):
        slot, start, size = np.int64(hashes[i] & np.uint64(mask)), offsets[i], offsets[i + 1] - offsets[i]
        while slots[slot] >= 0:
            known_start, same = known_offsets[slots[slot]], 0
            if known_offsets[slots[slot] + 1] - known_start == size:
                while same < size and data[start + same] == known_data[known_start + same]:
                    same += 1
                if same == size:
                    found[i] = slots[slot]
                    break
            slot = (slot + 1) & mask
    return found
