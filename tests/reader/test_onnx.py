"""Torch operations, `torch.onnx.export` and `onnx_decoder` all give what the NumPy decoder does."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from featpack.quantization.inputs import ModelInputs
from featpack.reader import Dequantizer, GiglDequantizer
from featpack.storage import onnx_decoder
from support.codecs import random_rows
from support.data import same_bits
from support.model_inputs import CODECS, finite_rows, random_inputs


def run(model, packed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {session.get_inputs()[0].name: packed})[0]


def check(actual, expected, name):
    """A rotation's matrix product adds in another order, and a curve can be steep."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3 * (name == "rotated"), strict=True)


@pytest.mark.parametrize("name", CODECS)
def test_torch_operations(name):
    codec = CODECS[name]()
    packed = finite_rows(codec, 50)
    for seed in range(20):
        inputs = random_inputs(codec, seed)
        decoder = Dequantizer(inputs).half()
        check(decoder.decode_in_torch(torch.from_numpy(packed)).numpy(), inputs.decode(packed), name)
        assert decoder.decode_in_torch(torch.from_numpy(packed[:0])).shape == (0, inputs.width)


def test_torch_operations_read_any_raw_float():
    codec = CODECS["scalar"]()
    packed = random_rows(codec, 2000)
    special = np.array([0, -0.0, np.inf, -np.inf, 1e-45], np.float32)
    packed[0, codec.spans[1]] = special.view(np.uint8)
    assert same_bits(Dequantizer(codec).decode_in_torch(torch.from_numpy(packed)), codec.decode(packed))


@pytest.mark.parametrize("name", CODECS)
def test_onnx_decoder(name):
    codec = CODECS[name]()
    packed = finite_rows(codec, 50)
    for seed in range(12):
        inputs = random_inputs(codec, seed)
        check(run(onnx_decoder(inputs), packed), inputs.decode(packed), name)


def exported(model, packed):
    dynamic = ({0: torch.export.Dim("rows")},)
    return torch.onnx.export(
        model.eval(), (torch.from_numpy(packed),), dynamic_shapes=dynamic, verbose=False
    ).model_proto


@pytest.mark.slow
@pytest.mark.parametrize("seed", [None, 1, 20])
@pytest.mark.parametrize("name", CODECS)
def test_every_form_exports_with_torch(name, seed):
    codec = CODECS[name]()
    inputs = ModelInputs.of_codec(codec) if seed is None else random_inputs(codec, seed)
    packed = random_rows(codec, 300) if seed is None else finite_rows(codec, 300)
    model = exported(Dequantizer(inputs), packed[:4])
    for rows in packed, packed[:1]:
        check(run(model, rows), inputs.decode(rows), name)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", CODECS)
def test_every_form_exports_with_the_torchscript_exporter(name):
    codec = CODECS[name]()
    inputs, packed, file = random_inputs(codec, 20), finite_rows(codec, 30), io.BytesIO()
    names = {"input_names": ["packed"], "dynamic_axes": {"packed": {0: "rows"}}}
    torch.onnx.export(
        Dequantizer(inputs), (torch.from_numpy(packed[:4]),), file, opset_version=18, dynamo=False, **names
    )
    check(run(onnx.load_from_string(file.getvalue()), packed), inputs.decode(packed), name)


@pytest.mark.slow
def test_gigl_s_codes_and_raw_columns_export():
    metadata = {
        "packed_feature_key": "k",
        "quantized_feature_indices": [0, 2],
        "bits": 4,
        "clip_min": -1,
        "clip_max": 1,
    }
    module = GiglDequantizer(metadata, 3, fill=9).eval()
    given = {"packed": torch.tensor([[7], [200]], dtype=torch.uint8), "raw": torch.tensor([[0.3], [torch.nan]])}
    model = torch.onnx.export(module, tuple(given.values()), verbose=False).model_proto
    (x,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {k: v.numpy() for k, v in given.items()})
    assert np.array_equal(x, module(**given)) and x[1, 1] == 9


def test_a_whole_model_exports_with_torch():
    codec = CODECS["rotated"]()
    inputs, packed = random_inputs(codec, 5), finite_rows(codec, 30)
    model = torch.nn.Sequential(Dequantizer(inputs), torch.nn.Linear(inputs.width, 3), torch.nn.Tanh())
    expected = model(torch.from_numpy(packed)).detach().numpy()
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(run(exported(model, packed[:4]), packed), expected, atol=1e-4)
