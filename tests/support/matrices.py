"""Padded histories, and their forms as Arrow columns."""

import numpy as np
import pyarrow as pa


def histories(rows=300, positions=5, dimensions=4, seed=0, padded=True):
    """float32 `[rows, positions, dimensions]`, far from zero, and a bool mask `[rows, positions]` of the padding."""
    random = np.random.default_rng(seed)
    x = (10 + np.arange(dimensions) + random.normal(size=(rows, positions, dimensions))).astype(np.float32)
    is_padding = np.arange(positions) >= random.integers(0 if padded else positions, positions + 1, (rows, 1))
    x[is_padding] = 0
    return x, is_padding


def nested(x):
    return pa.array(x.tolist(), pa.list_(pa.list_(pa.float32())))


def tensors(x):
    return pa.FixedShapeTensorArray.from_numpy_ndarray(x)
