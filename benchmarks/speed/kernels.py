"""Encoding, gathering and decoding on one thread."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import faiss
import numpy as np
import torch

from featpack.pipeline import Config, run
from featpack.quantization import fit
from featpack.reader import Dequantizer, FeatureStore

from .inputs import FILES, FOLDER, dataset, floats, sparse_ids
from .measure import Figure, race

BATCH, SHARDS = 8192, 64


def _faster(
    what: str, target: str, values: int, own: Callable[[], Any], other: Callable[[], Any], rounds: int
) -> Figure:
    seconds = race({"own": own, "other": other}, rounds)
    speeds = [values / seconds[name] / 1e6 for name in ("own", "other")]
    return Figure(
        what, speeds[0] / speeds[1], target, f"{speeds[0]:,.4g} million values a second, against {speeds[1]:,.4g}"
    )


def _one_thread() -> None:
    torch.set_num_threads(1)
    faiss.omp_set_num_threads(1)


def _gigl_decode(packed: torch.Tensor, low: float, high: float) -> torch.Tensor:
    """GiGL's method at 4 bits, written out again in torch."""
    codes = (packed.unsqueeze(-1).to(torch.int16) >> torch.tensor([4, 0], dtype=torch.int16)) & 15
    return low + (codes.flatten(-2).float() / 15) * (high - low)


def codecs(rows: int, repeats: int) -> Iterator[Figure]:
    _one_thread()
    x = floats(rows // 20, 128)
    codec, quantizer = fit(x, bits=4), faiss.ScalarQuantizer(128, faiss.ScalarQuantizer.QT_4bit)
    quantizer.train(x)
    what = "Speed of `codec.encode` over faiss's `compute_codes`"
    yield _faster(what, ">= 4", x.size, lambda: codec.encode(x), lambda: quantizer.compute_codes(x), 5 * repeats)
    module, packed = Dequantizer(codec), torch.from_numpy(codec.encode(x[:BATCH]))
    what = "Speed of `Dequantizer` over GiGL's method"
    yield _faster(
        what, ">= 5", BATCH * 128, lambda: module(packed), lambda: _gigl_decode(packed, -2.5, 2.5), 50 * repeats
    )


def gathers(rows: int, repeats: int) -> Iterator[Figure]:
    """Every call takes other rows, so that none is still in the processor's cache."""
    _one_thread()
    rows, rounds = rows // 2, 100 * repeats
    x = torch.from_numpy(np.concatenate([floats(rows // FILES, 128, seed) for seed in range(FILES)]))
    picks = [torch.randint(rows, (BATCH,), generator=torch.Generator().manual_seed(seed)) for seed in range(401)]
    batches, offsets, values = itertools.cycle(picks), torch.arange(BATCH), BATCH * 128

    def opened(scheme: str, bits: int, **options: Any) -> FeatureStore:
        output = FOLDER / f"store-{rows}-{scheme}-{bits}"
        config = Config(
            input=dataset("vector", rows), output=output, id="id", scheme=scheme, bits=bits, num_shards=SHARDS
        )
        run(config.replace(overwrite=True))
        store = FeatureStore(output, **options)
        store.packed(slice(None))  # Maps every page.
        return store

    def gathering(store: FeatureStore) -> Callable[[], Any]:
        return lambda: store[next(batches)]

    def bagging(name: str) -> Callable[[], Any]:
        table = getattr(torch.ops.quantized, f"embedding_bag_{name}_prepack")(x)
        kernel = getattr(torch.ops.quantized, f"embedding_bag_{name}_rowwise_offsets")
        return lambda: kernel(table, next(batches), offsets)

    for bits, name in ((4, "4bit"), (8, "byte")):
        what = f"Speed of `store[rows]` over FBGEMM's, `clip` at {bits} bits"
        yield _faster(what, ">= 0.9", values, gathering(opened("clip", bits)), bagging(name), rounds)
    for (scheme, target), bits in itertools.product((("clip", ">= 2"), ("means", ">= 1")), (1, 2, 4)):
        what = f"Speed of `store[rows]` over float32 `index_select`, `{scheme}` at {bits} bit{'s' * (bits > 1)}"
        yield _faster(
            what, target, values, gathering(opened(scheme, bits)), lambda: x.index_select(0, next(batches)), rounds
        )
    store, ids = opened("clip", 4), torch.from_numpy(sparse_ids(0, rows))
    wanted = itertools.cycle([ids[batch] for batch in reversed(picks)])
    store.lookup(ids)
    seconds = race({"ids": lambda: store.lookup(next(wanted)), "rows": gathering(store)}, rounds)
    detail = f"{seconds['ids'] * 1e6:.0f} µs, against {seconds['rows'] * 1e6:.0f} µs"
    yield Figure(
        "Time of `store.lookup(ids)` over that of `store[rows]`", seconds["ids"] / seconds["rows"], "<= 3", detail
    )
    threaded, many = opened("clip", 4, threads=2), torch.cat(picks[:6])
    what = f"Speed of `store[rows]` on two threads over one, {len(many):,} rows"
    yield _faster(what, "", 128 * len(many), lambda: threaded[many], lambda: store[many], rounds // 10)


def trellis(rows: int, repeats: int) -> Iterator[Figure]:
    """The residual quantizer gets random codebooks: training them is slow, and does not change its speed."""
    _one_thread()
    x = floats(8192, 384) * np.linspace(1, 0.05, 384, dtype=np.float32) ** 2 @ np.linalg.qr(floats(384, 384, 1))[0]
    codec, residual = fit(x, "trellis", bytes_per_row=96), faiss.ResidualQuantizer(384, 96, 8)
    faiss.copy_array_to_vector(0.05 * floats(96 * 256, 384).reshape(-1), residual.codebooks)
    residual.is_trained, residual.max_beam_size = True, 16
    few, packed = x[:128], codec.encode(x)
    what = "Speed of `trellis` over faiss's residual quantizer"
    yield _faster(
        f"{what}, encoding", ">= 40", few.size, lambda: codec.encode(few), lambda: residual.compute_codes(few), repeats
    )
    codes = np.random.default_rng(0).integers(0, 256, (len(x), 96), np.uint8)
    yield _faster(
        f"{what}, decoding", ">= 3", x.size, lambda: codec.decode(packed), lambda: residual.decode(codes), 3 * repeats
    )
