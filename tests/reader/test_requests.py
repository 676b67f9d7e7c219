"""A request gives the batch that its stored row does."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from featpack.quantization import ConfigError, DataError
from featpack.reader import FeatureStore, PackedDataset, RequestEncoder
from featpack.storage import UnknownIdError, load_fit, pack
from support.categories import clicks

SEEN = pa.array([[1000 * (row + k) % 40_000 for k in range(row % 3)] for row in range(12)])
TABLE = clicks(12).append_column("seen", SEEN)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("requests")
    pack(TABLE, folder / "clicks", id="id", categorical="country,shop,tags", bits=2)
    shops = {"shop": np.arange(40) * 1000, "size": np.arange(40.0), "sells": [["a"], ["b", "a"]] * 20}
    pack(shops, folder / "shops", id="shop", categorical="sells")
    return folder


@pytest.fixture
def lookups(folder):
    shops = FeatureStore(folder / "shops", normalize="standard")
    return {
        "seller": (shops, "shop", {"columns": "sells"}),
        "past": (shops, "seen"),
        "bag": (shops, "seen", {"ragged": True}),
    }


def same(batch, expected):
    return batch.keys() == expected.keys() and all(torch.equal(batch[name], expected[name]) for name in expected)


@pytest.mark.parametrize("packed", [True, False])
def test_any_form_of_request_gives_the_datasets_batch(folder, lookups, packed):
    fit = load_fit(folder / "clicks")
    encoder = RequestEncoder(fit, lookups, inputs=None if packed else fit.inputs(normalize="quantile"))
    options = {"columns": list(fit.vocabularies), "lookups": lookups, "packed": packed, "normalize": "quantile"}
    (whole,) = PackedDataset(folder / "clicks", 12, shuffle=False, **options)
    for request in (TABLE, TABLE.to_pandas(), TABLE.to_pydict(), TABLE.to_pylist()):
        assert same(encoder(request), whole)
    for row, batch in enumerate(PackedDataset(folder / "clicks", 1, shuffle=False, **options)):
        for request in (TABLE.to_pylist()[row], TABLE.to_pandas().iloc[row], TABLE.slice(row, 1).to_pydict()):
            assert same(encoder(request), batch)


def test_an_id_is_joined_even_if_the_vocabulary_lacks_it(folder, lookups):
    fit, request = load_fit(folder / "clicks"), TABLE.to_pylist()[0] | {"shop": 39_000}
    batch = RequestEncoder(fit, lookups)(request)
    assert batch["shop"].tolist() == [1] and torch.equal(batch["seller"], lookups["seller"][0].packed([39]))


def test_mistakes_are_named(folder, lookups):
    fit, request = load_fit(folder / "clicks"), TABLE.to_pylist()[0]
    encoder = RequestEncoder(fit, lookups)
    with pytest.raises(UnknownIdError, match="the lookup 'seller'"):
        encoder(request | {"shop": None})
    with pytest.raises(DataError, match="needs the column 'seen'"):
        encoder({key: value for key, value in request.items() if key != "seen"})
    with pytest.raises(DataError, match="differ in their number of rows"):
        encoder(TABLE.to_pydict() | {"price": [1.0]})
    with pytest.raises(ConfigError, match="another fit"):
        RequestEncoder(fit, inputs=load_fit(folder / "shops").inputs())
    with pytest.raises(ConfigError, match="no option 'lenght'"):
        RequestEncoder(fit, {"past": (*lookups["past"], {"lenght": 3})})
    with pytest.raises(ConfigError, match="two entries 'shop'"):
        RequestEncoder(fit, {"shop": lookups["seller"]})


def test_a_dict_of_columns_may_have_only_null_lists(folder, lookups):
    encoder = RequestEncoder(load_fit(folder / "clicks"), {"bag": lookups["bag"]})
    rows = [row | {"tags": None, "seen": None} for row in TABLE.to_pylist()[:2]]
    assert same(encoder(pa.Table.from_pylist(rows).to_pydict()), encoder(rows))
    assert encoder(rows[0] | {"tags": [None, None]})["tags"].tolist() == [[0, 0]]


@pytest.mark.parametrize("options", [{"categorical": "tags"}, {}], ids=str)
def test_a_fit_without_dense_features_encodes_a_row_of_no_bytes_for_each(tmp_path, options):
    words = [{"indices": [row], "values": [1.5]} for row in range(3)]
    table = pa.table({"id": [5, 6, 7], "tags": [["a", "b"], [], ["b"]], "words": words})
    pack(table, tmp_path, id="id", sparse="words", **options)
    fit = load_fit(tmp_path)
    for request in (table, table.to_pandas(), table.to_pydict(), table.to_pylist()):
        assert fit.encode(request).shape == (3, 0)
    assert fit.encode(table.to_pylist()[0]).shape == (1, 0) and fit.encode([]).shape == (0, 0)


def test_a_null_list_of_ids_is_an_empty_one(tmp_path):
    pack({"id": [1, 2], "w": [0.5, 1.5]}, tmp_path / "items", id="id")
    pack({"a": [0.5, 1.5], "history": [[1, 2], None]}, tmp_path / "clicks")
    encode = RequestEncoder(load_fit(tmp_path / "clicks"), {"past": (FeatureStore(tmp_path / "items"), "history")})
    assert (
        encode({"a": 0.5, "history": None})["past"].shape
        == encode({"a": 0.5, "history": []})["past"].shape
        == (1, 0, 1)
    )
