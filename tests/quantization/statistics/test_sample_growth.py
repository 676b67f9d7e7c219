"""The row sample grows beyond its core, up to a cap, and merges with the smaller samples of earlier releases."""

from functools import reduce

import numpy as np
import pytest

from featpack.quantization import FitOptions, fit, predict
from featpack.quantization.base.layout import Column, Layout
from featpack.quantization.base.serialization import from_bytes, to_bytes
from featpack.quantization.fitting import new_collector
from featpack.quantization.rotation.centroids import Clusters, subtract_nearest
from featpack.quantization.statistics import sample
from featpack.quantization.statistics.sample import RowSample, SampleCollector, WeightedRows, core_size, sample_size
from featpack.quantization.statistics.summary import Summary
from support.data import normal, same_bits
from support.quality import embedding, loss

CORE, CAP = 2048, 8192


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(sample, "_MAX_CORE_ROWS", CORE)
    monkeypatch.setattr(sample, "_MAX_ROWS", CAP)


def collect(x, step=1500):
    collector = SampleCollector(x.shape[1])
    for start in range(0, len(x), step):
        collector.add(x[start : start + step])
    return Summary.load(from_bytes(to_bytes(collector.result().to_plain())))


def collect_as_earlier_release(x, keys=("kind", "hashes", "rows", "counts", "rest")):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sample, "_MAX_ROWS", CORE)
        plain = collect(x).to_plain()
    return Summary.load({key: plain[key] for key in keys})


def assert_same(a, b):
    assert a.complete == b.complete
    assert same_bits(a.rows, b.rows)
    for mine, theirs in zip([*a.split(), *a.extra()], [*b.split(), *b.extra()], strict=True):
        assert same_bits(mine.rows, theirs.rows)
        np.testing.assert_array_equal(mine.weights, theirs.weights)


@pytest.mark.parametrize(("width", "earlier_rows"), [(1, 65_536), (300, 27_962), (4096, 2048), (16_384, 2048)])
def test_the_core_has_the_size_of_earlier_samples_and_the_cap_is_128_mb(width, earlier_rows):
    assert core_size(width) == earlier_rows <= sample_size(width) <= 2**27 // (4 * width)


@pytest.mark.parametrize("rows", [100, CORE, 5000, CAP, CAP + 1, 30_000])
@pytest.mark.parametrize("step", [700, 30_000])
def test_the_sample_grows_with_the_table_up_to_the_cap(small_sample, rows, step):
    grown = collect(normal(rows, 3), step)
    assert (len(grown.rows), grown.complete, grown.has_extra_rows) == (min(rows, CAP), rows <= CAP, rows > CORE)
    train, held_out = grown.split()
    assert len(train.rows) + len(held_out.rows) == len(grown.weighted().rows) == min(rows, CORE)
    assert same_bits(train.join(held_out, *grown.extra()).rows, grown.rows)


