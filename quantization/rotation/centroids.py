"""k-means centroids for a sample of rows, and leave-one-out residuals, which resemble those of new rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..kernels.jit import kernel
from ..kernels.matmul import Matmul
from ..statistics.sample import WeightedRows

_CHUNK_ROWS = 1024
_NEIGHBOURS = 8
# A centroid of few rows is noisy, so it is shrunk toward its neighbours and a little toward the mean. The smoothing is
# the number of pseudo-rows placed there.
_SMOOTHINGS = (0.0, 0.3, 1.0, 3.0)
_NEIGHBOUR_SHARE = 0.8
# Clusters with fewer rows than this on average are refined. On word vectors, four more rounds gained only 0.4%.
_SMALL_CLUSTER_ROWS, _REFINEMENTS = 128, 3


@dataclass(eq=False)
class Clusters:
    """Centred float32 `rows` in a random order, their weights, and the cluster that each belongs to."""

    rows: np.ndarray
    weights: np.ndarray
    members: np.ndarray

    @classmethod
    def fit(cls, sample: WeightedRows, count: int) -> "Clusters":
        """At most `count` clusters, by Lloyd's algorithm from the first rows."""
        rows, weights = sample
        if count >= len(rows):
            return cls(rows, weights, np.arange(len(rows)))
        means = rows[:count]
        for _ in range(min(max(2048 // count, 2), 12)):  # Small clusters converge quickly.
            clusters = cls(rows, weights, np.unique(_nearest(rows, means), return_inverse=True)[1])
            means = clusters.centroids(0)
        return clusters

    def best_smoothing(self, held_out: WeightedRows) -> float:
        """The smoothing whose centroids lie nearest to the held-out rows."""

        def distance(smoothing: float) -> float:
            residuals = subtract_nearest(held_out.rows, self.centroids(smoothing))
            return float(np.square(residuals).sum(axis=1, dtype=np.float64) @ held_out.weights)

        return min(_SMOOTHINGS, key=distance)

    def centroids(self, smoothing: float) -> np.ndarray:
        """float32 `[clusters, width]`: the weighted means, shrunk by `smoothing` pseudo-rows."""
        sums = self._sums + smoothing * self._shrinkage_targets if smoothing else self._sums
        return (sums / (self._sizes + smoothing)[:, None]).astype(np.float32)

    def refined(self, held_out: WeightedRows) -> "Clusters":
        """Move each row to the centroid that would be nearest without it, as in Hartigan's method.

        In many dimensions a row pulls a small cluster's centroid so close that Lloyd's algorithm never moves it.
        """
        if not 1 < len(self.rows) / len(self._sizes) < _SMALL_CLUSTER_ROWS:
            return self
        clusters, smoothing = self, self.best_smoothing(held_out)
        for _ in range(_REFINEMENTS):
            nearest = np.concatenate([nearest for _, nearest, _ in clusters._leave_one_out(smoothing)])
            clusters = Clusters(self.rows, self.weights, np.unique(nearest, return_inverse=True)[1])
        return clusters

    def residuals(self, smoothing: float) -> WeightedRows:
        """Leave-one-out residuals: each row minus the nearest centroid, with the row removed from its cluster."""
        residuals = np.empty_like(self.rows)
        for chunk, _, chunk_residuals in self._leave_one_out(smoothing):
            residuals[chunk] = chunk_residuals
        return WeightedRows(residuals, self.weights)

    def _leave_one_out(self, smoothing: float) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield chunks of rows, with each row's nearest centroid once it has left its cluster, and its residual."""
        centroids, sizes = self.centroids(smoothing), self._sizes[self.members]
        has_others = np.bincount(self.members)[self.members] > 1
        stretch = ((sizes + smoothing) / np.where(has_others, sizes + smoothing - self.weights, 1)).astype(np.float32)
        for chunk, scores in _scores(self.rows, centroids, self.members):
            rows, same, other = self.rows[chunk], self.members[chunk], scores.argmax(axis=1)
            to_same, to_other = (rows - centroids[same]) * stretch[chunk, None], rows - centroids[other]
            stays = has_others[chunk] & (np.square(to_same).sum(axis=1) <= np.square(to_other).sum(axis=1))
            yield chunk, np.where(stays, same, other), np.where(stays[:, None], to_same, to_other)

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.bincount(self.members, self.weights)

    @cached_property
    def _sums(self) -> np.ndarray:
        sums = np.zeros((len(self._sizes), self.rows.shape[1]))
        _add_rows(np.ascontiguousarray(self.rows), self.weights, self.members, sums)
        return sums

    @cached_property
    def _shrinkage_targets(self) -> np.ndarray:
        """The point that each centroid is shrunk toward."""
        means, count = self.centroids(0), min(_NEIGHBOURS, len(self._sizes) - 1)
        total = np.zeros_like(means)
        for rows, scores in _scores(means, means, np.arange(len(means))):
            for _ in range(count):
                nearest = scores.argmax(axis=1)
                total[rows] += means[nearest]
                scores[np.arange(len(scores)), nearest] = -np.inf
        return total * (_NEIGHBOUR_SHARE / max(count, 1))


def subtract_nearest(rows: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Subtract from each row its nearest centroid."""
    return rows - centroids[_nearest(rows, centroids)]


def _scores(rows: np.ndarray, centroids: np.ndarray, excluded: np.ndarray | None) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield chunks of rows with a score per centroid, highest for the nearest. Row i skips centroid `excluded[i]`."""
    product = Matmul(np.c_[centroids, np.square(centroids).sum(axis=1) / -2].T)
    for start in range(0, len(rows), _CHUNK_ROWS):
        chunk = slice(start, start + _CHUNK_ROWS)
        scores = product(np.pad(rows[chunk], ((0, 0), (0, 1)), constant_values=1))
        scores[:, len(centroids) :] = -np.inf
        if excluded is not None:
            scores[np.arange(len(scores)), excluded[chunk]] = -np.inf
        yield chunk, scores


def _nearest(rows: np.ndarray, centroids: np.ndarray, excluded: np.ndarray | None = None) -> np.ndarray:
    return np.concatenate([scores.argmax(axis=1) for _, scores in _scores(rows, centroids, excluded)])


@kernel
def _add_rows(rows: np.ndarray, weights: np.ndarray, members: np.ndarray, sums: np.ndarray) -> None:
    for i in range(len(members)):
        for j in range(rows.shape[1]):
            sums[members[i], j] += weights[i] * rows[i, j]
