"""Keeps the padding of matrix columns out of their statistics, and pools the statistics of their positions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from ..base.matrices import Matrix
from .features import FeatureStats
from .summary import Summary

# A position of a padded column that has fewer values than this takes its levels from all positions.
_MIN_OWN_VALUES = 256


@dataclass(eq=False)
class PaddingCounts(Summary):
    """int64 `[width]`: the zeros of padding in each feature. The other statistics count them as nothing at all."""

    kind = "padding"
    counts: np.ndarray

    def merge(self, other: "PaddingCounts") -> "PaddingCounts":
        return PaddingCounts(self.counts + other.counts)


def without_padding(x: np.ndarray, matrices: Sequence[Matrix], counts: np.ndarray) -> np.ndarray:
    """`[rows, width]` with NaN for the padding, which is added to `counts`. It is a copy if there is any."""
    original = x
    for matrix in matrices:
        if (is_padding := matrix.is_padding(original)).any():
            x = original.copy() if x is original else x
            x[:, matrix.span][matrix.spread(is_padding)] = np.nan
            counts[matrix.span] += matrix.spread(is_padding.sum(axis=0))
    return x


def fitted_stats(stats: FeatureStats, padding: np.ndarray, matrices: Sequence[Matrix]) -> FeatureStats:
    """What each feature is fitted on: without padding unless that is coded as values, and pooled where it shares."""
    zeros = padding.copy()
    for matrix in matrices:
        zeros[matrix.span] *= matrix.padded is False
    stats = stats.with_repeats(np.zeros(len(stats), np.float32), zeros) if zeros.any() else stats
    sources, pools = np.arange(len(stats)), list[FeatureStats]()
    for matrix in matrices:
        features = matrix.features
        is_rare = (padding - zeros)[features].any(axis=1) & (stats.count[features].max(axis=1) < _MIN_OWN_VALUES)
        shares = is_rare if matrix.shared_levels is None else np.full(len(features), matrix.shared_levels)
        if shares.any():
            sources[features[shares]] = len(stats) + sum(map(len, pools)) + np.arange(features.shape[1])
            pools.append(reduce(FeatureStats.merge, map(stats.take, features)))
    if not pools:
        return stats
    return replace(FeatureStats.concatenate([stats, *pools]).take(sources), missing=stats.missing)
