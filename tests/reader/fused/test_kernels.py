"""The kernels against the NumPy reference, without the self-check or the fallback."""

import numpy as np
import pytest
import torch

from featpack.quantization import fit, scheme_names
from featpack.quantization.forms import Affine, Raw
from featpack.quantization.scheme import get_scheme
from featpack.reader.fused.launch import FusedDecoder
from featpack.reader.fused.tables import rotated_segments, supports
from support.codecs import affine, codec_of, random_rows, rotated, rotated_codec, scalar_codec, table
from support.data import normal, same_bits

RANDOM = np.random.default_rng(1)
LAYOUTS = {
    "scalar forms": scalar_codec(),
    "rotated": rotated_codec(),
    "one feature": codec_of(affine(RANDOM, [0], 1)),
    "only raw": codec_of(Raw([2, 0, 1])),
    "0 bits at the end": codec_of(table(RANDOM, [3, 0, 1], [0, 8, 0]), table(RANDOM, [2], [0])),
    "only centroids": codec_of(rotated(RANDOM, [1, 0], [], centroids=2**16)),
    "two tiles of axes": codec_of(rotated(RANDOM, range(140), [3] * 130, gains=256, window=16)),
}


def decode(codec, packed, device, rows=None, dtype=torch.float32, fill=None):
    rows = None if rows is None else torch.as_tensor(rows, device=device)
    return FusedDecoder(codec, fill, device)(torch.as_tensor(packed, device=device), rows, dtype).cpu()


def assert_decoded(codec, actual, expected):
    """Bit for bit, except that a rotation's matrix product adds in another order."""
    exact = np.ones(codec.width, bool)
    for segment in rotated_segments(codec):
        exact[segment.columns] = False
    assert same_bits(actual.numpy()[:, exact], expected[:, exact])
    np.testing.assert_allclose(actual.numpy()[:, ~exact], expected[:, ~exact], rtol=0, atol=2e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_bytes_decode_as_the_reference_does(device, layout):
    codec = LAYOUTS[layout]
    packed, rows = random_rows(codec, 43), np.random.default_rng(0).integers(0, 43, 37)
    expected = codec.reference_decode(packed)
    assert_decoded(codec, decode(codec, packed, device), expected)
    assert_decoded(codec, decode(codec, packed, device, rows), expected[rows])


@pytest.mark.slow
@pytest.mark.parametrize("scheme", scheme_names())
def test_each_scheme_decodes_as_the_reference_does(device, scheme):
    x = normal(300, 37)
    x[::7, 0] = np.nan
    if get_scheme(scheme).has_mask:
        x[::5, 2] = np.nan
    for bits in filter(None, get_scheme(scheme).bits):
        codec = fit(x, scheme, bits=bits, raw=[0])
        assert supports(codec) == all(segment.form != "block" for segment in codec.segments)
        if supports(codec):
            packed = codec.encode(x[:40])
            assert_decoded(codec, decode(codec, packed, device), codec.reference_decode(packed))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_missing_values_are_filled_and_then_rounded(device, dtype):
    codec = LAYOUTS["scalar forms"]
    packed, fill = random_rows(codec, 30), normal(1, codec.width)[0]
    packed[0] = 255  # Sets every mask bit, picks every last level, and makes raw values NaN.
    packed[1, : codec.spans[-1].start], packed[1, codec.spans[-1]] = 255, 0
    expected = codec.reference_decode(packed)
    expected = torch.from_numpy(np.where(np.isnan(expected), fill, expected)).to(dtype)
    actual = decode(codec, packed, device, dtype=dtype, fill=fill)
    assert actual.dtype == dtype and torch.equal(actual, expected)


def test_negative_zero_and_subnormal_numbers_survive(device):
    segment = Affine([0, 1], 4, zero=[3, 3], step=[-1, 1e-42], offset=[-0.0, 1e-43])
    codec, packed = codec_of(segment), np.arange(256, dtype=np.uint8)[:, None]
    assert same_bits(decode(codec, packed, device), codec.reference_decode(packed))


def test_a_row_out_of_range_is_flagged_and_never_read(device):
    codec = LAYOUTS["rotated"]
    packed = random_rows(codec, 5)
    decoder = FusedDecoder(codec, np.zeros(codec.width, np.float32), device)
    expected = decoder(torch.as_tensor(packed, device=device), None, torch.float32)
    cases = [(torch.int32, [4, -1, 5, -(2**31)]), (torch.int64, [2**32 + 1, 2**63 - 1, -(2**63)])]
    for dtype, row in [(dtype, row) for dtype, rows in cases for row in rows]:
        flag, rows = torch.ones(1, dtype=torch.int32, device=device), torch.tensor([2, row], dtype=dtype, device=device)
        values = decoder(torch.as_tensor(packed, device=device), rows, torch.float32, flag)
        assert bool(flag) == (row == 4) and bool(values[1].isnan().all()) == (row != 4)
        torch.testing.assert_close(values[0], expected[2])


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_rows_beyond_4_gib_are_addressed(device, index_dtype):
    codec = LAYOUTS["rotated"]
    total = 2**32 // codec.bytes_per_row + 100
    matrix = torch.empty((total, codec.bytes_per_row), dtype=torch.uint8, device=device)  # Its pages stay untouched.
    rows, packed = torch.tensor([total - 1, 0, total // 2 + 1], dtype=index_dtype), random_rows(codec, 3)
    for row, content in zip(rows.tolist(), packed, strict=True):
        matrix[row] = torch.from_numpy(content)
    assert_decoded(codec, decode(codec, matrix, device, rows), codec.reference_decode(packed))


def test_autocast_does_not_round_a_rotation(device):
    codec = LAYOUTS["rotated"]
    packed = random_rows(codec, 9)
    with torch.autocast(device.type, torch.bfloat16):
        assert_decoded(codec, decode(codec, packed, device), codec.reference_decode(packed))
