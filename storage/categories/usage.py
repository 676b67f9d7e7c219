"""How often packed rows use a vocabulary's codes: the reserved ones, the most frequent ones, and all the rest."""

from dataclasses import dataclass

import numpy as np

from ...quantization.statistics.summary import Summary

BINS = 64


@dataclass(eq=False)
class CodeUsage(Summary):
    """`counts` is int64 `[BINS]` by code. The last bin also holds every higher code."""

    kind = "code_usage"
    counts: np.ndarray

    @classmethod
    def of_codes(cls, codes: np.ndarray) -> "CodeUsage":
        """Count some codes."""
        return cls(np.bincount(np.minimum(codes, BINS - 1), minlength=BINS))

    @classmethod
    def of_counts(cls, counts: np.ndarray) -> "CodeUsage":
        """From the count of every code."""
        head = counts[: BINS - 1]
        return cls(np.r_[head, np.zeros(BINS - 1 - len(head), np.int64), counts[BINS - 1 :].sum()])

    def merge(self, other: "CodeUsage") -> "CodeUsage":
        return CodeUsage(self.counts + other.counts)
