import copy
import datetime
import itertools
import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader

from featpack.quantization import ConfigError
from featpack.reader import FeatureStore, PackedDataset
from featpack.storage import FitMismatchError, Output, ShardError
from support.training import ids_of, numbered, pack, pack_numbered

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
ALL = list(range(1000, 2000))
SMALL_BUFFER = 40_000


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


@pytest.fixture(params=["arrow", "parquet", "tfrecord"])
def output(request, numbered_outputs):
    return numbered_outputs[request.param]


@pytest.fixture(params=["arrow", "parquet"])
def mapped_or_streamed(request, numbered_outputs):
    return numbered_outputs[request.param]


def test_unshuffled_batches_are_the_rows_in_order(output):
    dataset = PackedDataset(output, batch_size=64, shuffle=False, buffer_bytes=SMALL_BUFFER)
    batches, store = list(dataset), FeatureStore(output)
    assert len(batches) == len(dataset) == 16 and list(batches[0]) == ["x", "id", "label"]
    assert torch.equal(torch.cat([batch["x"] for batch in batches]), store[:])
    assert torch.equal(torch.cat([batch["label"] for batch in batches]), store.column("label"))


def test_the_shuffle_follows_seed_and_epoch(output):
    dataset = PackedDataset(output, batch_size=64, seed=5, buffer_bytes=SMALL_BUFFER)
    first = ids_of(dataset)
    assert sorted(flat(first)) == ALL and ids_of(dataset) == first
    assert ids_of(PackedDataset(output, batch_size=64, seed=6, buffer_bytes=SMALL_BUFFER)) != first
    dataset.set_epoch(1)
    second = ids_of(dataset)
    assert sorted(flat(second)) == ALL and len(set(first[0]) & set(second[0])) < 20


@pytest.mark.parametrize("world_size", [1, 4])
def test_batches_mix_although_the_labels_are_sorted(output, world_size):
    dataset = PackedDataset(output, 125, rank=0, world_size=world_size, buffer_bytes=SMALL_BUFFER)
    for batch in dataset:
        assert torch.equal(batch["label"], (batch["id"] - 1000) // 250)
        assert batch["label"].bincount(minlength=4).min() >= 12


def test_streaming_copies_nothing_into_the_output_and_a_cached_copy_gives_the_mapped_order(numbered_outputs, tmp_path):
    output = shutil.copytree(numbered_outputs["parquet"], tmp_path / "out", ignore=shutil.ignore_patterns(".cache"))
    assert sorted(flat(ids_of(PackedDataset(output)))) == ALL and not list(output.rglob("*.shard"))
    assert ids_of(PackedDataset(output, stream=False)) == ids_of(PackedDataset(numbered_outputs["arrow"]))


def test_packed_batches_decode_to_the_same_values(output):
    options = {"batch_size": 300, "dtype": torch.float16}
    dataset = PackedDataset(output, packed=True, **options)
    for packed, decoded in zip(dataset, PackedDataset(output, **options), strict=True):
        assert packed["x"].dtype == torch.uint8 and packed["x"].untyped_storage().nbytes() == packed["x"].numel()
        assert decoded["x"].dtype == torch.float16 and torch.equal(dataset.dequantizer()(packed["x"]), decoded["x"])


@pytest.mark.parametrize("shuffle", [False, True])
def test_workers_do_not_change_the_batches(mapped_or_streamed, shuffle):
    dataset = PackedDataset(mapped_or_streamed, 64, shuffle, buffer_bytes=SMALL_BUFFER)
    assert ids_of(DataLoader(dataset, batch_size=None, num_workers=3)) == ids_of(dataset)


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_persistent_workers_follow_the_epoch_and_a_loaded_state(mapped_or_streamed, start):
    dataset = PackedDataset(mapped_or_streamed, 64, buffer_bytes=SMALL_BUFFER)
    alone = copy.deepcopy(dataset)
    loader = DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=True, multiprocessing_context=start)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        alone.set_epoch(epoch)
        expected = ids_of(alone)
        assert ids_of(loader) == expected
    dataset.load_state_dict(dataset.state_dict(taken=5))
    assert ids_of(loader) == expected[5:]
    assert ids_of(loader) == expected


def test_a_run_resumes_twice_with_other_worker_counts(mapped_or_streamed):
    def opened(state=None):
        dataset = PackedDataset(mapped_or_streamed, 64, buffer_bytes=SMALL_BUFFER)
        if state:
            dataset.load_state_dict(json.loads(json.dumps(state)))
        dataset.set_epoch(3)
        return dataset

    first = opened()
    seen = ids_of(itertools.islice(first, 3))
    second = opened(first.state_dict())
    assert second.state_dict() == first.state_dict()
    seen += ids_of(itertools.islice(DataLoader(second, batch_size=None, num_workers=2), 4))
    with pytest.raises(ConfigError, match="taken=n"):
        second.state_dict()
    third = opened(second.state_dict(taken=4))
    seen += ids_of(DataLoader(third, batch_size=None, num_workers=3))
    assert seen == ids_of(opened()) == ids_of(third)


