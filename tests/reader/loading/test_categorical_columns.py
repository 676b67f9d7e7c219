"""Categorical columns in stores, batches, filters, splits, joins and graphs."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

from featpack.quantization import ConfigError, DataError
from featpack.reader import FeatureStore, PackedDataset, PackedGraph, SubgraphCollator
from featpack.storage import load_fit, pack
from support.categories import clicks

TABLE, COUNTRY = clicks(), pc.field("country")


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """With every value in the vocabularies, with some unknown, and with those kept beside their codes."""
    folder, limits = tmp_path_factory.mktemp("categories"), {"max_categories": 3}
    for name, options in (("whole", {}), ("cut", limits), ("kept", limits | {"keep": "country,shop,tags"})):
        pack(TABLE, folder / name, id="id", categorical="country,shop,tags", num_shards=3, **options)
    pack(TABLE, folder / "plain", id="id")
    return folder


def ids(dataset):
    return sorted(id for batch in dataset for id in batch["id"].tolist())


def test_a_store_gives_codes(outputs):
    store = FeatureStore(outputs / "whole")
    codes = store.column("country")
    assert codes.dtype == torch.int64 and store.categorical_names == ["country", "shop", "tags"]
    assert [store.vocabulary("country")[code] for code in codes] == TABLE["country"].to_pylist()
    assert [store.vocabulary("tags")[codes] for codes in store.column("tags")] == TABLE["tags"].to_pylist()
    with pytest.raises(ConfigError, match="no categorical column 'price'"):
        store.vocabulary("price")
    with pytest.raises(ConfigError, match="'shop' is categorical, so it is not part of x"):
        FeatureStore(outputs / "whole", features=["price", "shop"])


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_batches_hold_the_tensors_that_serving_gives(outputs, workers):
    fit, dataset = load_fit(outputs / "kept"), PackedDataset(outputs / "kept", 7)
    for batch in torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=workers):
        assert set(batch) == {"x", "id", "country", "shop", "tags"}
        for name, codes in fit.codes(TABLE.take(batch["id"].numpy())).items():
            assert batch[name].dtype == torch.int64 and np.array_equal(batch[name], codes)
    assert dataset.vocabulary("country") == fit.vocabulary("country")


DECIDED = [
    COUNTRY == "jp",
    COUNTRY != "jp",
    ~COUNTRY.isin(["us", "de"]) & (pc.field("id") > 9),
    COUNTRY.is_null() | (pc.field("shop") == 1000),
    pc.list_value_length(pc.field("tags")) > 1,
]
UNDECIDED = [
    COUNTRY == "fr",
    COUNTRY != "fr",
    COUNTRY.isin(["jp", "fr"]),
    COUNTRY > "de",
    pc.starts_with(COUNTRY, "jp"),
]


@pytest.mark.parametrize("where", DECIDED + UNDECIDED, ids=str)
def test_where_gives_the_right_rows_or_refuses(outputs, where):
    expected = TABLE.filter(where)["id"].to_pylist()
    for name in ("whole", "kept", "cut"):
        if name == "cut" and any(where.equals(other) for other in UNDECIDED):
            with pytest.raises(DataError, match=r"only the code for unknown.*--keep"):
                PackedDataset(outputs / name, where=where)
        else:
            assert ids(PackedDataset(outputs / name, where=where)) == expected != []


def test_where_does_not_take_a_code_for_a_string(outputs):
    with pytest.raises(ConfigError, match=r"country \(string\)"):
        PackedDataset(outputs / "whole", where=COUNTRY == 2)


def test_a_split_hashes_values(outputs):
    parts = [ids(PackedDataset(outputs / name).split(0.5, 0.5, by="shop")[0]) for name in ("plain", "whole", "kept")]
    assert parts[0] == parts[1] == parts[2]
    with pytest.raises(DataError, match="split needs the value of 'shop'"):
        PackedDataset(outputs / "cut").split(0.5, 0.5, by="shop")


def test_lookups_go_by_value(outputs, tmp_path):
    shops = {"shop": np.arange(40) * 1000, "size": np.arange(40.0), "sells": [["a"], ["b", "a"]] * 20}
    pack(shops, tmp_path / "shops", id="shop", categorical="sells")
    pack({"tag": [f"t{tag}" for tag in range(5)], "v": np.arange(5.0)}, tmp_path / "tags", id="tag")
    pack({"id": TABLE["id"], "shop": TABLE["shop"].cast(pa.string())}, tmp_path / "text", categorical="shop")
    lookups = {"seller": (FeatureStore(tmp_path / "shops"), "shop", {"columns": "sells"})}
    both = lookups | {"topics": (FeatureStore(tmp_path / "tags"), "tags")}
    (expected,) = PackedDataset(outputs / "plain", 400, shuffle=False, lookups=both)
    assert expected["seller_sells"].tolist() == [
        [[2, 0], [3, 2]][shop // 1000 % 2] for shop in TABLE["shop"].to_pylist()
    ]
    for folder, joins in ((outputs / "whole", both), (outputs / "kept", both), (tmp_path / "text", lookups)):
        (batch,) = PackedDataset(folder, 400, shuffle=False, lookups=joins)
        assert all(torch.equal(batch[name], expected[name]) for name in joins)
    with pytest.raises(DataError, match="the lookup 'seller' needs the value of 'shop'"):
        list(PackedDataset(outputs / "cut", lookups={"seller": (*lookups["seller"][:2], {"missing": "zeros"})}))


def test_graph_batches_have_the_codes_of_nodes_and_edges(tmp_path):
    nodes = {"id": [0, 1, 2], "a": [0.0, 1, 2], "kind": ["u", "v", "v"], "y": ["no", "yes", "no"]}
    edges = {"from": [1, 2], "to": [0, 0], "via": [["p"], ["q", "p"]]}
    tables = {
        "nodes": {"id": "id", "label": "y", "categorical": "kind,y"},
        "edges": {"src": "from", "dst": "to", "categorical": "via"},
    }
    pack({"nodes": nodes, "edges": edges}, tmp_path / "out", tables=tables)
    batch = SubgraphCollator(PackedGraph(tmp_path / "out"), hops=1)([0])
    assert batch.node_features["kind"].get().tolist() == [[3], [2], [2]] and batch.labels.tolist() == [2]
    assert batch.edge_features["via"].get().tolist() == [[2, 0], [3, 2]] and "y" not in batch.node_features


def test_unknown_values_matter_only_in_the_chosen_rows(outputs):
    known = COUNTRY.isin(list(FeatureStore(outputs / "cut").vocabulary("country"))[2:])
    cut, plain = (PackedDataset(outputs / name, where=known).split(0.5, 0.5, by="country") for name in ("cut", "plain"))
    assert list(map(ids, cut)) == list(map(ids, plain))
    rows = (FeatureStore(outputs / "cut").column("country") != 1).numpy()
    for given in (rows, np.flatnonzero(rows)):
        chosen = ids(PackedDataset(outputs / "cut", rows=given, where=COUNTRY > "e"))
        assert chosen and chosen == sorted(TABLE.filter(rows).filter(COUNTRY > "e")["id"].to_pylist())
