"""turbovec and rabitqlib, set up for cosine search as their manuals advise."""

import tempfile
from pathlib import Path

import numpy as np
import rabitqlib
import turbovec

from .datasets import Data
from .measure import SearchIndex, unit_length

CALIBRATION_ROWS = 16_384
MAX_CLUSTERS, MIN_CLUSTER_ROWS = 4096, 8  # As many centroids as `trellis` may use.


def turbovec_index(bits: int, data: Data) -> SearchIndex:
    """turbovec scores inner products, and needs a width that is a multiple of 8."""
    padding = -data.width % 8

    def prepare(x: np.ndarray) -> np.ndarray:
        return np.pad(unit_length(x), ((0, 0), (0, padding)))

    index = turbovec.TurboQuantIndex(data.width + padding, bits)
    index.calibrate(prepare(data.train[:CALIBRATION_ROWS]))
    return SearchIndex(
        lambda x: index.add(prepare(x)), lambda x, k: index.search(prepare(x), k)[1], lambda: len(index.to_bytes())
    )


def rabitqlib_index(bits: int, data: Data) -> SearchIndex:
    """The IVF index. Every cluster is searched, so that only the codes can lose a neighbour."""
    clusters = min(len(data.train) // MIN_CLUSTER_ROWS, MAX_CLUSTERS)
    index = rabitqlib.IvfIndex(data.width, clusters, nbits=bits, metric="cosine", seed=0)
    index.cp.min_points_per_centroid = 1
    index.train(data.train, num_threads=1)

    def saved_bytes() -> int:
        with tempfile.TemporaryDirectory() as folder:
            index.save(str(path := Path(folder, "index")))
            return path.stat().st_size

    return SearchIndex(
        lambda x: index.add(x, num_threads=1),
        lambda x, k: index.search(x, k, clusters, high_accuracy=True)[0],
        saved_bytes,
    )
