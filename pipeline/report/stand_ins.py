"""A sample of a wide table's features, each standing for others of like error, to make predictions quick."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ...quantization.base.options import FeatureSettings

# The hardest features may outweigh all the rest, so they stand only for themselves.
_FEATURES, _HARDEST = 256, 32


def choose_stand_ins(errors: Sequence[float], settings: Sequence[FeatureSettings], coded: np.ndarray) -> np.ndarray:
    """For each feature, the index of the one that stands for it. That has the same options, and a like error.

    Args:
        errors: Each feature's present error.
        settings: Each feature's options.
        coded: bool `[width]`, false for a raw feature, which stands for itself.
    """
    stand_ins = np.arange(len(coded))
    if coded.sum() <= _FEATURES:
        return stand_ins
    easier = sorted(np.flatnonzero(coded).tolist(), key=errors.__getitem__)[:-_HARDEST]
    by_settings = defaultdict(list)
    for feature in easier:
        by_settings[settings[feature]].append(feature)
    for features in by_settings.values():
        for alike in np.array_split(features, max((_FEATURES - _HARDEST) * len(features) // len(easier), 1)):
            stand_ins[alike] = alike[len(alike) // 2]
    return stand_ins
