"""Counts are exact and the same under any sharding, also when they do not fit in memory."""

import pickle
from collections import Counter
from functools import reduce

import numpy as np
import pyarrow as pa
import pytest

from featpack.quantization.base.serialization import from_bytes, to_bytes
from featpack.quantization.statistics.summary import Summary
from featpack.storage.categories import counts, runs
from featpack.storage.categories.counts import ValueCounter, ValueCounts
from featpack.storage.categories.values import VALUE_TYPES

FORMS = {
    "string": lambda number: f"é{number}" if number % 3 else f"z{number}",
    "bytes": lambda number: int(number).to_bytes(3, "little").rstrip(b"\0"),
    "integer": lambda number: int(number) - 500,
    "unsigned": lambda number: 2**64 - 1 - int(number),
}


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr(counts, "MAX_HELD_BYTES", 2000)
    monkeypatch.setattr(counts, "_MAX_RUNS", 4)
    monkeypatch.setattr(runs, "_BLOCK_BYTES", 700)


def counted(values, kind, folder, batch=150):
    counter = ValueCounter(kind, folder and str(folder))
    for start in range(0, len(values), batch):
        counter.add(pa.array(values[start : start + batch], VALUE_TYPES[kind]))
    return counter.result()


@pytest.mark.parametrize("kind", FORMS)
@pytest.mark.parametrize("shards", [1, 3, 40])
def test_the_top_is_exact_in_any_order(tmp_path, kind, shards):
    random = np.random.default_rng(shards)
    # Many values are rare in every shard and tie overall, which is what a sketch would get wrong.
    numbers = np.r_[np.arange(3000), np.arange(0, 3000, 7), np.arange(0, 3000, 91), np.full(50, 1234)]
    values = [*(FORMS[kind](number) for number in random.permutation(numbers)), None, None]
    parts = [counted(values[shard::shards], kind, tmp_path) for shard in range(shards)]
    parts = [Summary.load(from_bytes(to_bytes(pickle.loads(pickle.dumps(part)).to_plain()))) for part in parts]
    merged = reduce(ValueCounts.merge, [*parts, counted([], kind, tmp_path)])
    assert 0 < len(merged.runs) <= 4 and merged.table.nbytes <= 1000
    exact = Counter(value for value in values if value is not None)
    for limit in (100, 5000):
        top = merged.top(limit)
        expected = sorted(exact.items(), key=lambda pair: (-pair[1], pair[0]))[:limit]
        assert list(zip(*top.table.to_pydict().values(), strict=True)) == expected
        assert (top.total, top.missing, top.distinct, top.is_cut) == (len(numbers), 2, 3000, limit < 3000)
        assert not (top.runs or top.folder or top.is_estimate)


def test_a_merge_can_be_repeated(tmp_path):
    first, second = (counted(list(range(start, 4000, 2)), "integer", tmp_path) for start in (0, 2))
    assert first.merge(second).top(9).table == first.merge(second).top(9).table
    assert first.top(9).counts.tolist() == [1] * 9


def test_merging_cut_counts_is_an_estimate():
    whole = counted(["a", "a", "b"], "string", None)
    assert not whole.top(2).merge(whole).top(2).is_estimate
    assert whole.top(1).merge(whole).top(2).is_estimate


def test_buckets_share_no_value_and_add_up():
    whole = counted([*range(300), 5, None], "integer", None)
    buckets = [bucket for _, bucket in whole.buckets(8)]
    assert len(buckets) == 8 and sum(len(bucket.counts) for bucket in buckets) == 300
    again = reduce(ValueCounts.merge, buckets).top(400)
    assert (again.table, again.total, again.missing) == (whole.top(400).table, 301, 1)
