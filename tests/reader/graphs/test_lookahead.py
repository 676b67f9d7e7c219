"""The graph loaders' `fetch_ahead`."""

import gc

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torch_geometric.data import Data
from torch_geometric.loader import RandomNodeLoader

from featpack.reader import EgoCollator, PackedGraph, SubgraphCollator
from featpack.reader.pyg import FillFeatures, structure
from support.data import normal, vectors
from support.page_cache import disk_reads, evict, join_prefetches
from support.training import check_heterogeneous, check_homogeneous, pack_tables

NODES, WIDTH = 60_000, 64


@pytest.mark.parametrize("collator", [EgoCollator, SubgraphCollator])
def test_a_collator_gives_the_batches_of_a_plain_loader_in_every_epoch(homogeneous, collator):
    collate = collator(PackedGraph(homogeneous), fanout=2, columns=["name", "train"])

    def epoch(loader):
        torch.manual_seed(0)
        return [
            (batch.node_features["x"].to_dense().tolist(), batch.extras["e_id"].tolist(), batch.payload)
            for batch in loader
        ]

    ahead = collate.fetch_ahead(DataLoader(range(40), batch_size=16))
    assert epoch(ahead) == epoch(ahead) == epoch(DataLoader(range(40), batch_size=16, collate_fn=collate))
    assert len(ahead) == 3 and list(collate.fetch_ahead([])) == []


def test_fill_features_fills_each_kind_of_batch(homogeneous, heterogeneous):
    fill = FillFeatures(homogeneous, columns=["name"])
    batches = list(fill.fetch_ahead(RandomNodeLoader(structure(homogeneous), 3)))
    assert len(batches) == 3 and all(map(check_homogeneous, batches)) and batches[0].name[0] == "n0"
    whole = structure(heterogeneous)
    batches = FillFeatures(PackedGraph(heterogeneous).to("cpu")).fetch_ahead(iter([whole, whole]))
    assert list(map(check_heterogeneous, batches)) == [90, 90] and "x" not in whole["user"]


@pytest.fixture(scope="module")
def ring(tmp_path_factory):
    ids, x = np.arange(NODES), vectors(normal(NODES, WIDTH))
    nodes = {"id": ids, "x": x, "label": ids % 7}, {"id": "id", "label": "label", "raw": ["x"]}
    edges = {"from": np.roll(ids, 1), "to": ids, "w": x}, {"src": "from", "dst": "to", "raw": ["w"]}
    return pack_tables(tmp_path_factory.mktemp("ring"), {"nodes": nodes, "edges": edges})


@pytest.mark.parametrize("loader", ["collator", "pyg"])
def test_the_next_batch_is_read_while_one_is_in_use(ring, loader):
    picks = torch.from_numpy(np.random.default_rng(0).integers(NODES, size=(2, 400)))

    def waited_pages(fetch_ahead):
        graph = PackedGraph(ring)
        if loader == "collator":
            finish, items = SubgraphCollator(graph, hops=1), picks
        else:
            ends = torch.arange(800).view(2, -1)
            finish = FillFeatures(graph)
            items = [Data(edge_index=ends, n_id=torch.cat([(rows - 1) % NODES, rows]), e_id=rows) for rows in picks]
        gc.collect()
        evict(ring)
        batches = iter(finish.fetch_ahead(items) if fetch_ahead else map(finish, items))
        next(batches)
        join_prefetches()
        with disk_reads() as reads:
            next(batches)
        return reads.pages

    assert waited_pages(False) > 600 and waited_pages(True) < 30
