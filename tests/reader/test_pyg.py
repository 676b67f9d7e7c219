import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torch_geometric.data import Data
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader, NodeLoader, RandomNodeLoader
from torch_geometric.sampler import BaseSampler, SamplerOutput
from torch_geometric.transforms import ToUndirected
from training_support import BUY, BUYS, EDGE, FOLLOWS, ITEM, NODE, SUITS

from featpack.quantization import ConfigError, DataError
from featpack.reader import PackedGraph
from featpack.reader.pyg import FillFeatures, stores, structure

BUYS_TYPE = "user", "buys", "item"


def check_homogeneous(batch):
    """Each value says which node or edge it belongs to, so this does not trust `n_id` or `e_id`."""
    nodes, edges = batch.x[:, 0].long() - NODE, batch.edge_attr[:, 0].long() - EDGE
    assert torch.equal(nodes, batch.n_id) and torch.equal(batch.y, nodes % 3)
    assert np.array_equal(nodes[batch.edge_index], FOLLOWS[:, edges.numpy()])
    return len(edges)


def check_heterogeneous(batch):
    nodes = {name: batch[name].x[:, 0].long() - base for name, base in {"user": NODE, "item": ITEM}.items()}
    for name, ends, base in ("follows", FOLLOWS, EDGE), ("buys", BUYS, BUY), ("suits", SUITS, None):
        (kind,) = (kind for kind in batch.edge_types if kind[1] == name)
        edges = batch[kind].e_id if base is None else batch[kind].edge_attr[:, 0].long() - base
        found = [nodes[table][end] for table, end in zip(kind[::2], batch[kind].edge_index, strict=True)]
        assert np.array_equal(torch.stack(found), ends[:, edges.numpy()])
    return batch[BUYS_TYPE].num_edges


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


@pytest.mark.pyg_lib
@pytest.mark.parametrize("source", [stores, structure])
@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_neighbor_loader(homogeneous, source, start):
    graph = PackedGraph(homogeneous)
    workers = {"num_workers": 2, "multiprocessing_context": start} if start else {}
    options = {"input_nodes": torch.arange(40), "batch_size": 8, "transform": FillFeatures(graph)}
    assert sum(map(check_homogeneous, NeighborLoader(source(graph), [-1, 2], **options, **workers))) > 160


@pytest.mark.pyg_lib
@pytest.mark.parametrize("source", [stores, structure])
def test_heterogeneous_neighbor_loader(heterogeneous, source):
    graph = PackedGraph(heterogeneous)
    options = {"input_nodes": "item", "batch_size": 4, "transform": FillFeatures(graph), "num_workers": 1}
    assert sum(map(check_heterogeneous, NeighborLoader(source(graph), [-1, 2], **options))) >= 90


@pytest.mark.pyg_lib
def test_neighbor_loader_keeps_features_packed_until_the_last_step(homogeneous):
    graph = PackedGraph(homogeneous)
    options = {"input_nodes": torch.arange(8), "batch_size": 8, "transform": FillFeatures(graph, packed=True)}
    (batch,) = NeighborLoader(stores(graph, packed=True), [3, 3], disjoint=True, **options)
    assert batch.x.dtype == batch.edge_attr.dtype == torch.uint8 and check_homogeneous(FillFeatures(graph)(batch))


@pytest.mark.pyg_lib
def test_link_neighbor_loader(homogeneous, heterogeneous):
    graph = PackedGraph(heterogeneous)
    options = {"batch_size": 30, "neg_sampling": "binary", "transform": FillFeatures(graph)}
    assert all(map(check_heterogeneous, LinkNeighborLoader(stores(graph), [2], edge_label_index=BUYS_TYPE, **options)))
    graph = PackedGraph(homogeneous)
    options |= {"edge_label_index": (None, graph.edge_index()), "transform": FillFeatures(graph)}
    assert all(map(check_homogeneous, LinkNeighborLoader(stores(graph), [2], **options)))
