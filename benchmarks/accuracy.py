"""A GCN's test accuracy on float32 features and on packed ones, as a Markdown table.

Each folder has `nodes.parquet` (id, x, label, split: train or test) and `edges.parquet` (src, dst; both directions).
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from torch.nn import functional

from featpack.pipeline import Config, run
from featpack.reader import PackedGraph

HIDDEN, EPOCHS = 16, 200


def packed_graph(folder: Path, output: Path, scheme: str, bits: int) -> PackedGraph:
    tables = {
        "nodes": {"input": folder / "nodes.parquet", "id": "id", "label": "label", "scheme": scheme, "bits": bits},
        "edges": {"input": folder / "edges.parquet", "src": "src", "dst": "dst"},
    }
    run(Config(tables=tables, output=output))
    return PackedGraph(output)


def normalized_adjacency(edges: torch.Tensor, nodes: int) -> torch.Tensor:
    """D^-1/2 (A + I) D^-1/2, with a row for each destination."""
    edges = torch.cat([edges, torch.arange(nodes).expand(2, -1)], dim=1).unique(dim=1)
    scale = edges[1].bincount().rsqrt()
    return torch.sparse_coo_tensor(edges.flip(0), scale[edges].prod(0), check_invariants=True).coalesce()


def accuracies(graph: PackedGraph, x: torch.Tensor, seeds: int) -> np.ndarray:
    """In percent. The first layer's aggregation has no weights, so it is done once, for the rows that matter."""
    store = graph.nodes["nodes"]
    adjacency, split = normalized_adjacency(graph.edge_index(), len(store)), np.array(store.column("split"))
    aggregated, labels, parts = adjacency @ functional.normalize(x, p=1), store.column("label"), []
    for name in "train", "test":
        rows = torch.from_numpy(np.flatnonzero(split == name))
        into = adjacency.index_select(0, rows).coalesce()
        neighbours = into.indices()[1].unique()
        parts.append((aggregated[neighbours], into.index_select(1, neighbours).to_dense(), labels[rows]))
    return np.array([_train_and_test(*parts, int(labels.max()) + 1, seed) for seed in range(seeds)])


def _train_and_test(train: tuple[torch.Tensor, ...], test: tuple[torch.Tensor, ...], classes: int, seed: int) -> float:
    torch.manual_seed(seed)
    first, second = torch.nn.Linear(train[0].shape[1], HIDDEN), torch.nn.Linear(HIDDEN, classes)
    for layer in first, second:
        torch.nn.init.xavier_uniform_(layer.weight)
        torch.nn.init.zeros_(layer.bias)
    groups = [{"params": first.parameters(), "weight_decay": 5e-4}, {"params": second.parameters()}]
    optimizer = torch.optim.Adam(groups, lr=0.01)

    def logits(x: torch.Tensor, into: torch.Tensor, training: bool) -> torch.Tensor:
        return second(into @ functional.dropout(first(x).relu(), 0.5, training))

    for _ in range(EPOCHS):
        optimizer.zero_grad()
        functional.cross_entropy(logits(*train[:2], True), train[2]).backward()
        optimizer.step()
    return 100 * float((logits(*test[:2], False).argmax(1) == test[2]).float().mean())


def _report(folder: Path, features: str, size: int, found: np.ndarray, baseline: np.ndarray) -> None:
    accuracy = f"{found.mean():.1f} ± {found.std(ddof=1):.1f}"
    print(f"| {folder.name} | {features} | {size / 1e6:.2f} | {accuracy} | {found.mean() - baseline.mean():+.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--scheme", default="clip")
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    print("| Graph | Features | MB | Test accuracy, % | Against float32 |\n|---|---|---|---|---|")
    for folder in arguments.folders:
        with tempfile.TemporaryDirectory() as scratch:
            graphs = {
                bits: packed_graph(folder, Path(scratch, str(bits)), arguments.scheme, bits) for bits in (4, 2, 1)
            }
            x = torch.from_numpy(np.stack(pq.read_table(folder / "nodes.parquet")["x"].to_numpy()))
            baseline = accuracies(graphs[4], x, arguments.seeds)
            _report(folder, "float32", x.nbytes, baseline, baseline)
            for bits, graph in graphs.items():
                store = graph.nodes["nodes"]
                _report(folder, f"{bits}-bit", store.nbytes, accuracies(graph, store[:], arguments.seeds), baseline)


if __name__ == "__main__":
    main()
