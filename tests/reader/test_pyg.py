import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torch_geometric.data import Data
from torch_geometric.loader import NodeLoader, RandomNodeLoader
from torch_geometric.sampler import BaseSampler, SamplerOutput
from torch_geometric.transforms import ToUndirected

from featpack.quantization import ConfigError, DataError
from featpack.reader import PackedGraph
from featpack.reader.pyg import FillFeatures, stores, structure
from featpack.storage import pack
from support.training import BUY, BUYS_TYPE, EDGE, FOLLOWS, NODE, check_heterogeneous, check_homogeneous


def test_the_feature_store_serves_nodes_by_row_and_edges_by_edge_id(homogeneous, heterogeneous):
    index = torch.tensor([5, 30])
    features, edges = stores(homogeneous)
    assert features.get_tensor(None, "x", index)[:, 0].tolist() == [NODE + 5, NODE + 30]
    assert features.get_tensor(None, "edge_attr", index + 100)[:, 0].tolist() == [EDGE + 105, EDGE + 130]
    assert features.get_tensor(None, "name", index) == ["n5", "n30"]
    assert features.get_tensor_size(None, "x") == (40, 5) and features.get_tensor_size(None, "z") is None
    assert np.array_equal(torch.stack(edges.get_edge_index(None, "coo")), FOLLOWS)
    edges.csc(store=True)
    assert edges.csc()[2] is not None
    features, edges = stores(heterogeneous)
    assert features[BUYS_TYPE, "edge_attr", index][:, 0].tolist() == [BUY + 5, BUY + 30]
    assert features["item", "x", None].shape == (15, 5) and features.get_tensor_size("item", "y", index) == (2,)
    assert {attr.edge_type: attr.size for attr in edges.get_all_edge_attrs()}[BUYS_TYPE] == (40, 15)
    with pytest.raises(KeyError, match="no attribute 'x'"):
        features[BUYS_TYPE, "x", index]
    with pytest.raises(ConfigError, match="read-only"):
        features["item", "x", index] = torch.zeros(2, 5)
    with pytest.raises(ConfigError, match="only be heterogeneous"):
        stores(heterogeneous, hetero=False)
    with pytest.raises(ConfigError, match="Did you mean 'train'"):
        stores(homogeneous, columns=["trian"])
    with pytest.raises(KeyError, match="in the group None"):
        features[None, "x", index]


class InEdges(BaseSampler):
    sample_from_edges = None

    def sample_from_nodes(self, inputs):
        edges = torch.from_numpy(np.flatnonzero(np.isin(FOLLOWS[1], inputs.node)))
        nodes, ends = torch.from_numpy(FOLLOWS)[:, edges].unique(return_inverse=True)
        return SamplerOutput(nodes, *ends, edges, metadata=(inputs.input_id, None))


def test_node_loader_with_a_sampler_in_python(homogeneous):
    graph = PackedGraph(homogeneous)
    loader = NodeLoader(stores(graph), InEdges(), torch.arange(40), batch_size=8, transform=FillFeatures(graph))
    assert sum(map(check_homogeneous, loader)) == 160


def test_a_structure_that_pyg_has_cut_is_filled(homogeneous, heterogeneous):
    fill = FillFeatures(homogeneous, columns=["train"])
    parts = list(RandomNodeLoader(structure(homogeneous), num_parts=2))
    assert all(check_homogeneous(fill(part)) for part in parts) and "x" not in parts[0]
    (joined,) = DataLoader(parts, batch_size=2, collate_fn=fill, num_workers=1)
    assert check_homogeneous(joined) and torch.equal(joined.train, joined.n_id % 2 == 0)
    data = FillFeatures(heterogeneous)(ToUndirected(merge=False)(structure(heterogeneous)))
    assert check_heterogeneous(data) == 90
    assert torch.equal(data["item", "rev_buys", "user"].edge_attr, data[BUYS_TYPE].edge_attr)


def test_packed_bytes_are_decoded_where_they_are(homogeneous, heterogeneous):
    packed = FillFeatures(heterogeneous, packed=True)(structure(heterogeneous))
    assert packed["item"].x.dtype == packed[BUYS_TYPE].edge_attr.dtype == torch.uint8
    assert check_heterogeneous(FillFeatures(heterogeneous)(packed)) == 90
    moved = FillFeatures(heterogeneous)(packed.to("meta"))
    assert moved["item"].x.is_meta and moved[BUYS_TYPE].edge_attr.shape == (90, 2)
    graph = PackedGraph(homogeneous)
    samples = [Data(x=graph.nodes["user"].packed(rows)) for rows in ([3, 1], [8])]
    assert FillFeatures(graph)(samples).x[:, 0].tolist() == [NODE + 3, NODE + 1, NODE + 8]


def test_edge_ids_that_are_out_of_step_are_refused(homogeneous):
    fill, data = FillFeatures(homogeneous), structure(homogeneous)
    with pytest.raises(DataError, match="e_id"):
        fill(ToUndirected()(data))  # It adds up the ids of the edges that it merges.
    data.e_id = data.e_id.flip(0)
    with pytest.raises(DataError, match="other edges' features"):
        fill(data)
    del data.e_id
    with pytest.raises(DataError, match="neither edge_attr"):
        fill(data)


def graph_with_categories(folder, name):
    nodes = {"id": [0, 1, 2], "a": [0.0, 1, 2], name: [["u"], [], ["v", "u"]], "y": ["no", "yes", "no"]}
    edges = {"from": [1, 2], "to": [0, 0], "via": ["q", "p"]}
    tables = {
        "nodes": {"id": "id", "label": "y", "categorical": [name, "y"]},
        "edges": {"src": "from", "dst": "to", "categorical": "via"},
    }
    pack({"nodes": nodes, "edges": edges}, folder, tables=tables)
    return PackedGraph(folder)


def test_batches_have_the_codes_of_categories(tmp_path):
    graph = graph_with_categories(tmp_path, "tags")
    data, (features, _) = FillFeatures(graph)(structure(graph)), stores(graph)
    assert (data.tags.tolist(), data.y.tolist(), data.via.tolist()) == ([[2, 0], [0, 0], [3, 2]], [2, 3, 2], [3, 2])
    assert features.get_tensor_size(None, "tags") == (3, 2)
    assert features.get_tensor_size(None, "tags", torch.tensor([0, 1])) == (2, 1)


@pytest.mark.parametrize("name", ["batch", "edge_index", "x"])
def test_a_categorical_column_cannot_pass_for_an_attribute_of_pygs(tmp_path, name):
    with pytest.raises(ConfigError, match=f"categorical column '{name}' has a name that PyG"):
        FillFeatures(graph_with_categories(tmp_path, name))