@pytest.mark.parametrize("rows", [6000, 40_000])
def test_any_sharding_and_merge_tree_give_the_same_sample(small_sample, rows):
    random = np.random.default_rng(0)
    x = normal(rows, 3)
    x = np.r_[x, x[:3000], x[:1].repeat(900, axis=0)]
    whole = collect(x, len(x))
    for order in (random.permutation(len(x)), np.argsort(x[:, 0])):
        parts = [collect(part) for part in np.split(x[order], [0, 1, 500, 3000, len(x) // 2])]
        assert_same(reduce(RowSample.merge, parts), whole)
        while len(parts) > 1:
            parts.append(parts.pop(random.integers(len(parts))).merge(parts.pop(0)))
        assert_same(parts[0], whole)


def test_a_frequent_row_keeps_its_share_of_the_training_rows(small_sample):
    x = normal(30_000, 3)
    x[:6000] = x[0]
    grown = collect(x)
    train, held_out = grown.split()
    for rows, weights in (grown.weighted(), train, held_out, train.join(*grown.extra())):
        assert np.average((rows == x[0]).all(axis=1), weights=weights) == pytest.approx(0.2, rel=0.01)


@pytest.mark.parametrize("keys", [("kind", "hashes", "rows"), ("kind", "hashes", "rows", "counts", "rest")])
@pytest.mark.parametrize("new_rows", [3000, 20_000, 100_000])
def test_an_earlier_sample_that_was_cut_is_neither_complete_nor_outweighed(small_sample, keys, new_rows):
    old, new = normal(20_000, 3) - 100, normal(new_rows, 3) + 100
    earlier = collect_as_earlier_release(old, keys)
    merged = earlier.merge(collect(new))
    assert not earlier.complete
    assert not merged.complete
    assert (merged.rows[:, 0] < 0).mean() == pytest.approx(len(old) / (len(old) + new_rows), abs=0.02)
    assert CORE < len(merged.rows) <= CAP
    assert same_bits(merged.rows, collect(np.r_[old, new]).rows[: len(merged.rows)])
    first, second = map(collect, np.split(new, 2))
    assert_same(first.merge(earlier).merge(second), merged)


def test_an_earlier_sample_of_a_whole_table_grows(small_sample):
    x = normal(7000, 3)
    assert_same(collect_as_earlier_release(x[:1000]).merge(collect(x[1000:])), collect(x))


@pytest.mark.parametrize("scheme", ["pca", "trellis"])
def test_the_cap_does_not_change_a_small_tables_fit(small_sample, monkeypatch, scheme):
    x = embedding(CORE, clusters=40)
    with_room = fit(x, scheme, bits=2).encode(x)
    monkeypatch.setattr(sample, "_MAX_ROWS", CORE)
    np.testing.assert_array_equal(fit(x, scheme, bits=2).encode(x), with_room)


def test_extra_rows_lower_the_error_on_new_rows(small_sample, monkeypatch):
    fitted, new = np.split(embedding(12_000, clusters=1500), [10_000])
    grown = loss(fit(fitted, "trellis", bytes_per_row=8), new)
    monkeypatch.setattr(sample, "_MAX_ROWS", CORE)
    assert grown < 0.8 * loss(fit(fitted, "trellis", bytes_per_row=8), new)


@pytest.mark.parametrize("scheme", ["pca", "trellis"])
@pytest.mark.parametrize("rows", [6000, 20_000])
def test_predictions_from_a_grown_sample_are_within_15_percent(small_sample, scheme, rows):
    fitted, new = np.split(embedding(rows + 3000, clusters=300), [rows])
    layout, options = Layout((Column("x", 32, vector=True),)), FitOptions(scheme=scheme, bits=4)
    collector = new_collector(layout, options)
    collector.add(fitted)
    prediction = predict(collector.result(), layout, options)
    for x, predicted in ((fitted, prediction.errors), (new, prediction.held_out_errors)):
        errors = np.square(prediction.codec.decode(prediction.codec.encode(x)) - x).mean(axis=0)
        assert predicted.sum() == pytest.approx(errors.sum(), rel=0.15)


def test_a_grown_sample_with_missing_vectors_and_a_fill_meets_the_target(small_sample):
    x = embedding(9000, 20, clusters=30)
    x[::9] = np.nan
    assert loss(fit(x, "trellis", target_error=0.02, fill=0), x) <= 0.021


def test_refining_brings_centroids_nearer_to_new_rows():
    random = np.random.default_rng(0)
    x = (0.5 * normal(200, 128)[random.integers(200, size=5000)] + normal(5000, 128, seed=1)).astype(np.float32)
    train, held_out, new = (WeightedRows(rows, np.ones(len(rows))) for rows in np.split(x, [3500, 4000]))

    def distance(clusters):
        return np.square(subtract_nearest(new.rows, clusters.centroids(clusters.best_smoothing(held_out)))).mean()

    lloyd = Clusters.fit(train, 256)
    assert distance(lloyd.refined(held_out)) < 0.98 * distance(lloyd)
