"""Pack a generated table at 4 bits and train on it with two DDP ranks: `python examples/ddp_tabular.py`."""

import os
import socket
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from featpack.reader import PackedDataset

RANKS, WIDTH = 2, 20


def pack(folder: Path) -> None:
    from featpack.pipeline import Config, run  # Only packing needs Beam, so the ranks never import it.

    rng = np.random.default_rng(0)
    for name, rows in ("train", 20_001), ("test", 2_001):
        x = rng.standard_normal((WIDTH, rows), dtype=np.float32)
        table = pa.table({**{f"f{j}": x[j] for j in range(WIDTH)}, "label": (x[0] * x[1] + x[2] > 0).astype(np.int64)})
        pq.write_table(table.sort_by("label"), folder / f"{name}.parquet")
    run(Config(input=folder / "train.parquet", output=folder / "train", label="label", bits=4))
    run(Config(input=folder / "test.parquet", output=folder / "test", label="label", fit=folder / "train"))


def train(rank: int, folder: Path) -> None:
    dist.init_process_group("gloo", init_method=(folder / "ranks").as_uri(), rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    training = PackedDataset(folder / "train", batch_size=256, packed=True)
    layers = torch.nn.Linear(WIDTH, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2)
    model = torch.nn.Sequential(training.dequantizer(), *layers)  # It takes bytes, and decodes them on its device.
    parallel, optimizer = DistributedDataParallel(model), torch.optim.Adam(model.parameters(), lr=0.01)

    loader = DataLoader(training, batch_size=None, num_workers=1, persistent_workers=True)
    for epoch in range(4):
        training.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(parallel(batch["x"]), batch["label"]).backward()
            optimizer.step()

    # Each row counts once, so the ranks' steps may differ. The bare model does not wait for the other rank.
    testing = PackedDataset(
        folder / "test", shuffle=False, packed=True, remainder="exact", expect_fit_id=training.fit_id
    )
    with torch.no_grad():
        right = torch.cat([model(batch["x"]).argmax(1) == batch["label"] for batch in testing])
    totals = torch.tensor([int(right.sum()), len(right)])
    dist.all_reduce(totals)
    if rank == 0:
        print(f"test rows: {int(totals[1])}")
        print(f"test accuracy: {totals[0] / totals[1]:.3f}")
    dist.destroy_process_group()


def main() -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # Both ranks are here, so use loopback.
    with tempfile.TemporaryDirectory() as name:
        pack(Path(name))
        torch.multiprocessing.spawn(train, (Path(name),), nprocs=RANKS)


if __name__ == "__main__":
    main()
