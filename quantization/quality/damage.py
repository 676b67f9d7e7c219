"""The error that quantization caused, measured in pass 2 by decoding the bytes that are written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base.layout import Layout
from ..codec import Codec
from ..kernels.jit import fastmath_kernel, kernel
from ..kernels.memory import row_major
from ..statistics.cast import CastColumn, CastLoss
from ..statistics.classes import ClassCollector, ClassSums, Labels
from ..statistics.summary import Summary

# Below this ratio of squared errors, the cross term between conversion and coding is at most 0.02% of the total.
_NEGLIGIBLE_CAST = 1e-8
# The decoded values' class sums serve only one figure of the report, which is not worth a second copy of huge ones.
_MAX_CLASS_CELLS = 2**22


@dataclass(eq=False)
class Damage(Summary):
    """Error sums over rows, per feature unless stated."""

    kind = "damage"
    squared_error: np.ndarray
    """Over finite values, against the source values rather than their float32 roundings."""
    clipped: np.ndarray
    """Values outside the codec's limits, infinities included."""
    lost: np.ndarray
    """Non-zero values that decode to the same level as zero, unless that level is exact for them."""
    cosine_error: np.ndarray
    """Per vector column: one minus the cosine between the vector and its decoding."""
    cosine_rows: np.ndarray
    """Per vector column: the complete non-zero vectors, which that sum covers."""
    classes: ClassSums | None = None
    """The decoded values by label class."""

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Damage":
        return cls(**{**plain, "classes": plain["classes"] and Summary.load(plain["classes"])})

    def merge(self, other: "Damage") -> "Damage":
        classes = self.classes or other.classes
        if self.classes and other.classes:
            classes = self.classes.merge(other.classes, _MAX_CLASS_CELLS)
        return Damage(
            self.squared_error + other.squared_error,
            self.clipped + other.clipped,
            self.lost + other.lost,
            self.cosine_error + other.cosine_error,
            self.cosine_rows + other.cosine_rows,
            classes,
        )


def _zero_levels(codec: Codec) -> np.ndarray:
    """What zero decodes to in each feature, or NaN where the levels end more than a step short of it."""
    decoded = codec.decode(codec.encode(np.zeros((1, codec.width), np.float32)))[0]
    for feature, levels in enumerate(codec.levels()):
        if levels is None:
            decoded[feature] = 0
        elif (levels.min() > 0 or levels.max() < 0) and len(magnitudes := np.unique(np.abs(levels))) > 1:
            reaches_zero = magnitudes[0] <= magnitudes[1] / 2
            decoded[feature] = decoded[feature] if reaches_zero else np.nan
    return decoded


class DamageMeter:
    """Accumulates a `Damage` over batches of rows and their packed bytes."""

    def __init__(self, layout: Layout, codec: Codec) -> None:
        self._codec, self._vectors = codec, layout.vectors
        self._zero = _zero_levels(codec.unpadded)
        self._error = np.zeros(codec.width)
        self._counts = np.zeros((2, codec.width), np.int64)
        self._cosines = np.zeros((2, len(self._vectors)))
        self._classes: ClassCollector | None = None

    def add(
        self, x: np.ndarray, packed: np.ndarray, labels: Labels | None = None, casts: Sequence[CastColumn] = ()
    ) -> None:
        """Compare float32 `[rows, width]` with its packed rows. `casts` has what the conversion to float32 lost."""
        if x.shape != (len(packed), self._codec.width):
            raise ValueError(f"{len(packed)} packed rows for a matrix of shape {x.shape}")
        x, error_before = row_major(x), self._error.copy()
        if labels is None:
            for rows in self._codec.chunks(len(x)):
                self._compare(x[rows], self._codec.decode(packed[rows]))
        else:
            decoded = self._codec.decode(packed)
            self._compare(x, decoded)
            self._classes = self._classes or ClassCollector(self._codec.width, _MAX_CLASS_CELLS)
            self._classes.add(decoded, labels)
        if casts:
            self._add_cast_errors(casts, x, packed, self._error - error_before)

    def _add_cast_errors(
        self, casts: Sequence[CastColumn], x: np.ndarray, packed: np.ndarray, coding_error: np.ndarray
    ) -> None:
        """(gap + remainder)² is gap² + remainder² + 2·gap·remainder. The last term takes a second decoding."""
        loss = CastLoss.of(casts, self._codec.width)
        squares = loss.squares + loss.count * loss.mean**2
        self._error += squares
        comparable = (coding_error > 0) & (squares > _NEGLIGIBLE_CAST * coding_error)
        if comparable.any():
            decoded = self._codec.decode(packed)
            for column in (column for column in casts if comparable[column.span].any()):
                values = x[:, column.span]
                gaps = np.where(np.isfinite(values), values, np.nan).astype(np.float64) - decoded[:, column.span]
                self._error[column.span] += 2 * np.nansum(gaps * column.remainders(), axis=0)

    def _compare(self, x: np.ndarray, decoded: np.ndarray) -> None:
        counts = np.zeros((2, self._codec.width), np.int32)
        padding = self._codec.padding  # It is exact, and must not count as clipped.
        real = padding.replaced(x, x, np.full(len(padding.columns), np.nan, np.float32)) if padding else x
        _add_errors(real, decoded, *self._codec.limits, self._zero, self._error, *counts)
        self._counts += counts
        _add_cosines(x, decoded, self._vectors, self._cosines)

    def result(self) -> Damage:
        """The sums so far."""
        (clipped, lost), (cosine_error, cosine_rows) = self._counts.copy(), self._cosines.copy()
        classes = self._classes.result() if self._classes else None
        return Damage(self._error.copy(), clipped, lost, cosine_error, cosine_rows.astype(np.int64), classes)


@kernel
def _add_errors(
    x: np.ndarray,
    decoded: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    zero: np.ndarray,
    error: np.ndarray,
    clipped: np.ndarray,
    lost: np.ndarray,
) -> None:
    for i in range(len(x)):
        for j in range(len(error)):
            gap = np.float64(x[i, j]) - np.float64(decoded[i, j])
            error[j] += gap * gap if abs(x[i, j]) < np.inf else 0.0
        for j in range(len(error)):
            clipped[j] += (x[i, j] < low[j]) | (x[i, j] > high[j])
        for j in range(len(error)):
            lost[j] += (decoded[i, j] == zero[j]) & (x[i, j] != np.float32(0)) & (x[i, j] != decoded[i, j])


@fastmath_kernel
def _add_cosines(x: np.ndarray, decoded: np.ndarray, vectors: np.ndarray, out: np.ndarray) -> None:
    for v in range(len(vectors)):
        start, width = np.uint64(vectors[v, 0]), np.uint64(vectors[v, 1] - vectors[v, 0])
        for i in range(len(x)):
            dot = x_norm2 = decoded_norm2 = 0.0
            for j in range(width):
                a, b = np.float64(x[i, start + j]), np.float64(decoded[i, start + j])
                dot += a * b
                x_norm2 += a * a
                decoded_norm2 += b * b
            if 0 < x_norm2 < np.inf:
                out[0, v] += 1 - dot / np.sqrt(x_norm2 * decoded_norm2) if decoded_norm2 > 0 else 1.0
                out[1, v] += 1
