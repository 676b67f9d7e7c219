"""Real processes: DDP ranks, DataLoader workers and the examples."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from featpack.reader import FeatureStore, PackedDataset
from featpack.storage.access import id_build
from support.data import ROOT, normal, shared, vectors
from support.training import ids_of, pack, pack_numbered

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

RANKS = """
import datetime, json, pathlib, sys
import torch, torch.distributed as dist
from torch.utils.data import DataLoader
from featpack.reader import PackedDataset

def train(rank, folder, start, dataset):
    meeting = (folder / "ranks").as_uri()
    dist.init_process_group("gloo", meeting, datetime.timedelta(minutes=4), rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(dataset.dequantizer(), torch.nn.Linear(6, 1))
    )
    loader = DataLoader(dataset, None, num_workers=2, persistent_workers=True, multiprocessing_context=start)
    seen = [[], []]
    for epoch in range(2):
        dataset.set_epoch(epoch)
        for batch in loader:
            model(batch["x"]).sum().backward()  # This waits for the other rank.
            seen[epoch].append(batch["id"].tolist())
    seen.append([batch["id"].tolist() for batch in PackedDataset(folder / "out", 7, remainder="exact")])
    (folder / f"{rank}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()

if __name__ == "__main__":
    folder = pathlib.Path(sys.argv[1])
    dataset = PackedDataset(folder / "out", batch_size=1, packed=True)  # Before there is a process group.
    torch.multiprocessing.start_processes(train, (folder, sys.argv[2], dataset), 2, start_method="fork")
"""


def python(*words):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, *words], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("shards", "start"), [("arrow", "spawn"), ("parquet", "fork")])
def test_two_gloo_ranks_stay_in_step(tmp_path, shards, start):
    pack_numbered(tmp_path, 15, [11, 3, 0, 1], format=shards)
    (tmp_path / "ranks.py").write_text(RANKS)
    python(tmp_path / "ranks.py", tmp_path, start)
    *epochs, evaluation = zip(*(json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)), strict=True)
    for first, second in epochs:
        assert len(first) == len(second) == 8 and np.unique(first + second).tolist() == list(range(1000, 1015))
    assert epochs[0] != epochs[1]
    assert sorted(np.concatenate(evaluation[0] + evaluation[1])) == list(range(1000, 1015))


def test_ranks_that_inherit_a_data_set_each_resume(numbered_outputs):
    dataset, context = PackedDataset(numbered_outputs["arrow"], 64), torch.multiprocessing.get_context("fork")
    expected = ids_of(dataset)
    dataset.load_state_dict(dataset.state_dict(taken=5))

    def rank():
        assert ids_of(dataset) == expected[5:]
        dataset.set_epoch(9)

    for _ in range(2):
        process = context.Process(target=rank)
        process.start()
        process.join()
        assert process.exitcode == 0
    assert dataset.epoch == 0


def anonymous_bytes():
    return sum(region.anonymous for region in psutil.Process().memory_maps())


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """128 MB of packed rows, and an id index of 16 MB."""
    columns = {"id": 3 * np.arange(500_000), "v": vectors(normal(500_000, 64))}
    return pack(tmp_path_factory.mktemp("large"), columns, id="id", raw=["v"], num_shards=8)


@pytest.mark.slow
@pytest.mark.parametrize(("stream", "workers"), [(False, 2), (True, 1), (True, 4)])
def test_all_workers_together_hold_little_of_the_table(large, stream, workers):
    """What each worker has added to its private memory, a while into the epoch."""
    dataset, before = PackedDataset(large, 4096, stream=stream, buffer_bytes=2**25), []
    next(iter(dataset))
    loader = DataLoader(
        dataset,
        batch_size=None,
        num_workers=workers,
        worker_init_fn=lambda _: before.append(anonymous_bytes()),
        collate_fn=lambda _: anonymous_bytes() - before[0],
    )
    assert sum(list(loader)[-20 : -20 + workers]) < 64e6


@pytest.mark.slow
def test_workers_build_the_id_index_once_and_map_it(large, tmp_path, monkeypatch):
    build, store = id_build.write_id_table, FeatureStore(large)

    def counted(*arguments):
        (tmp_path / str(os.getpid())).touch()
        build(*arguments)

    def look_up(row):
        assert torch.equal(store.lookup([3 * row]), store[[row]])
        return [region.anonymous for region in psutil.Process().memory_maps() if region.path.endswith(".ids")]

    monkeypatch.setattr(id_build, "write_id_table", counted)
    assert list(DataLoader(range(3), batch_size=None, num_workers=3, collate_fn=look_up)) == [[0]] * 3
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("example", "says"), [("graph_sage", "48,000 bytes"), ("ddp_tabular", "test rows: 2001")])
def test_an_example_learns(example, says):
    printed = python(f"examples/{example}.py")
    assert says in printed and float(re.search(r"test accuracy: (\S+)", printed)[1]) > 0.85


@pytest.mark.slow
def test_the_recommender_serves_its_training_time_answer():
    printed = python("examples/recommender.py")
    figures = {name: float(value) for name, value in re.findall(r"(?m)^([\w -]+): ([\d.]+)$", printed)}
    assert figures["held-out accuracy"] > 0.8
    assert figures["served"] == pytest.approx(figures["at training time"], abs=1e-4)


@pytest.mark.slow
def test_four_bits_stay_within_a_point_of_float32_on_pubmed():
    printed = python("-m", "benchmarks.accuracy", shared("data/pubmed"), "--seeds", "5")
    accuracy = {name: float(value) for name, value in re.findall(r"pubmed \| (\S+) \| \S+ \| (\S+)", printed)}
    assert accuracy["float32"] > 77 and accuracy["4-bit"] > accuracy["float32"] - 1
