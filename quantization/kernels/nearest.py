"""The exact best rows for each query, from rows that arrive a chunk at a time.

A float32 matrix product, with a bound on its rounding error, rules out most rows. The others are scored one by one in
float64, so a row's score does not depend on its chunk, and a distance does not suffer from cancellation.

A key is a score that is better when higher: the dot product, the cosine, or minus the squared distance.
"""

import numpy as np

from .arrays import FLOAT32_MAX
from .jit import fastmath_kernel, frozen, kernel
from .matmul import Matmul

METRICS = ("dot", "cosine", "l2")
_DOT, _COSINE, _L2 = range(3)
_ROUNDING = 2.0**-23  # Twice the most that one float32 operation adds to the relative error.
_NORM_ROUNDING = 2.0**-50  # Eight times the same for float64, in which the norms are summed.
_UNDERFLOW = 2.0**-126  # The most that one float32 operation adds to the absolute error.
_NO_ROW = np.iinfo(np.int64).max


class Nearest:
    """Keeps the `k` best rows so far for each query. Ties go to the earlier row, and a NaN score ranks last.

    Args:
        queries: Finite float32 `[queries, width]`.
        k: At least 1, and no more than the rows that will be added.
        metric: One of `METRICS`.
    """

    def __init__(self, queries: np.ndarray, k: int, metric: str) -> None:
        self._queries, self._metric, self._added = frozen(np.ascontiguousarray(queries)), METRICS.index(metric), 0
        self._multiply, self._norms = Matmul(queries.T), _norms(self._queries)
        # A heap for each query, with its worst row first.
        self._keys, self._rows = np.full((len(queries), k), np.nan), np.full((len(queries), k), _NO_ROW)

    def add(self, x: np.ndarray) -> None:
        """Scan the next rows, float32 `[rows, width]`."""
        x = frozen(np.ascontiguousarray(x, np.float32))
        products = self._multiply(x)
        _scan(x, _norms(x), self._added, products, self._queries, self._norms, self._metric, self._keys, self._rows)
        self._added += len(x)

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """float64 scores and int64 row numbers, both `[queries, k]` with the best first. l2's are distances."""
        order = np.lexsort((self._rows, -self._keys))
        keys, rows = (np.take_along_axis(array, order, axis=1) for array in (self._keys, self._rows))
        return np.sqrt(np.abs(keys)) if self._metric == _L2 else keys, rows


@fastmath_kernel
def _norms(x: np.ndarray) -> np.ndarray:
    norms = np.empty(len(x))
    for i in range(len(x)):
        total = 0.0
        for j in range(x.shape[1]):
            total += np.float64(x[i, j]) * np.float64(x[i, j])
        norms[i] = np.sqrt(total)
    return norms


@fastmath_kernel
def _exact_key(x: np.ndarray, i: int, queries: np.ndarray, q: int, metric: int, norm_product: float) -> float:
    total = 0.0
    if metric == _L2:
        for j in range(x.shape[1]):
            difference = np.float64(x[i, j]) - np.float64(queries[q, j])
            total -= difference * difference
        return total
    for j in range(x.shape[1]):
        total += np.float64(x[i, j]) * np.float64(queries[q, j])
    return total / norm_product if metric == _COSINE and norm_product else total


@kernel
def _ranks_below(key: float, row: int, other_key: float, other_row: int) -> bool:
    if np.isnan(key) != np.isnan(other_key):
        return bool(np.isnan(key))
    return key < other_key or (not key > other_key and row > other_row)


@kernel
def _replace_worst(keys: np.ndarray, rows: np.ndarray, key: float, row: int) -> None:
    """Drop the first entry of a heap, and sift a new one down from its place."""
    place = 0
    while 2 * place + 1 < len(keys):
        child = 2 * place + 1
        if child + 1 < len(keys) and _ranks_below(keys[child + 1], rows[child + 1], keys[child], rows[child]):
            child += 1
        if _ranks_below(key, row, keys[child], rows[child]):
            break
        keys[place], rows[place] = keys[child], rows[child]
        place = child
    keys[place], rows[place] = key, row


@kernel
def _scan(
    x: np.ndarray,
    norms: np.ndarray,
    first_row: int,
    products: np.ndarray,
    queries: np.ndarray,
    query_norms: np.ndarray,
    metric: int,
    keys: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Offer each row to each query's heap. `products` is `x @ queries.T` in float32."""
    width, largest_query, worst = x.shape[1], query_norms.max(), keys[:, 0].copy()
    candidate = np.empty(len(queries), np.bool_)
    for i in range(len(x)):
        norm, row = norms[i], first_row + i
        if np.isnan(norm) and row >= keys.shape[1]:  # The heaps are full of rows that rank above it.
            continue
        may_overflow = norm * largest_query > FLOAT32_MAX / 2
        error, any_candidate = np.inf if may_overflow else _ROUNDING * (width + 1) * norm, False
        for q in range(len(queries)):
            # The product that would tie with the worst row kept. A NaN on either side makes the row a candidate.
            if metric == _L2:
                needed = (worst[q] + (norm * norm + query_norms[q] * query_norms[q]) * (1 - _NORM_ROUNDING * width)) / 2
            else:
                needed = worst[q] * norm * query_norms[q] if metric == _COSINE else worst[q]
            candidate[q] = not products[i, q] + error * query_norms[q] + _UNDERFLOW * width < needed
            any_candidate |= candidate[q]
        for q in range(len(queries) if any_candidate else 0):
            if candidate[q]:
                key = _exact_key(x, i, queries, q, metric, norm * query_norms[q])
                if _ranks_below(worst[q], rows[q, 0], key, row):
                    _replace_worst(keys[q], rows[q], key, row)
                    worst[q] = keys[q, 0]
