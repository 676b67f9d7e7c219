"""Recall@10: how many of a vector's nearest neighbours are still found among decoded vectors."""

import numpy as np

NEIGHBORS = 10
_MAX_QUERIES, _MAX_VECTORS = 1000, 5000
_MIN_VECTORS = 10 * NEIGHBORS
# float32 cosines that are equal in exact arithmetic can differ by this much.
_TIE = 5e-7


class NeighborSearch:
    """Searches float32 `[rows, dimensions]` by cosine, with some of those rows as float32 queries.

    Vectors that are zero or have a missing value take no part.
    """

    def __init__(self, vectors: np.ndarray) -> None:
        self.rows = np.flatnonzero(np.isfinite(vectors).all(axis=1) & vectors.any(axis=1))[:_MAX_VECTORS]
        """The positions of the vectors that are searched."""
        if not self.usable:
            return
        self._queries = _normalized(vectors[self.rows[:_MAX_QUERIES]])
        cosines = self._cosines(vectors)
        # A vector that ties with the tenth neighbour is as good an answer.
        self._is_neighbor = cosines >= np.partition(cosines, -NEIGHBORS)[:, [-NEIGHBORS]] - _TIE

    @property
    def usable(self) -> bool:
        """Whether there are enough vectors for the figure to mean something."""
        return len(self.rows) >= _MIN_VECTORS

    def recall(self, decoded: np.ndarray) -> float:
        """The share of each query's ten nearest `decoded` vectors that are among its ten true neighbours."""
        found = np.argpartition(self._cosines(decoded), -NEIGHBORS)[:, -NEIGHBORS:]
        return float(np.take_along_axis(self._is_neighbor, found, axis=1).mean())

    def _cosines(self, vectors: np.ndarray) -> np.ndarray:
        cosines = self._queries @ _normalized(vectors[self.rows]).T
        np.fill_diagonal(cosines, -np.inf)  # A query is not its own neighbour.
        return cosines


def _normalized(vectors: np.ndarray) -> np.ndarray:
    vectors = np.nan_to_num(vectors).astype(np.float64)
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors / np.where(norms > 0, norms, 1)).astype(np.float32)
