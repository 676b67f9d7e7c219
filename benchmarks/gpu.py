"""Gathering packed rows on a GPU, against float32 rows on the device and from the host."""

import argparse
import importlib.metadata
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from featpack.pipeline import Config, run
from featpack.reader import FeatureStore, fused

from .speed.measure import Figure

_BATCHES_PER_ROUND = 16
_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

_ON_DEVICE = "float32 `index_select` on the device"
_TRANSFER = "a float32 transfer of rows already gathered and pinned"
_HOST_GATHER = "a float32 gather on the host and its transfer"
_INDEXING, _NON_BLOCKING = "`store[rows]`", "`store.gather(rows, non_blocking=True)`"
_PINNED, _PACKED_TRANSFER = "`gather` from a pinned store", "a packed transfer and `Dequantizer`"
_TORCH = "`packed` and `decode_in_torch`"
# A contender, its baseline, and the target at 4 bits.
_COMPARISONS = [
    (_INDEXING, _ON_DEVICE, ">= 1.5"),
    (_NON_BLOCKING, _ON_DEVICE, ">= 1.5"),
    (_INDEXING, _TORCH, ""),
    (_PINNED, _TRANSFER, ">= 4"),
    (_PINNED, _HOST_GATHER, ""),
    (_PACKED_TRANSFER, _TRANSFER, ">= 4"),
]


class Matrices:
    """The same rows as floats and packed, on the host and on the device."""

    def __init__(self, floats: np.ndarray, output: Path, dtype: torch.dtype, device: torch.device) -> None:
        self.device, self.host_floats = device, torch.from_numpy(floats)
        self.device_floats = self.host_floats.to(device)
        self.host_store = FeatureStore(output, dtype=dtype)
        self.device_store = self.host_store.to(device)
        self.pinned_store = FeatureStore(output, dtype=dtype)
        if device.type == "cuda":
            self.pinned_store.pin_memory_()

    def contenders(self, batches: torch.Tensor) -> dict[str, Callable[[int], torch.Tensor]]:
        """Functions that put batch `i` of the row numbers `batches` on the device. Mere transfers repeat batch 0."""
        device, store, pinned = self.device, self.device_store, self.pinned_store
        on_host, there, decoder = batches.unbind(), batches.to(device).unbind(), store.dequantizer()
        floats, packed = self.host_floats[on_host[0]], pinned.packed(on_host[0])
        floats = floats.pin_memory() if device.type == "cuda" else floats

        def transfer(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(device, non_blocking=True, copy=True)

        def gather_on_host(i: int) -> torch.Tensor:
            staging = torch.empty(floats.shape, pin_memory=device.type == "cuda")
            return transfer(torch.index_select(self.host_floats, 0, on_host[i], out=staging))

        return {
            _ON_DEVICE: lambda i: self.device_floats.index_select(0, there[i]),
            _TRANSFER: lambda i: transfer(floats),
            _HOST_GATHER: gather_on_host,
            _INDEXING: lambda i: store[there[i]],
            _NON_BLOCKING: lambda i: store.gather(there[i], non_blocking=True),
            _TORCH: lambda i: decoder.decode_in_torch(store.packed(there[i])),
            _PINNED: lambda i: pinned.gather(there[i], device, non_blocking=True),
            _PACKED_TRANSFER: lambda i: decoder(transfer(packed)),
        }


def seconds_per_batch(
    contenders: dict[str, Callable[[int], torch.Tensor]], device: torch.device, rounds: int
) -> dict[str, float]:
    """Median wall time, including the host's share. The contenders take turns, and the first round is a warm-up."""
    wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            wait(device)
            start = time.perf_counter()
            for i in range(_BATCHES_PER_ROUND):
                contender(i)
            wait(device)
            times[name].append((time.perf_counter() - start) / _BATCHES_PER_ROUND)
    return {name: statistics.median(own[1:]) for name, own in times.items()}


def measure(matrices: Matrices, batch_rows: int, rounds: int, with_targets: bool) -> Iterator[Figure]:
    """Check each contender's rows against the CPU's, and then time them."""
    random = np.random.default_rng(batch_rows)
    batches = torch.from_numpy(random.integers(0, len(matrices.host_store), (_BATCHES_PER_ROUND, batch_rows)))
    contenders = matrices.contenders(batches)
    floats, decoded = matrices.host_floats[batches[0]], matrices.host_store[batches[0]]
    for name, contender in contenders.items():
        expected = floats if name in (_ON_DEVICE, _TRANSFER, _HOST_GATHER) else decoded
        torch.testing.assert_close(contender(0).cpu(), expected, msg=lambda text, name=name: f"{name}: {text}")
    seconds = seconds_per_batch(contenders, matrices.device, rounds)
    for name, baseline, target in _COMPARISONS:
        yield Figure(
            f"{batch_rows:,} rows: {name}, over {baseline}",
            seconds[baseline] / seconds[name],
            target if with_targets else "",
            f"{seconds[name] * 1e6:,.0f} and {seconds[baseline] * 1e6:,.0f} µs",
        )


def describe(device: torch.device, store: FeatureStore) -> str:
    if device.type != "cuda":
        return "A dry run on the CPU. It does not use the Triton kernel, and its figures say nothing about a GPU."
    kernel = fused.runs_on(device) and fused.supports(store.codec)
    decoder = f"Triton {importlib.metadata.version('triton')}" if kernel else "torch operations, NOT the Triton kernel"
    return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, decoding with {decoder}."


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda", help="cpu makes a dry run")
    parser.add_argument("--rows", type=int, default=4_000_000, help="rows in the store")
    parser.add_argument("--width", type=int, default=128, help="features in a row")
    parser.add_argument("--scheme", default="clip", help="how to pack them")
    parser.add_argument("--bits", type=int, default=4, help="the targets are for 4")
    parser.add_argument("--dtype", choices=_DTYPES, default="float32", help="of decoded rows")
    parser.add_argument("--batches", type=int, nargs="+", default=[4096, 65_536, 524_288], help="rows in a gather")
    parser.add_argument("--rounds", type=int, default=7, help=f"each times {_BATCHES_PER_ROUND} batches")
    options = parser.parse_args(argv)
    device = options.device
    if device.type != "cpu" and not (device.type == "cuda" and torch.cuda.is_available()):
        sys.exit("There is no CUDA device, so nothing was measured. --device cpu makes a dry run.")

    floats = np.random.default_rng(0).standard_normal((options.rows, options.width), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "rows.npy"), Path(folder, "packed")
        np.save(source, floats)
        run(Config(input=source, output=output, scheme=options.scheme, bits=options.bits))
        matrices = Matrices(floats, output, _DTYPES[options.dtype], device)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "featpack decodes")  # Never time the fallback as if it were the kernel.
            matrices.device_store[0]
            print(describe(device, matrices.host_store))
            print(f"{options.rows:,} × {options.width}, {options.scheme} at {options.bits} bits, to {options.dtype}.\n")
            print("| Speed of | Ratio | Target | | A batch takes |\n|---|---|---|---|---|")
            for batch_rows in options.batches:
                for figure in measure(
                    matrices, batch_rows, options.rounds, device.type == "cuda" and options.bits == 4
                ):
                    print(figure, flush=True)


if __name__ == "__main__":
    main()
