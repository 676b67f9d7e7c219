"""Measuring a fitted method on held-out rows."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .datasets import Data

QUERIES, NEIGHBOURS = 1000, 10
# rabitqlib stores each cluster in blocks of 32 rows, so only whole blocks of one cluster show what a row takes.
PROBE_ROWS = 3200


@dataclass
class Result:
    """The times are CPU seconds for all held-out rows. `None` is a figure that the method or the data lacks."""

    row_bytes: int
    model_bytes: int
    encode_time: float
    decode_time: float | None
    error: float | None
    recall: float | None


@dataclass
class Model:
    """A method that turns rows into bytes and back. Without `has_decoder`, `decode` is this benchmark's own."""

    encode: Callable[[np.ndarray], np.ndarray]
    decode: Callable[[np.ndarray], np.ndarray]
    size: int
    has_decoder: bool = True

    def measure(self, data: Data) -> Result:
        codes, encode_time = timed(self.encode, data.test)
        decoded, decode_time = timed(self.decode, codes)
        errors = np.square((data.test - decoded) / data.deviation, dtype=np.float64).mean(axis=0)
        error = errors.sum() / (data.test / data.deviation).var(axis=0, dtype=np.float64).sum()
        found = recall(data.test, nearest(data.test, decoded)) if data.is_embedding else None
        return Result(codes.shape[1], self.size, encode_time, decode_time if self.has_decoder else None, error, found)


@dataclass
class SearchIndex:
    """An empty index that cannot decode. `search` gives each query's `k` nearest rows by cosine, best first."""

    add: Callable[[np.ndarray], object]
    search: Callable[[np.ndarray, int], np.ndarray]
    saved_bytes: Callable[[], int]

    def measure(self, data: Data) -> Result:
        start = time.process_time()
        self.add(data.test)
        encode_time = time.process_time() - start
        results = self.search(data.test[:QUERIES], NEIGHBOURS + 1)
        found = np.array([rows[rows != query][:NEIGHBOURS] for query, rows in enumerate(results)])
        size = self.saved_bytes()
        self.add(data.test[:1].repeat(PROBE_ROWS, axis=0))
        row_bytes = round((self.saved_bytes() - size) / PROBE_ROWS)
        return Result(row_bytes, size - row_bytes * len(data.test), encode_time, None, None, recall(data.test, found))


def timed(work: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> tuple[np.ndarray, float]:
    """The result and the least CPU time of up to five runs, or as many as fit in a second."""
    work(rows[:2])
    times: list[float] = []
    while len(times) < 5 and sum(times) < 1:
        start = time.process_time()
        result = work(rows)
        times.append(time.process_time() - start)
    return result, min(times)


def unit_length(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30)


def nearest(rows: np.ndarray, decoded: np.ndarray) -> np.ndarray:
    """For each of the first rows, the other decoded rows that are nearest by cosine."""
    scores = rows[:QUERIES] @ unit_length(decoded).T
    np.fill_diagonal(scores, -np.inf)
    return np.argpartition(-scores, NEIGHBOURS, axis=1)[:, :NEIGHBOURS]


def recall(rows: np.ndarray, found: np.ndarray) -> float:
    """The share of the queries' true neighbours that are among those `found`."""
    return float((nearest(rows, rows)[:, :, None] == found[:, None, :]).any(axis=2).mean())
