"""Bags of rows: finding their addresses, and pooling decoded rows."""

from typing import NamedTuple

import numpy as np

from .jit import frozen, kernel

MODES = ("sum", "mean", "max")
LOOKAHEAD = 96
"""Rows between a prefetch and its use. On 64-byte rows in main memory, 48 was 10% slower and 192 no faster."""


class Bags(NamedTuple):
    """Bag `b` holds the entries from `bounds[b, 0]` up to `bounds[b, 1]`. Each bag starts where the last one stops."""

    addresses: np.ndarray
    """int64, each entry's packed row. `LOOKAHEAD` more addresses follow, which may only be prefetched."""
    weights: np.ndarray
    """float32, one for each entry, or empty if there are none."""
    bounds: np.ndarray
    """int64 `[bags, 2]`."""


def locate_bags(
    packed: np.ndarray, rows: np.ndarray, starts: np.ndarray, weights: np.ndarray | None, padding_row: int | None
) -> Bags | None:
    """Find the packed rows of each bag, and leave out padding.

    Args:
        packed: C-contiguous uint8 `[total, bytes]`, which the caller keeps alive.
        rows: Integers `[entries]`.
        starts: Integers `[bags + 1]`: where each bag starts in `rows`, and where the last one stops.
        weights: Numbers `[entries]`, or None.
        padding_row: The row to leave out, or None.

    Returns:
        The bags, or None if a row is out of range or `starts` does not ascend from 0 to `entries`.
    """
    if (
        packed.dtype != np.uint8
        or not packed.flags.c_contiguous
        or (weights is not None and weights.shape != rows.shape)
    ):
        raise ValueError("bags need a C-contiguous uint8 matrix, and as many weights as rows")
    weights = np.empty(0, np.float32) if weights is None else np.array(weights, np.float32)
    bags = Bags(np.empty(len(rows) + LOOKAHEAD, np.int64), weights, np.empty((len(starts) - 1, 2), np.int64))
    rows, starts = frozen(np.ascontiguousarray(rows, np.int64)), frozen(np.ascontiguousarray(starts, np.int64))
    padding_row = -1 if padding_row is None else padding_row
    return bags if _locate(packed.ctypes.data, *packed.shape, rows, starts, padding_row, *bags) else None


@kernel
def _locate(
    first_address: int,
    total: int,
    size: int,
    rows: np.ndarray,
    starts: np.ndarray,
    padding_row: int,
    addresses: np.ndarray,
    weights: np.ndarray,
    bounds: np.ndarray,
) -> bool:
    is_valid = starts[0] == 0 and starts[-1] == len(rows)
    for i in range(len(rows)):
        is_valid &= np.uint64(rows[i]) < np.uint64(total)
        addresses[i] = first_address + rows[i] * size
    for bag in range(len(bounds)):
        bounds[bag, 0], bounds[bag, 1] = starts[bag], starts[bag + 1]
        is_valid &= starts[bag] <= starts[bag + 1]
    addresses[len(rows) :] = first_address
    if is_valid and padding_row >= 0:
        kept = 0
        for bag in range(len(bounds)):
            start, stop, bounds[bag, 0] = bounds[bag, 0], bounds[bag, 1], kept
            for i in range(np.uint64(start), np.uint64(stop)):
                addresses[kept] = addresses[i]
                if len(weights):
                    weights[kept] = weights[i]
                kept += rows[i] != padding_row
            bounds[bag, 1] = kept
    return bool(is_valid)


@kernel
def pool_rows(
    values: np.ndarray, first: int, weights: np.ndarray, bounds: np.ndarray, is_max: bool, out: np.ndarray
) -> None:
    """Pool the decoded entries from `first` on into their bags' rows of `out`, which start as zeros."""
    for bag in range(np.searchsorted(bounds[:, 1], first), len(bounds)):
        start, stop = bounds[bag, 0], bounds[bag, 1]
        if start >= first + len(values):
            break
        for entry in range(max(start, first), min(stop, first + len(values))):
            i, b = np.uint64(entry - first), np.uint64(bag)
            if is_max:
                for j in range(out.shape[1]):
                    replaces = entry == start or values[i, j] > out[b, j] or np.isnan(values[i, j])
                    out[b, j] = values[i, j] if replaces else out[b, j]
            else:
                weight = weights[entry] if len(weights) else np.float32(1)
                for j in range(out.shape[1]):
                    out[b, j] += weight * values[i, j]
