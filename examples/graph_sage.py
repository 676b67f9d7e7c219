"""Pack a generated graph at 4 bits and train GraphSAGE on it: `python examples/graph_sage.py`."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader
from torch_geometric.nn import SAGEConv

from featpack.pipeline import Config, run
from featpack.reader import EgoBatch, EgoCollator, PackedGraph

NODES, WIDTH, CLASSES = 3000, 32, 4


def write_graph(folder: Path) -> None:
    """A paper's own features say little about its class, but most of its neighbours share that class."""
    rng = np.random.default_rng(0)
    labels = np.arange(NODES) % CLASSES
    x = 0.2 * rng.standard_normal((CLASSES, WIDTH))[labels] + rng.standard_normal((NODES, WIDTH))
    ids = np.array([f"paper-{number}" for number in range(NODES)])
    nodes = {"id": ids, "x": pa.FixedSizeListArray.from_arrays(x.reshape(-1), WIDTH), "label": labels}
    pq.write_table(pa.table({**nodes, "train": rng.random(NODES) < 0.5}), folder / "papers.parquet")
    cited, citing = rng.integers(NODES, size=(2, 8 * NODES))
    citing = np.where(rng.random(len(cited)) < 0.8, citing - labels[citing] + labels[cited], citing)
    pq.write_table(pa.table({"citing": ids[citing], "cited": ids[cited]}), folder / "cites.parquet")


class GraphSage(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = SAGEConv(WIDTH, 32), SAGEConv(32, CLASSES)

    def forward(self, batch: EgoBatch) -> torch.Tensor:
        x = batch.node_features["x"].to_dense()  # The features were packed until here.
        x = self.first(x, batch.hops[0].tensor).relu()
        return self.second(x, batch.hops[1].tensor)[batch.roots]


def train(output: Path) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    graph = PackedGraph(output)
    papers, collate = graph.nodes["paper"], EgoCollator(graph, hops=2, fanout=[10, 5])
    is_train = papers.column("train")
    training = DataLoader(is_train.nonzero(), batch_size=128, shuffle=True, collate_fn=collate)
    testing = DataLoader((~is_train).nonzero(), batch_size=512, collate_fn=collate)

    model = GraphSage().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(4):
        for batch in training:
            batch = batch.to(device)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), batch.labels).backward()
            optimizer.step()
    with torch.no_grad():
        right = torch.cat([model(batch.to(device)).argmax(1).cpu() == batch.labels for batch in testing])
    print(f"features: {papers.nbytes:,} bytes, against {4 * papers.shape.numel():,} as float32")
    print(f"test accuracy: {right.float().mean():.3f}")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_graph(folder)
        tables = {
            "paper": {"input": folder / "papers.parquet", "id": "id", "label": "label", "bits": 4},
            "cites": {"input": folder / "cites.parquet", "src": "citing", "dst": "cited"},
        }
        run(Config(tables=tables, output=folder / "packed"))
        train(folder / "packed")


if __name__ == "__main__":
    main()
