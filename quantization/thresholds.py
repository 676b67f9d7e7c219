"""A rounding rule as plain data: the values at which a column's code changes.

Any rule under which the level never falls as the value rises has this form, to the last bit. So a scheme states its
rule once, in NumPy, and the fit encodes by it without the scheme's code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .jit import kernel
from .plain import Plain, checked_array
from .sketch import float_keys, key_floats


@dataclass(eq=False)
class Thresholds(Plain):
    """A column of b bits has 2^b entries, and the columns' entries are concatenated.

    A value takes the code of the last entry whose edge it reaches. The first edge is -inf, and -0 lies below +0.
    """

    edges: np.ndarray
    codes: np.ndarray

    def __post_init__(self) -> None:
        self.edges = checked_array("edges", self.edges, np.float32, None)
        self.codes = checked_array("codes", self.codes, np.uint8, len(self.edges))
        self._keys = float_keys(self.edges)

    @classmethod
    def between(cls, edges: Sequence[np.ndarray]) -> "Thresholds":
        """From each column's 2^b - 1 ascending edges, with codes counting up from 0."""
        codes = np.concatenate([np.arange(len(column) + 1) for column in edges])
        # An edge at zero is stored as -0, so that both zeros get one code.
        joined = np.concatenate([np.r_[-np.inf, column] for column in edges]).astype(np.float32)
        return cls(np.where(joined == 0, np.float32(-0.0), joined), codes)

    @classmethod
    def nearest(cls, levels: Sequence[np.ndarray]) -> "Thresholds":
        """Rounding to the nearest of each column's 2^b ascending float32 levels."""
        edges = []
        for column in levels:
            middle = ((column[:-1].astype(np.float64) + column[1:]) / 2).astype(np.float32)
            edges.append(np.where(middle > column[:-1], middle, column[1:]))
        return cls.between(edges)

    @classmethod
    def of_rule(cls, rule: Callable[[np.ndarray], np.ndarray], width: int, codes: np.ndarray) -> "Thresholds":
        """Tabulate a rule by bisection over all float32 values.

        `rule` maps float32 `[rows, width]` to the rank of each value's level, and rank r is stored as `codes[r]`.
        """
        ranks = np.arange(len(codes))[:, None]
        lowest, highest = float_keys(np.array([-np.inf, np.inf])).tolist()
        low, high = np.full((len(codes), width), lowest), np.full((len(codes), width), highest + 1)
        with np.errstate(all="ignore"):
            for _ in range(32):
                middle = np.minimum((low + high) // 2, highest)
                reached = rule(key_floats(middle)) >= ranks
                low, high = np.where(reached, low, middle + 1), np.where(reached, middle, high)
        return cls(key_floats(high).T.reshape(-1), np.tile(codes, width))  # A rank that nothing reaches gets NaN.

    def check(self, bits: np.ndarray) -> None:
        sizes = 1 << bits
        if len(self.edges) != sizes.sum() or (self.codes >= np.repeat(sizes, sizes)).any():
            raise ValueError("the thresholds do not match the columns' widths")

    def apply(self, x: np.ndarray, bits: np.ndarray, out: np.ndarray) -> None:
        """Write the codes of C-contiguous float32 `[rows, columns]` to the first columns of `out`."""
        _search(x.view(np.int32), bits, self._keys, self.codes, out)

    def reference(self, x: np.ndarray, bits: np.ndarray) -> np.ndarray:
        """The same codes in plain NumPy."""
        out, ends = np.empty(x.shape, np.uint8), np.cumsum(1 << bits)
        for j, (start, end) in enumerate(zip(ends - (1 << bits), ends, strict=True)):
            out[:, j] = self.codes[start + np.searchsorted(self._keys[start + 1 : end], float_keys(x[:, j]), "right")]
        return out


@kernel
def _search(x: np.ndarray, bits: np.ndarray, edges: np.ndarray, codes: np.ndarray, out: np.ndarray) -> None:
    """A binary search without branches, a step at a time over a run of rows so that the loads overlap."""
    keys, found = np.empty(256, np.int64), np.empty(256, np.int64)
    for first in range(0, len(x), len(keys)):
        rows, start = min(len(keys), len(x) - first), 0
        for j in range(len(bits)):
            for i in range(rows):
                value = np.int64(x[np.uint64(first + i), j])
                keys[i], found[i] = (value ^ ((value >> 31) | 0x80000000)) & 0xFFFFFFFF, start
            step = (1 << bits[j]) >> 1
            while step:
                for i in range(rows):
                    found[i] += step & ~((keys[i] - np.int64(edges[np.uint64(found[i] + step)])) >> 63)
                step >>= 1
            for i in range(rows):
                out[np.uint64(first + i), j] = codes[np.uint64(found[i])]
            start += 1 << bits[j]
