"""The maps that normalize features. Each decoder repeats their float32 operations, so that all give the same bits."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..base.serialization import Plain, checked_array
from ..kernels.jit import kernel
from ..statistics.marginals import KNOTS


@dataclass(eq=False)
class Normalization(Plain):
    """Maps each feature to `(x - shift) / scale`, and then the features `ranked` through their piecewise-linear curves.

    Args:
        shift: float32 `[width]`.
        scale: float32 `[width]`, above 0.
        ranked: int64, ascending. These features have a shift of 0 and a scale of 1.
        knots: float32 `[len(ranked), KNOTS]`, ascending. A value outside them gets the nearer end's score.
        scores: float32 `[len(ranked), KNOTS]`, what each knot maps to.
    """

    shift: np.ndarray
    scale: np.ndarray
    ranked: np.ndarray
    knots: np.ndarray
    scores: np.ndarray

    def __post_init__(self) -> None:
        self.shift = checked_array("shift", self.shift, np.float32, None)
        self.scale = checked_array("scale", self.scale, np.float32, len(self.shift))
        self.ranked = checked_array("ranked", self.ranked, np.int64, None)
        self.knots = checked_array("knots", self.knots, np.float32, len(self.ranked), KNOTS)
        self.scores = checked_array("scores", self.scores, np.float32, *self.knots.shape)
        if not (self.scale > 0).all() or (np.diff(self.ranked, prepend=-1, append=len(self.shift)) <= 0).any():
            raise ValueError("a normalization has scales above 0, and ranked features that ascend within its width")

    @classmethod
    def identity(cls, width: int) -> "Normalization":
        """The normalization that changes nothing."""
        no_curves = np.zeros((0, KNOTS))
        return cls(np.zeros(width), np.ones(width), np.zeros(0, np.int64), no_curves, no_curves)

    @cached_property
    def is_scaled(self) -> np.ndarray:
        """bool `[width]`: whether a feature has a shift or a scale."""
        return (self.shift != 0) | (self.scale != 1)

    @cached_property
    def is_ranked(self) -> np.ndarray:
        """bool `[width]`: whether a feature has a curve."""
        return np.isin(np.arange(len(self.shift)), self.ranked)

    @cached_property
    def is_identity(self) -> bool:
        """Whether it changes no feature."""
        return not (self.is_scaled.any() or len(self.ranked))

    @cached_property
    def pieces(self) -> np.ndarray:
        """float32 `[len(ranked), KNOTS, 4]`: each piece's knot, run, score and rise.

        A value in a piece maps to `(x - knot) / run * rise + score`.
        """
        runs, rises = (np.diff(array, append=array[:, -1:]) for array in (self.knots, self.scores))
        return np.stack([self.knots, np.where(runs > 0, runs, np.float32(1)), self.scores, rises], axis=2)

    @cached_property
    def _knots_by_rank(self) -> np.ndarray:
        return np.ascontiguousarray(self.knots.T)

    def take(self, features: np.ndarray) -> "Normalization":
        """The normalization of these features, in this order."""
        ranked = np.flatnonzero(self.is_ranked[features])
        curves = np.searchsorted(self.ranked, features[ranked])
        return Normalization(
            self.shift[features], self.scale[features], ranked, self.knots[curves], self.scores[curves]
        )

    def only(self, keep: np.ndarray) -> "Normalization":
        """A copy that changes only the features where the bool mask `keep` is set."""
        shift, scale, curves = np.where(keep, self.shift, 0), np.where(keep, self.scale, 1), keep[self.ranked]
        return Normalization(shift, scale, self.ranked[curves], self.knots[curves], self.scores[curves])

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Normalize `[rows, width]` into a new float32 array. NaN stays NaN."""
        values = np.array(values, np.float32, order="C")
        self.apply(values)
        return values

    def apply(self, values: np.ndarray) -> None:
        """Normalize the first `width` columns of a C-contiguous float32 matrix, in place."""
        if values.dtype != np.float32 or values.ndim != 2 or values.shape[1] < len(self.shift):
            raise ValueError(f"cannot normalize {len(self.shift)} features in {values.dtype} {values.shape}")
        if self.is_scaled.any():
            _standardize(values, self.shift, self.scale)
        if len(self.ranked):
            _interpolate(values, self.ranked, self._knots_by_rank, self.pieces)


@kernel
def _standardize(values: np.ndarray, shift: np.ndarray, scale: np.ndarray) -> None:
    for i in range(len(values)):
        for j in range(len(shift)):
            values[i, j] = (values[i, j] - shift[j]) / scale[j]


@kernel
def _interpolate(values: np.ndarray, ranked: np.ndarray, knots: np.ndarray, pieces: np.ndarray) -> None:
    """`knots` is `[KNOTS, ranked]`. Counting the knots below each value vectorises across columns, unlike a search."""
    clamped, at = np.empty(len(ranked), np.float32), np.empty(len(ranked), np.int32)
    for i in range(len(values)):
        for k in range(len(ranked)):
            clamped[k] = values[i, np.uint64(ranked[k])]
        for k in range(len(ranked)):
            value = clamped[k]
            value = knots[0, k] if value < knots[0, k] else value  # NaN fails every comparison, and stays.
            value = knots[KNOTS - 1, k] if value > knots[KNOTS - 1, k] else value
            reached = np.int32(0)
            for knot in range(1, KNOTS):
                reached = np.int32(reached + (value >= knots[knot, k]))
            clamped[k], at[k] = value, reached
        for k in range(len(ranked)):
            piece = np.uint32(at[k])
            share = (clamped[k] - pieces[k, piece, 0]) / pieces[k, piece, 1]
            values[i, np.uint64(ranked[k])] = share * pieces[k, piece, 3] + pieces[k, piece, 2]
