import ctypes
import mmap
from itertools import pairwise

import numpy as np
import pytest

from featpack.quantization.forms import Raw
from featpack.quantization.inputs import ModelInputs, bag_pooling
from featpack.quantization.inputs.bag_pooling import pool_bags
from featpack.quantization.kernels.bags import locate_bags
from support.codecs import affine, codec_of, random_rows, rotated_codec, table

LENGTHS = [0, 1, 20, 0, 0, 256, 257, 3, 700, 0]


def check(codec, packed, mode, weighted=False, padding=None, fill=None):
    random, starts = np.random.default_rng(0), np.cumsum([0, *LENGTHS])
    rows = random.integers(0, len(packed), starts[-1])
    weights = random.standard_normal(len(rows)).astype(np.float32) if weighted else None
    out = np.full((len(LENGTHS), codec.width), np.nan, np.float32)
    bags = locate_bags(packed, rows, starts, weights, padding)
    pool_bags(ModelInputs.of_codec(codec, fill), packed, bags, mode, out)
    values = codec.reference_decode(packed[rows]).astype(np.float64)
    values = (values if fill is None else np.where(np.isnan(values), fill, values)) * (
        weights[:, None] if weighted else 1
    )
    for actual, (start, stop) in zip(out, pairwise(starts), strict=True):
        bag = values[start:stop][rows[start:stop] != padding]
        expected = getattr(bag, mode)(axis=0) if len(bag) else np.zeros(codec.width)
        size = np.abs(np.nan_to_num(bag)).max(initial=0) * (len(bag) if mode == "sum" else 1)
        rounding = 2.0**-24 * (len(bag) + 16)  # The bound for a sum in float32.
        np.testing.assert_allclose(actual, expected, rtol=0, atol=rounding * size)


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
@pytest.mark.parametrize("width", [1, 31, 32, 64, 128, 128 + 128 + 64 + 32 + 5])
@pytest.mark.parametrize(("order", "signed"), [("high", False), ("low", True)])
def test_affine_codes_are_summed_without_decoding_rows(monkeypatch, bits, width, order, signed):
    monkeypatch.delattr(bag_pooling, "_pool_in_chunks")
    codec = codec_of(affine(np.random.default_rng(1), np.arange(width), bits, order, signed))
    packed = random_rows(codec, 9)
    check(codec, packed, "sum")
    check(codec, packed, "mean", padding=3)
    check(codec, packed, "sum", weighted=True, padding=8)


@pytest.mark.parametrize("bits", [1, 2, 4])
@pytest.mark.parametrize("width", [1, 16, 32, 75])
@pytest.mark.parametrize("order", ["high", "low"])
def test_short_codes_in_a_table_are_summed_in_registers(monkeypatch, bits, width, order):
    monkeypatch.delattr(bag_pooling, "_pool_in_chunks")
    codec = codec_of(table(np.random.default_rng(1), np.arange(width), [bits] * width, order))
    packed = random_rows(codec, 9)
    check(codec, packed, "sum")
    check(codec, packed, "mean", padding=3, fill=np.arange(width))
    check(codec, packed, "sum", weighted=True, padding=8, fill=-2)


def test_the_highest_codes_do_not_overflow():
    codec = codec_of(affine(np.random.default_rng(1), np.arange(128), 8))
    check(codec, np.full((2, 128), 255, np.uint8), "sum")


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(("form", "width", "bits"), [(affine, 3, 8), (table, 32, [1] * 32), (table, 6, [4] * 6)])
def test_nothing_past_the_table_is_read(rows, form, width, bits):
    """The table ends where a page starts that may not be read."""
    codec, memory = codec_of(form(np.random.default_rng(1), np.arange(width), bits)), mmap.mmap(-1, 2 * mmap.PAGESIZE)
    packed = np.frombuffer(memory, np.uint8)[: mmap.PAGESIZE][-codec.bytes_per_row * rows :].reshape(rows, -1)
    packed[:] = random_rows(codec, rows)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(packed.ctypes.data + packed.size), mmap.PAGESIZE, 0) == 0
    check(codec, packed, "sum")
    check(codec, packed, "sum", weighted=True)


@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False), ("max", False)])
@pytest.mark.parametrize("padding", [None, 0])
def test_other_layouts_are_pooled_a_chunk_at_a_time(monkeypatch, mode, weighted, padding):
    monkeypatch.setattr(bag_pooling, "_CHUNK_VALUES", 1)
    random = np.random.default_rng(1)
    shuffled = codec_of(affine(random, random.permutation(40), 4))
    mixed = codec_of(table(random, np.arange(9), [0, 3, 8] * 3), affine(random, np.arange(9, 50), 2))
    for codec in (shuffled, mixed):
        check(codec, random_rows(codec, 30), mode, weighted, padding)
    for codec in (rotated_codec(), codec_of(Raw(np.arange(3)))):
        check(codec, codec.encode(random.standard_normal((30, codec.width))), mode, weighted, padding)
