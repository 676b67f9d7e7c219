"""`summaries.npz`: a table's mergeable statistics, stored without loss in a fraction of their size in memory."""

import io
import json
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import xxhash

from ...quantization.base.serialization import NPY_HEADER_LOCK, join_arrays, read_plain, split_arrays
from ...quantization.rotation.groups import SAMPLE
from ...quantization.statistics.features import BLOCK_WIDTH, FeatureCollector
from ...quantization.statistics.sample import RowSample
from ...quantization.statistics.table import Statistics
from ..errors import FormatVersionError
from .compression import read_array, write_array

_ENCODING = 2
_INDEX, _DATA = "index.json", "data"
# A reader that knows only plain .npz files looks for this member, refuses the kind that it names, and quotes it.
_REFUSAL = {"parts": {"all": {"kind": "compressed by a later featpack, so upgrade"}}}
# A sketch is rebuilt from the row sample only if that takes counting at most this many values.
_MAX_RECOUNTED_VALUES = 2**26


def without_extra_rows(statistics: Statistics) -> Statistics:
    """The statistics with their row sample, if they have one, cut to its core."""
    sample = statistics.parts.get(SAMPLE)
    if not isinstance(sample, RowSample) or len(sample.rows) == sample.core_rows:
        return statistics
    return Statistics(statistics.parts | {SAMPLE: sample.core_only()})


def write_summaries(sink: IO[bytes], statistics: Statistics) -> None:
    """Write statistics, holding no second copy of their large arrays."""
    plain = statistics.to_plain()
    for node, recounted in _recounted_sketches(plain):
        if all(np.array_equal(node["sketch"][key], value) for key, value in recounted.items()):
            node["sketch"] = {"recounted": _fingerprint(recounted["bins"])}
    for node in _nodes(plain):
        if node.get("kind") == "covariance":
            node["scatter"] = _fold(node["scatter"])
        elif node.keys() == {"shifts", "starts", "bins"}:
            node.update(_split_bins(node.pop("bins")))
    tree, arrays = split_arrays(plain)
    index: dict[tuple[Any, ...], list[str]] = {}
    with zipfile.ZipFile(sink, "w") as archive:
        with archive.open("json.npy", "w") as member:
            np.save(member, np.frombuffer(json.dumps(_REFUSAL).encode(), np.uint8))
        with archive.open(_DATA, "w", force_zip64=True) as member:
            for name, array in arrays.items():
                # Equal arrays are stored once, as the class counts before and after packing are.
                names = index.setdefault((array.dtype.str, array.shape, _fingerprint(array)), [])
                if not names:
                    write_array(member, array)
                names.append(name)
        listed = [{"names": names, "dtype": dtype, "shape": shape} for (dtype, shape, _), names in index.items()]
        text = json.dumps({"encoding": _ENCODING, "arrays": listed, "tree": tree}, separators=(",", ":"))
        archive.writestr(zipfile.ZipInfo(_INDEX), text, zipfile.ZIP_DEFLATED, 1)


def read_summaries(source: IO[bytes]) -> Statistics:
    """Read what `write_summaries` wrote, or a plain `.npz` file. Raises `FormatVersionError` for a later encoding."""
    with zipfile.ZipFile(source) as archive:
        if _INDEX not in archive.namelist():
            source.seek(0)
            return Statistics.from_plain(read_plain(source))
        index, arrays = json.loads(archive.read(_INDEX)), dict[str, np.ndarray]()
        if index["encoding"] != _ENCODING:
            raise FormatVersionError("a later featpack wrote these statistics. Upgrade featpack.")
        with archive.open(_DATA) as member:
            for entry in index["arrays"]:
                arrays |= dict.fromkeys(entry["names"], read_array(member, entry["dtype"], entry["shape"]))
    plain = join_arrays(index.pop("tree"), arrays)
    arrays.clear()
    for node in _nodes(plain):
        if node.get("kind") == "covariance":
            node["scatter"] = _fold(node["scatter"])
        elif node.keys() == {"shifts", "starts", "steps", "counts", "lows"}:
            node["bins"] = _join_bins(node.pop("steps"), node.pop("counts"), node.pop("lows"))
    for node, recounted in _recounted_sketches(plain):
        if "recounted" in node["sketch"]:
            if node["sketch"]["recounted"] != _fingerprint(recounted["bins"]):
                raise ValueError("the row sample does not give the sketch that was saved")
            node["sketch"] = recounted
    return Statistics.from_plain(plain)


def stored_sample_rows(source: IO[bytes]) -> int:
    """The number of input rows in a file's row sample, in either encoding. It reads none of them."""
    name = f"parts.{SAMPLE}.hashes"
    with zipfile.ZipFile(source) as archive:
        if _INDEX in archive.namelist():
            arrays = json.loads(archive.read(_INDEX))["arrays"]
            return next((int(entry["shape"][0]) for entry in arrays if name in entry["names"]), 0)
        if f"{name}.npy" not in archive.namelist():
            return 0
        hashes = io.BytesIO(archive.read(f"{name}.npy"))
    with NPY_HEADER_LOCK:
        return len(np.load(hashes))


def stored_size(statistics: Statistics) -> int:
    """The size of the file that `write_summaries` writes."""
    write_summaries(sink := io.BytesIO(), statistics)
    return sink.getbuffer().nbytes


def _nodes(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield node
    for child in node.values():
        if isinstance(child, dict):
            yield from _nodes(child)


def _recounted_sketches(plain: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """If the row sample is the whole table: each block of features, and its sketch as counted from the sample."""
    sample = plain["parts"].get(SAMPLE, {})
    if sample.get("kind") != RowSample.kind or not sample["complete"]:
        return
    rows, counts = sample["rows"], sample["counts"]
    if not 0 < counts.sum() * rows.shape[1] <= _MAX_RECOUNTED_VALUES:
        return
    for first in range(0, rows.shape[1], BLOCK_WIDTH):
        if node := plain["parts"].get(f"features_{first:05d}"):
            block = np.repeat(rows[:, first : first + BLOCK_WIDTH], counts, axis=0)
            collector = FeatureCollector(0, block.shape[1])
            collector.add(block)
            yield node, collector.result().sketch.to_plain()


def _split_bins(bins: np.ndarray) -> dict[str, np.ndarray]:
    """A sketch's columns in narrow types. Its keys ascend within a feature, so their steps are small."""
    keys = bins[:, 0].astype(np.uint32)
    keys[1:] -= keys[:-1].copy()
    counts, lows = (np.ascontiguousarray(bins[:, column]).view(np.uint64) for column in (1, 2))
    return {"steps": keys, "counts": _narrowed(counts), "lows": _narrowed(lows)}


def _join_bins(steps: np.ndarray, counts: np.ndarray, lows: np.ndarray) -> np.ndarray:
    return np.stack([np.cumsum(steps, dtype=np.uint32), counts, lows], axis=1, dtype=np.int64, casting="unsafe")


def _narrowed(values: np.ndarray) -> np.ndarray:
    return values.astype(np.min_scalar_type(int(values.max(initial=0))))


def _fold(matrix: np.ndarray) -> np.ndarray:
    """XOR the lower triangle's bits with the upper's, which a nearly symmetric matrix turns to zeros. Self-inverse."""
    bits = np.ascontiguousarray(matrix, np.float64).view(np.uint64)
    folded = np.tril(bits.T, -1)
    folded ^= bits
    return np.ascontiguousarray(folded).view(np.float64)


def _fingerprint(array: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
