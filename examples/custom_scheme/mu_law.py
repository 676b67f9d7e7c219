"""A scheme of one's own: mu-law companding, with fine steps near zero and coarse ones towards each feature's peak."""

import numpy as np

from featpack.quantization import Coding, FitRequest, Scheme, Table, Thresholds, register

MU = 255


class MuLaw(Scheme):
    name = "mu_law"
    bits = (2, 3, 4, 5, 6, 7, 8)

    def fit(self, request: FitRequest) -> Coding:
        features, stats = request.features, request.stats
        peak = np.maximum(-stats.minimum, stats.maximum)[features].astype(np.float64)
        peak[peak <= 0] = 1  # The feature is all zeros, or has no finite value.
        codes = np.arange(2 ** (request.options.bits or 8))
        zero = len(codes) // 2  # The code of zero. One fewer lies above it than below.

        def rank(x: np.ndarray) -> np.ndarray:
            return np.rint(np.sign(x) * np.log1p(MU * np.abs(x / peak)) / np.log1p(MU) * (zero - 1)) + zero

        position = ((codes - zero) / (zero - 1)).clip(-1, 1)
        levels = peak[:, None] * np.sign(position) * np.expm1(np.abs(position) * np.log1p(MU)) / MU
        table = Table.of_levels(features, list(levels), Thresholds.of_rule(rank, len(features), codes))
        return Coding([table], limits=np.array([-peak, peak]), params={"mu": MU})


register(MuLaw())
