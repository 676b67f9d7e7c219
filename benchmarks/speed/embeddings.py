"""Pooled look-ups and exact search, on one thread."""

import itertools
from collections.abc import Iterator
from functools import cache, partial

import faiss
import numpy as np
import torch

from featpack.pipeline import Config, run
from featpack.reader import FeatureStore, PackedEmbeddingBag

from .inputs import FILES, FOLDER, dataset, floats
from .kernels import _one_thread
from .measure import Figure, race

WIDTH, BAGS, BAG_ROWS, QUERIES, K = 128, 2048, 20, 100, 10


def _matrix(rows: int) -> np.ndarray:
    return np.concatenate([floats(rows // FILES, WIDTH, seed) for seed in range(FILES)])


def _store(rows: int, scheme: str, bits: int) -> FeatureStore:
    output = FOLDER / f"embeddings-{rows}-{scheme}-{bits}"
    run(Config(input=dataset("vector", rows, WIDTH), output=output, id="id", scheme=scheme, bits=bits, overwrite=True))
    return FeatureStore(output)


def _ratio(what: str, target: str, own: float, other: float) -> Figure:
    return Figure(what, other / own, target, f"{own * 1e3:.3g} ms, against {other * 1e3:.3g} ms")


def bags(rows: int, repeats: int) -> Iterator[Figure]:
    """Every call takes other rows, so that few are still in the processor's cache."""
    _one_thread()
    x, generator = torch.from_numpy(_matrix(rows // 4)), torch.Generator().manual_seed(0)
    batches = itertools.cycle(torch.randint(len(x), (101, BAGS * BAG_ROWS), generator=generator))
    offsets, weights = torch.arange(BAGS) * BAG_ROWS, torch.rand(BAGS * BAG_ROWS, generator=generator)
    float32 = torch.nn.EmbeddingBag.from_pretrained(x, mode="sum")

    def timed(scheme: str, bits: int, per_sample_weights: torch.Tensor | None) -> dict[str, float]:
        name = "4bit" if bits == 4 else "byte"
        table = getattr(torch.ops.quantized, f"embedding_bag_{name}_prepack")(x)
        fbgemm = partial(getattr(torch.ops.quantized, f"embedding_bag_{name}_rowwise_offsets"), table)
        layers = {"own": PackedEmbeddingBag(stores(scheme, bits), "sum"), "FBGEMM's": fbgemm, "float32's": float32}
        calls = {
            name: lambda layer=layer: layer(next(batches), offsets, per_sample_weights=per_sample_weights)
            for name, layer in layers.items()
        }
        return race(calls, 50 * repeats)

    stores = cache(partial(_store, len(x)))
    for scheme, bits, factors, targets in [
        ("clip", 4, None, (">= 1", ">= 2")),
        ("clip", 4, weights, ("", "")),
        ("clip", 8, None, ("", "")),
        ("means", 4, None, ("", "")),
    ]:
        seconds = timed(scheme, bits, factors)
        case = f"`{scheme}` at {bits} bits, {BAG_ROWS} rows a bag{'' if factors is None else ', weighted'}"
        for peer, target in zip(("FBGEMM's", "float32's"), targets, strict=True):
            yield _ratio(f"Speed of `PackedEmbeddingBag` over {peer}, {case}", target, seconds["own"], seconds[peer])


def search(rows: int, repeats: int) -> Iterator[Figure]:
    _one_thread()
    x, queries = _matrix(rows // 4), floats(QUERIES, WIDTH, FILES)
    for bits in (4, 8):
        store = _store(len(x), "clip", bits)
        for metric, faiss_metric in (("dot", faiss.METRIC_INNER_PRODUCT), ("l2", faiss.METRIC_L2)):
            index = faiss.IndexScalarQuantizer(WIDTH, getattr(faiss.ScalarQuantizer, f"QT_{bits}bit"), faiss_metric)
            index.train(x)
            index.add(x)
            for count, target in ((QUERIES, ">= 1"), (1, "")):
                own, other = partial(store.topk, queries[:count], K, metric), partial(index.search, queries[:count], K)
                seconds = race({"own": own, "other": other}, repeats)
                what = (
                    f"Speed of `store.topk` over faiss's scalar quantizer, {metric} at {bits} bits, {count} at a time"
                )
                yield _ratio(what, target, seconds["own"], seconds["other"])
