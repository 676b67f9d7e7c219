"""Rounding rules stored as data: the values at which a column's code changes.

Any monotonic rule can be stored this way exactly. So a scheme writes its rule once, in NumPy, and the codec encodes by
it without the scheme's code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base.serialization import Plain, checked_array
from ..errors import ConfigError
from ..kernels.arrays import describe_array
from ..kernels.ranking import Ranker, ranker
from ..statistics.sketch import float_keys, keys_to_floats

_BLOCK_VALUES = 2**15  # Few enough that a rule's temporaries stay in cache.
_MAGNITUDES = np.r_[
    0, 10.0 ** np.arange(-40, -6, 8), 10.0 ** np.arange(-6, 6, 0.5), 10.0 ** np.arange(6, 39, 8), np.inf
]
_PROBES = np.r_[-_MAGNITUDES[::-1], _MAGNITUDES].astype(np.float32)


@dataclass(eq=False)
class Thresholds(Plain):
    """A rounding rule. A value gets the code of the last entry whose edge is at or below it; -0 is below +0.

    Args:
        edges: float32, ascending from -inf within each column. A column of b bits has `2**b` entries, and the columns
            are concatenated.
        codes: uint8, the code of each entry.

    Raises:
        ValueError: The arrays differ in length, or a code does not fit uint8.
    """

    edges: np.ndarray
    codes: np.ndarray

    def __post_init__(self) -> None:
        self.edges = checked_array("edges", self.edges, np.float32, None)
        self.codes = checked_array("codes", self.codes, np.uint8, len(self.edges))
        self._rankers: dict[bytes, Ranker] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Thresholds, (self.edges, self.codes)

    @classmethod
    def between(cls, edges: Sequence[np.ndarray]) -> "Thresholds":
        """Build a rule from the boundaries between codes.

        Args:
            edges: For each column, `2**b - 1` ascending edges.

        Returns:
            A rule whose codes count up from 0.
        """
        codes = np.concatenate([np.arange(len(column) + 1) for column in edges])
        # An edge at zero is stored as -0, so that both zeros get one code.
        joined = np.concatenate([np.r_[-np.inf, column] for column in edges]).astype(np.float32)
        return cls(np.where(joined == 0, np.float32(-0.0), joined), codes)

    @classmethod
    def nearest(cls, levels: Sequence[np.ndarray]) -> "Thresholds":
        """Build the rule that rounds to the nearest level.

        Args:
            levels: For each column, `2**b` ascending float32 levels.

        Returns:
            A rule whose codes are the indices of the levels.
        """
        return cls.between([midpoints(column[:-1], column[1:]) for column in levels])

    @classmethod
    def of_rule(cls, rule: Callable[[np.ndarray], np.ndarray], width: int, codes: np.ndarray) -> "Thresholds":
        """Tabulate a rounding function exactly, by bisection over all float32 values.

        Args:
            rule: Maps float32 `[rows, width]` to the rank of each value's level. Ranks out of range saturate. It must
                handle every value but NaN, including infinities.
            width: The number of columns.
            codes: `[2**b]`. Rank `r` is stored as `codes[r]`.

        Returns:
            Thresholds that give the same code as `rule` for every float32.

        Raises:
            ConfigError: A spot check finds that the rank falls as the value rises, or is NaN.
        """
        edges, step = np.empty((len(codes), width), np.float32), max(_BLOCK_VALUES // width, 1)
        with np.errstate(all="ignore"):
            for first in range(0, len(codes), step):
                ranks = np.arange(first, min(first + step, len(codes)), dtype=np.float32)
                edges[first : first + step] = _bisect_edges(rule, ranks[:, None], width)
            ranked = np.clip(rule(np.tile(_PROBES[:, None], width)).astype(np.float64), 0, len(codes) - 1)
        for row, column in np.argwhere(~(np.diff(ranked, axis=0) >= 0))[:1]:
            raise ConfigError(
                f"a rounding rule's rank must never fall as the value rises, but in column {column} it is "
                f"{ranked[row, column]:g} at {_PROBES[row]:g} and {ranked[row + 1, column]:g} at {_PROBES[row + 1]:g}"
            )
        edges[0] = -np.inf
        return cls(edges.T.reshape(-1), np.tile(codes, width))

    def repeated(self, times: int) -> "Thresholds":
        """Use the same rule for more columns.

        Args:
            times: The number of copies.

        Returns:
            A rule for `times` as many columns.
        """
        return Thresholds(np.tile(self.edges, times), np.tile(self.codes, times))

    def check(self, bits: np.ndarray) -> None:
        """Check that the rule fits columns of these widths.

        Args:
            bits: `[columns]`, each column's width.

        Raises:
            ValueError: A width is not 0 to 8, or the entries do not match the widths.
        """
        bits = checked_array("bits", bits, np.int64, None)
        if ((bits < 0) | (bits > 8)).any():
            raise ValueError("codes take 0 to 8 bits")
        sizes = 1 << bits
        if len(self.edges) != sizes.sum() or (self.codes >= np.repeat(sizes, sizes)).any():
            raise ValueError("the thresholds do not match the columns' widths")

    def apply(self, x: np.ndarray, bits: np.ndarray, out: np.ndarray) -> None:
        """Round values to codes.

        Args:
            x: float32 `[rows, columns]`, without NaN.
            bits: `[columns]`, each column's width.
            out: uint8 `[rows, columns or more]`. Its first columns receive the codes.

        Raises:
            ValueError: An array has the wrong shape or type, or the rule does not match `bits`.
        """
        bits = checked_array("bits", bits, np.int64, None)  # A copy, since the ranker keeps it.
        if (widths := bits.tobytes()) not in self._rankers:
            self.check(bits)
            self._rankers[widths] = ranker(self.edges, self.codes, bits)
        if not _is_matrix(x, np.float32) or x.shape[1] != len(bits):
            raise ConfigError(f"x must be a float32 array of shape [rows, {len(bits)}], got {describe_array(x)}")
        if not _is_matrix(out, np.uint8) or len(out) != len(x) or out.shape[1] < len(bits) or not out.flags.writeable:
            needed = f"a writable uint8 array of shape [{len(x)}, {len(bits)} or more]"
            raise ConfigError(f"out must be {needed}, got {describe_array(out)}")
        self._rankers[widths](x, out)

    def reference(self, x: np.ndarray, bits: np.ndarray) -> np.ndarray:
        """`apply` in plain NumPy, to test the kernels against.

        Args:
            x: float32 `[rows, columns]`, without NaN.
            bits: `[columns]`, each column's width.

        Returns:
            uint8 codes `[rows, columns]`.
        """
        out, ends, keys = np.empty(x.shape, np.uint8), np.cumsum(1 << bits), float_keys(self.edges)
        for j, (start, end) in enumerate(zip(ends - (1 << bits), ends, strict=True)):
            out[:, j] = self.codes[start + np.searchsorted(keys[start + 1 : end], float_keys(x[:, j]), "right")]
        return out


def midpoints(below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """The float32 edge halfway between each pair of float32 values. Between adjacent floats it is the upper one."""
    middle = ((below.astype(np.float64) + above) / 2).astype(np.float32)
    return np.where(middle > below, middle, above)


def _is_matrix(value: Any, dtype: type) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 2 and value.dtype == dtype


def _bisect_edges(rule: Callable[[np.ndarray], np.ndarray], ranks: np.ndarray, width: int) -> np.ndarray:
    """The lowest float32 that reaches each rank in each column, or NaN if none does."""
    lowest, highest = float_keys(np.array([-np.inf, np.inf]))
    below = np.zeros((len(ranks), width), np.uint32)  # The number of floats of lower rank, found bit by bit.
    for bit in np.uint32(1) << np.arange(31, -1, -1, dtype=np.uint32):
        probes = keys_to_floats(lowest + np.minimum(below + (bit - 1), highest - lowest))
        below |= (rule(probes) < ranks) * bit
    return keys_to_floats(lowest + np.minimum(below, highest - lowest + 1))
