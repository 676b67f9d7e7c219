"""A matrix's padding is zero in every decoder, whatever is selected or normalized."""

import numpy as np
import onnxruntime
import pytest
import torch

from featpack.reader import Dequantizer, FeatureStore, PackedDataset, PackedEmbeddingBag
from featpack.storage import onnx_decoder, pack
from support.matrices import histories

X, IS_PADDING = histories(2000)
SCHEMES = {
    "clip": {},
    "means": {"scheme": "means", "bits": 6},
    "pca": {"scheme": "pca", "bits": 6},
    "raw": {"raw": "h"},
}


@pytest.fixture(scope="module", params=SCHEMES)
def output(request, tmp_path_factory):
    folder, a = tmp_path_factory.mktemp("padding") / "out", np.where(np.arange(2000) % 9, X[:, 0, 0], np.nan)
    pack({"a": a, "h": X, "second": X[:, ::-1, :2].copy()}, folder, **SCHEMES[request.param])
    return folder


@pytest.mark.parametrize("normalize", [None, "standard", "quantile"])
@pytest.mark.parametrize("features", [None, ["second", "h[17]", "a"]])
def test_every_decoder_gives_zeros(output, normalize, features):
    store = FeatureStore(output, normalize=normalize, features=features, fill="mean", missing_marks=True)
    packed, decoder = store.packed(slice(None)), Dequantizer.from_recipe(store.dequantizer().recipe)
    session = onnxruntime.InferenceSession(onnx_decoder(store.inputs).SerializeToString())
    (in_onnx,) = session.run(None, {"packed": packed.numpy()})
    assert store.shapes["second"] == (5, 2) and "missing(a)" in store.spans
    for x in (store[:], decoder(packed), decoder.decode_in_torch(packed), torch.from_numpy(in_onnx)):
        torch.testing.assert_close(x, store[:], atol=1e-4, rtol=0)
        columns = decoder.unflatten(x)
        np.testing.assert_array_equal(~columns["second"].numpy().any(axis=2), IS_PADDING[:, ::-1])
        assert not (columns["h[17]"][IS_PADDING[:, 4]] if features else columns["h"][IS_PADDING]).any()
    real = columns["second"][~IS_PADDING[:, ::-1].copy()]
    assert abs(real.mean() - (0 if normalize else 10.5)) < 0.1 and abs(real[:, 0].std() - 1) < 0.1


def test_batches_and_bags(output):
    store, dataset = FeatureStore(output), PackedDataset(output, 8, shuffle=False)
    assert torch.equal(dataset.unflatten(next(iter(dataset))["x"])["h"], store.unflatten(store[:8])["h"])
    pooled = PackedEmbeddingBag(store, mode="sum")(torch.tensor([[1, 2, 3]]))
    torch.testing.assert_close(pooled[0], store[1:4].sum(dim=0))
