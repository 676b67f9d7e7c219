import pickle
from dataclasses import replace

import numpy as np
import pytest

from featpack.quantization import ConfigError, PackedShapeError, fit
from featpack.quantization.inputs import ModelInputs
from featpack.quantization.inputs.normalization import Normalization
from featpack.quantization.kernels.memory import row_addresses
from support.data import normal, same_bits
from support.model_inputs import CODECS, expected_inputs, finite_rows, random_inputs


def selecting(codec, features):
    return ModelInputs(codec, features, Normalization.identity(len(features)), None, np.zeros(0, int), ())


@pytest.mark.parametrize("name", CODECS)
def test_folding_equals_decoding_all_and_then_selecting_filling_and_normalizing(name):
    codec = CODECS[name]()
    packed = finite_rows(codec, 300)
    for seed in range(30):
        inputs = random_inputs(codec, seed)
        x = inputs.decode(packed)
        np.testing.assert_allclose(x, expected_inputs(inputs, packed), rtol=1e-5, atol=1e-5)
        inputs.decode_scattered(row_addresses(packed), scattered := np.empty_like(x))
        assert same_bits(scattered, x)
        for copy in pickle.loads(pickle.dumps(inputs)), ModelInputs.from_plain(inputs.to_plain()):
            assert same_bits(copy.decode(packed[:9]), x[:9])


@pytest.mark.parametrize("name", CODECS)
def test_a_selection_alone_keeps_every_bit(name):
    codec = CODECS[name]()
    packed = finite_rows(codec, 20)
    selections = [random_inputs(codec, seed).features for seed in range(10)]
    for features in [*selections, *np.arange(codec.width)[::7, None], np.zeros(0, int)]:
        assert same_bits(selecting(codec, features).decode(packed), codec.decode(packed)[:, features])


@pytest.mark.parametrize("name", CODECS)
def test_a_normalized_value_does_not_depend_on_the_selection(name):
    codec = CODECS[name]()
    packed, whole = finite_rows(codec, 20), random_inputs(codec, 12)
    assert whole.width == codec.width
    for seed in range(10):
        features = random_inputs(codec, seed).features
        some = replace(whole, features=features, normalization=whole.normalization.take(features))
        assert same_bits(some.decode(packed), whole.decode(packed)[:, features])


def test_many_chunks_and_any_shape():
    codec = CODECS["block"]()
    packed, inputs = finite_rows(codec, 1500), random_inputs(codec, 20)
    x = inputs.decode(packed.reshape(3, 500, -1))
    np.testing.assert_allclose(x.reshape(1500, -1), expected_inputs(inputs, packed), rtol=1e-5, atol=1e-5)
    assert inputs.decode(packed[:0]).shape == (0, inputs.width)
    with pytest.raises(PackedShapeError):
        inputs.decode(packed[:, 1:])


@pytest.mark.parametrize("scheme", ["clip", "means", "int4", "float4e2m1", "pca", "trellis"])
def test_tables_affine_maps_and_rotations_leave_nothing_to_apply(scheme):
    codec = fit(normal(300, 70), scheme, bits=4)
    packed = codec.encode(normal(5, 70))
    for seed in range(4):
        methods = ["standard"] if scheme in ("pca", "trellis") else ["standard", "quantile"]
        inputs = random_inputs(codec, seed, methods, marks=False)
        assert inputs.is_folded and same_bits(inputs.folded.decode(packed), inputs.decode(packed))
        assert same_bits(pickle.loads(pickle.dumps(inputs.folded)).decode(packed), inputs.decode(packed))


@pytest.mark.parametrize(("scheme", "most"), [("clip", 21), ("means", 21), ("q4_0", 36)])
def test_only_the_bytes_of_the_selected_features_are_read(scheme, most):
    codec = fit(normal(100, 400), scheme, bits=4)
    folded = selecting(codec, np.arange(101, 141)).folded
    assert sum(span.stop - span.start for span in folded.spans) <= most


def test_a_view_refuses_to_encode_or_be_saved():
    folded = selecting(fit(normal(100, 4)), np.array([1, 0, 2, 3])).folded
    for use in lambda: folded.encode(normal(1, 4)), folded.to_plain:
        with pytest.raises(ConfigError, match="only decodes"):
            use()


@pytest.mark.parametrize(("features", "marked"), [([0, 0], []), ([4], []), ([-1], []), ([0], [1])])
def test_indices_out_of_range_are_refused_before_a_kernel_sees_them(features, marked):
    with pytest.raises(ValueError, match="selected feature"):
        ModelInputs(fit(normal(9, 4)), features, Normalization.identity(len(features)), None, marked, ())
