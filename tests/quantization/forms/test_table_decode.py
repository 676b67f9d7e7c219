import numpy as np
import pytest

from featpack.quantization.forms import table_decode
from support.codecs import affine, codec_of, random_rows, table
from support.data import same_bits


@pytest.mark.parametrize("selects", [True, False])
@pytest.mark.parametrize("order", ["high", "low"])
@pytest.mark.parametrize("bits", [1, 2, 4])
def test_both_kernels_decode_as_the_reference_does_on_any_processor(bits, order, selects, monkeypatch):
    monkeypatch.setattr(table_decode, "is_faster", lambda *_: selects)
    random = np.random.default_rng(0)
    for width, rows in (1, 1), (16, 2), (31, 131), (64, 257), (5000, 7):
        alone = codec_of(table(random, np.arange(width), [bits] * width, order))
        inside = table(random, 3 + np.arange(width), [bits] * width, order)
        between = codec_of(affine(random, [0, 1, 2], 8), affine(random, [width + 3], 4), inside)
        for codec in alone, between:
            packed = random_rows(codec, rows)
            assert same_bits(codec.decode(packed), codec.reference_decode(packed))