def test_a_new_epoch_forgets_the_loaded_step(numbered_outputs):
    dataset = PackedDataset(numbered_outputs["arrow"], 64)
    dataset.load_state_dict(dataset.state_dict(taken=9))
    dataset.set_epoch(1)
    assert sorted(flat(ids_of(dataset))) == ALL


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdata_saves_and_restores_the_place(numbered_outputs, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    first, second = (
        StatefulDataLoader(PackedDataset(numbered_outputs["arrow"], 64), batch_size=None, num_workers=workers)
        for _ in range(2)
    )
    first.dataset.set_epoch(2)
    seen = ids_of(itertools.islice(first, 5))
    second.load_state_dict(first.state_dict())
    assert seen + ids_of(second) == ids_of(first)


@pytest.mark.parametrize("change", [{"batch_size": 32}, {"seed": 1}, {"rank": 0, "world_size": 2}, {"stream": True}])
def test_a_state_from_another_order_is_refused(numbered_outputs, change):
    state = PackedDataset(numbered_outputs["arrow"]).state_dict()
    with pytest.raises(ConfigError, match="lost or repeated"):
        PackedDataset(numbered_outputs["arrow"], **change).load_state_dict(state)


@pytest.mark.parametrize("shards", ["arrow", "parquet"])
def test_ranks_take_equal_steps_over_shards_of_11_3_and_0_rows(tmp_path, shards):
    output = pack_numbered(tmp_path, 14, [11, 3, 0], format=shards)
    assert [shard.rows for shard in Output(output).table().entry.shards] == [11, 3, 0]

    def epoch(ranks, **options):
        datasets = [PackedDataset(output, 2, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
        batches = [ids_of(dataset) for dataset in datasets]
        assert list(map(len, batches)) == list(map(len, datasets))
        return list(map(len, batches)), sorted(flat(flat(batches)))

    steps, ids = epoch(3)
    assert steps == [3] * 3 and len(ids) == 15 and set(ids) == set(ALL[:14])
    steps, ids = epoch(3, remainder="drop")
    assert steps == [2] * 3 and len(set(ids)) == len(ids) == 12
    assert epoch(3, remainder="exact") == ([3, 3, 2], ALL[:14])
    assert epoch(2, drop_last=True)[0] == [3, 3]
    assert epoch(16)[0] == [1] * 16 and epoch(16, remainder="exact")[1] == ALL[:14]


@pytest.mark.parametrize("shards", ["arrow", "parquet"])
def test_a_column_has_one_form_in_every_batch(tmp_path, shards):
    rows, late = range(12), [1] * 11 + [None]
    lists = {
        "late_null": late,
        "flag": [bool(value) if value else None for value in late],
        "text": [None, *"abcdefghijk"],
        "kind": pa.array(list("aabbccddeeff")).dictionary_encode(),
        "ragged": [[1, 2]] * 11 + [[3]],
        "when_null": pa.array(late, pa.timestamp("ns")),
    }
    tensors = {
        "big": pa.array([2**64 - 1 - row for row in rows], pa.uint64()),
        "score": pa.array(late, pa.float64()),
        "pair": [[row, 1] for row in rows],
        "day": [datetime.date(1970, 1, 1 + row) for row in rows],
    }
    output = pack(tmp_path, numbered(12) | lists | tensors, [8, 4], features=["v"], format=shards)
    batches = list(DataLoader(PackedDataset(output, 4, shuffle=False), batch_size=None, num_workers=1))
    for name, values in lists.items():
        expected = late if name == "when_null" else pa.array(values).to_pylist()
        assert all(isinstance(batch[name], list) for batch in batches) and flat(b[name] for b in batches) == expected
    joined = {name: torch.cat([batch[name] for batch in batches]) for name in tensors}
    assert joined["big"].tolist() == tensors["big"].to_pylist() and joined["pair"].tolist() == tensors["pair"]
    assert joined["score"].isnan().tolist() == [False] * 11 + [True] and joined["day"].tolist() == list(rows)
    assert FeatureStore(output).column("late_null", [0]) == [1]
    assert FeatureStore(output).column("pair", []).shape == (0, 2)


def test_columns_are_chosen_by_name_and_cannot_hide_the_features(tmp_path):
    output = pack(tmp_path, {"x": [1, 2], "y": [3, 4], "f": [0.5, np.nan]})
    with pytest.raises(ConfigError, match="Leave it out"):
        PackedDataset(output)
    (batch,) = PackedDataset(output, columns=["y"], fill="mean")
    assert list(batch) == ["x", "y"] and batch["x"].tolist() == [[0.5], [0.5]]
    assert [list(batch) for batch in PackedDataset(output, columns=[], stream=True)] == [["x"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"seed": 0.5}, "seed"),
        ({"rank": 2, "world_size": 2}, "first below the second"),
        ({"rank": 0}, "both"),
        ({"remainder": "keep"}, "'pad', 'drop' or 'exact'"),
        ({"remainder": "exact", "drop_last": True}, "every row"),
        ({"columns": ["lable"]}, "Did you mean 'label'"),
    ],
)
def test_bad_options_are_named(numbered_outputs, options, message):
    with pytest.raises(ConfigError, match=message):
        PackedDataset(numbered_outputs["arrow"], **options)


def test_another_fit_or_a_cut_shard_is_refused(output, tmp_path):
    with pytest.raises(FitMismatchError):
        PackedDataset(output, expect_fit_id="0" * 32)
    copied = shutil.copytree(output, tmp_path / "out")
    shard = copied / Output(copied).table().entry.shards[2].path
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ShardError, match=shard.name):
        list(PackedDataset(copied))


@pytest.mark.slow
def test_the_reader_imports_neither_beam_nor_pyg():
    code = "import sys, featpack.reader; print({'apache_beam', 'torch_geometric'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"
