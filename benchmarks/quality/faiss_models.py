"""faiss's quantizers."""

from collections.abc import Callable

import faiss
import numpy as np

from .datasets import Data
from .measure import Model

ENCODING_BEAM = 16


def faiss_model(
    make: Callable[[int], faiss.Index], data: Data, multiple: int = 1, whiten: bool = False, rows: int | None = None
) -> Model:
    """faiss gets centred rows in the units of the error, or with `whiten` of unit variance, padded with zeros.

    It trains on the first `rows` rows, or on all.
    """
    mean, padding = data.train.mean(axis=0), -data.width % multiple
    scale = np.maximum(data.train.std(axis=0), 1e-6 * data.deviation) if whiten else data.deviation

    def prepare(x: np.ndarray) -> np.ndarray:
        return np.pad((x - mean) / scale, ((0, 0), (0, padding)))

    index = make(data.width + padding)
    index.train(prepare(data.train[:rows]))
    if isinstance(index, faiss.IndexResidualQuantizer):
        index.rq.max_beam_size = ENCODING_BEAM
    return Model(
        lambda x: index.sa_encode(prepare(x)),
        lambda codes: index.sa_decode(codes)[:, : data.width] * scale + mean,
        faiss.serialize_index(index).size,
    )


def scalar_index(kind: str, width: int) -> faiss.Index:
    index = faiss.IndexScalarQuantizer(width, getattr(faiss.ScalarQuantizer, kind))
    index.sq.rangestat = faiss.ScalarQuantizer.RS_optim
    return index


def product_index(size: int, rotate: bool, width: int) -> faiss.Index:
    index = faiss.IndexPQ(width, size, 8)
    index.pq.cp.min_points_per_centroid = 1
    if not rotate:
        return index
    rotation = faiss.OPQMatrix(width, size)
    rotation.niter, rotation.pq = 10, index.pq
    return faiss.IndexPreTransform(rotation, index)


def residual_index(size: int, thorough: bool, width: int) -> faiss.Index:
    """`thorough` keeps faiss's default training. Otherwise it is greedy, and k-means adds dimensions in 4 steps."""
    index = faiss.IndexResidualQuantizer(width, size, 8)
    index.rq.cp.min_points_per_centroid = 1
    if not thorough:
        index.rq.max_beam_size, index.rq.cp.progressive_dim_steps = 1, 4
    return index


def rabitq_model(bits: int, data: Data) -> Model:
    """faiss decodes only RaBitQ's sign bits, so rows are rebuilt from its estimates of their products with each axis.

    Those estimates are unbiased. One fitted factor shrinks them to the least squared error.
    """
    mean, index = data.train.mean(axis=0), faiss.IndexRaBitQ(data.width, faiss.METRIC_INNER_PRODUCT, bits)
    index.qb, rotation = 0, faiss.RandomRotationMatrix(data.width, data.width)
    rotation.init(0)
    index.train(np.zeros((1, data.width), np.float32))

    def encode(x: np.ndarray) -> np.ndarray:
        return index.sa_encode(rotation.apply((x - mean) / data.deviation))

    def estimate(codes: np.ndarray) -> np.ndarray:
        index.reset()
        index.add_sa_codes(codes)
        products, rows = index.search(np.eye(data.width, dtype=np.float32), len(codes))
        return rotation.reverse_transform(np.take_along_axis(products, rows.argsort(axis=1), axis=1).T.copy())

    estimates = estimate(encode(data.train[:256]))
    factor = (estimates * (data.train[:256] - mean) / data.deviation).sum() / np.square(estimates).sum()
    return Model(encode, lambda codes: estimate(codes) * factor * data.deviation + mean, 4 * data.width**2, False)
