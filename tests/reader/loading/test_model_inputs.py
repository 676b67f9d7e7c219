"""`features`, `normalize` and `missing_marks` of a `PackedDataset`, against a `FeatureStore` with the same options."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from featpack.quantization import ConfigError
from featpack.reader import FeatureStore, PackedDataset
from support.data import normal, vectors
from support.training import pack

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
ROWS = np.arange(300)
OPTIONS = [
    {"features": ["age", "emb[2]"]},
    {"normalize": "standard", "fill": "mean", "dtype": torch.float16},
    {"features": ["e*", "age"], "normalize": {"age": "quantile"}, "fill": 0, "missing_marks": True},
]


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    columns = {"id": ROWS, "emb": vectors(normal(300, 4)), "age": np.where(ROWS % 9, 20.0 + ROWS % 50, np.nan)}
    return pack(tmp_path_factory.mktemp("inputs"), columns | {"friend": ROWS * 2}, id="id", bits=4, num_shards=3)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("stream", [False, True])
def test_batches_are_the_stores_rows(output, options, stream):
    store = FeatureStore(output, **options)
    plain, packed = (
        PackedDataset(output, 64, packed=flag, stream=stream, **options).split(0.7, 0.3)[0] for flag in (False, True)
    )
    assert (plain.feature_names, plain.spans, plain.shapes) == (store.feature_names, store.spans, store.shapes)
    assert len(plain) > 2
    for batch, packed_batch, copied in zip(plain, packed, pickle.loads(pickle.dumps(plain)), strict=True):
        expected = store.lookup(batch["id"])
        assert_same([batch["x"], packed.dequantizer()(packed_batch["x"]), copied["x"]], [expected] * 3)
        assert_same(plain.unflatten(batch["x"]), store.unflatten(expected))


def test_workers_normalize(output):
    dataset = PackedDataset(output, 64, features="age", fill="mean", normalize="standard")
    ages = torch.cat([batch["x"] for batch in DataLoader(dataset, batch_size=None, num_workers=2)])
    assert ages.shape == (300, 1) and abs(ages.mean()) < 0.05 and 0.9 < ages.std() < 1.05


def test_a_lookup_has_its_stores_options(output):
    store = FeatureStore(output, **OPTIONS[2])
    for missing in ("zeros", "mean"):
        (batch,) = PackedDataset(output, features="age", lookups={"other": (store, "friend", {"missing": missing})})
        assert_same(batch["other"], store.lookup(batch["friend"], missing=missing))
        assert batch["x"].shape == (300, 1) and batch["other"][~batch["other_mask"], -1].tolist() == [1] * 150


def test_the_features_do_not_affect_the_order_or_a_saved_state(output):
    whole, selected = PackedDataset(output, 64, stream=True), PackedDataset(output, 64, stream=True, **OPTIONS[2])
    selected.load_state_dict(whole.state_dict(taken=2))
    assert_same([batch["id"] for batch in selected], [batch["id"] for batch in whole][2:])


def test_bad_options_are_named(output):
    with pytest.raises(ConfigError, match="agee"):
        PackedDataset(output, features=["agee"])
    with pytest.raises(ConfigError, match="minmax"):
        PackedDataset(output, normalize="minmax")
