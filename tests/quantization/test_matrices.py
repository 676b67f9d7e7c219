"""Matrix columns in a codec: exact padding, a fit of the real values alone, and shared levels."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from featpack.quantization import BadValueError, Codec, ConfigError, fit
from support.data import same_bits
from support.matrices import histories, nested, tensors

NATIVE = [
    {"bits": 1},
    {"bits": 4, "log_scale": "x"},
    {"scheme": "means", "bits": 3},
    {"goal": "model", "bits": 3},
    {"scheme": "pca", "bits": 2},
    {"scheme": "trellis", "bits": 2, "effort": 1},
    {"bytes_per_row": 8, "effort": 1},
    {"bits": 2, "raw": ["x[1]"], "fill": "mean"},
]


def error(codec, x, is_padding):
    return np.square(codec.decode(codec.encode(x)).reshape(x.shape) - x)[~is_padding].mean()


@pytest.mark.parametrize("options", NATIVE, ids=str)
def test_padding_is_exact_and_does_not_spoil_the_fit(options):
    (x, is_padding), (full, none) = histories(1500), histories(1500, padded=False)
    codec = fit(x, **options)
    packed = codec.encode(x)
    decoded = codec.decode(packed)
    assert (
        same_bits(decoded.reshape(x.shape)[is_padding], x[is_padding]) and decoded.reshape(x.shape)[~is_padding].all()
    )
    np.testing.assert_array_equal(packed, codec.reference_encode(x))
    np.testing.assert_allclose(decoded, Codec.from_plain(codec.to_plain()).reference_decode(packed), atol=1e-5)
    unpadded = fit(full, **options, columns={"x": {"padded": True}})
    assert codec.bytes_per_row == unpadded.bytes_per_row <= options.get("bytes_per_row", 99)
    assert error(codec, x, is_padding) < 1.25 * error(unpadded, full, none)


def test_missing_values_and_single_zeros_are_not_padding():
    x, _ = histories()
    x[0], x[1], x[2] = np.nan, 12, 0
    x[1, 0, :3], x[2, 1, 0] = 0, np.nan
    codec = fit(x, range="minmax")
    decoded = codec.decode(codec.encode(x)).reshape(x.shape)
    np.testing.assert_allclose(decoded, x, atol=0.05)
    assert codec.bytes_per_row == 20 + 1 + 3
    filled = fit(x, fill=0)
    assert not filled.decode(filled.encode(x))[0].any()


def test_without_padding_the_codec_is_that_of_the_flat_vector():
    x, _ = histories(padded=False)
    assert fit(x, bits=4).fit_id == fit(x.reshape(300, -1), bits=4).fit_id


@pytest.mark.parametrize("options", [{"scheme": "int4"}, {"scheme": "gigl", "bits": 4}, {"scheme": "q8_0"}], ids=str)
def test_another_projects_format_codes_padding_as_values(options):
    x, _ = histories(dimensions=32)
    assert fit(x, **options).fit_id == fit(x.reshape(300, -1), **options).fit_id


def test_padding_that_the_fit_has_no_bits_for_is_coded_as_values():
    (x, is_padding), (full, _) = histories(), histories(padded=False)
    flat = fit(full.reshape(300, -1)).encode(x.reshape(300, -1))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit(full))).encode(x), flat)
    ready = fit(full, columns={"x": {"padded": True}})
    assert not ready.decode(ready.encode(x)).reshape(x.shape)[is_padding].any()
    assert fit(x, columns={"x": {"padded": False}}).fit_id == fit(x.reshape(300, -1)).fit_id


@pytest.mark.parametrize("scheme", ["clip", "means", "pca"])
def test_shared_levels_decode_a_vector_alike_at_every_position(scheme):
    x, _ = histories(3000)
    repeated = np.repeat(x[x[:, 0, 0] != 0, :1], 5, axis=1)
    for is_shared in (True, False):
        codec = fit(x, scheme, columns={"x": {"shared_levels": is_shared, "bits": 3 + (scheme == "clip")}})
        decoded = codec.decode(codec.encode(repeated)).reshape(repeated.shape)
        assert (decoded == decoded[:, :1]).all() == is_shared


def test_a_position_that_was_never_filled_has_the_levels_of_the_others():
    (x, _), (full, none) = histories(2000), histories(seed=1, padded=False)
    x[:, 4] = 0
    assert error(fit(x), full, none) < 0.01


def test_every_form_in_memory_gives_one_codec():
    x, _ = histories()
    swapped = pa.fixed_shape_tensor(pa.float32(), [4, 5], permutation=[1, 0])
    storage = tensors(np.ascontiguousarray(x.transpose(0, 2, 1))).storage
    frames = [pa.table({"x": column}) for column in (nested(x), tensors(x), swapped.wrap_array(storage))]
    expected = fit(x)
    for data in (torch.from_numpy(x), pd.DataFrame({"x": list(x)}), *frames):
        codec = fit(data)
        assert codec.fit_id == expected.fit_id
        np.testing.assert_array_equal(codec.encode(data), expected.encode(x.reshape(300, -1)))
        for wrong in (x.transpose(0, 2, 1), pa.table({"x": nested(x.transpose(0, 2, 1))})):
            with pytest.raises(ConfigError, match=r"4, 5\]"):
                codec.encode(wrong)


def test_bad_input():
    with pytest.raises(BadValueError, match="row 2, column 'h'"):
        fit(pa.table({"h": [[[1.0, 2], [3, 4]], None, [[1.0, 2], [3]]]}))
    with pytest.raises(ConfigError, match="padded is for matrix columns"):
        fit(np.ones((3, 2)), columns={"x": {"padded": True}})
    with pytest.raises(ConfigError, match="no place for padding bits"):
        fit(np.ones((3, 2, 2)), "int4", columns={"x": {"padded": True}})
