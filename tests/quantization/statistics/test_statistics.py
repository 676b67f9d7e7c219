import pickle
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from featpack.quantization.base.layout import Column, Layout
from featpack.quantization.base.serialization import from_bytes, to_bytes
from featpack.quantization.kernels.memory import transpose
from featpack.quantization.statistics import features, tally
from featpack.quantization.statistics.classes import ClassCollector, Labels
from featpack.quantization.statistics.distribution import Distribution
from featpack.quantization.statistics.sketch import MAX_BINS, Sketch, reference_sketch
from featpack.quantization.statistics.summary import Summary
from featpack.quantization.statistics.table import Statistics, StatisticsCollector
from support.data import normal, shared_matrix


def collect_statistics(x, step=None):
    collector = StatisticsCollector(Layout((Column("x", x.shape[1], vector=True),)))
    for start in range(0, len(x), step or len(x) or 1):
        collector.add(x[start : start + (step or len(x))])
    return collector.result()


def assert_same_sketch(a, b):
    for name in ("shifts", "starts", "bins"):
        np.testing.assert_array_equal(getattr(a, name), getattr(b, name))


def edge_case_matrix(rows=20_000):
    random = np.random.default_rng(1)
    columns = [
        random.normal(size=rows),
        random.lognormal(0, 6, rows) * random.choice([-1, 1], rows),
        1.7e9 + random.uniform(0, 3e6, rows),
        random.integers(-5, 6, rows) * random.choice([-1.0, 1.0], rows),
        random.integers(0, 2049, rows),
        random.choice([np.nan, np.inf, -np.inf, 0.5, 1e-44, -1e-44], rows),
        np.full(rows, np.nan),
    ]
    every_pattern = random.integers(0, 2**32, rows, dtype=np.uint32).view(np.float32)
    return np.column_stack([np.column_stack(columns).astype(np.float32), every_pattern])


@pytest.mark.parametrize("order", "CF")
def test_the_sketch_kernel_matches_the_reference(order):
    x = np.asarray(edge_case_matrix(), order=order)
    sketch = collect_statistics(x).features.sketch
    assert_same_sketch(sketch, reference_sketch(x))
    assert np.diff(sketch.starts).max() <= MAX_BINS


@pytest.mark.parametrize("seed", range(3))
def test_any_order_and_grouping_gives_the_same_sketch(seed):
    x, random = edge_case_matrix(), np.random.default_rng(seed)
    cuts = np.sort([0, *random.integers(0, len(x), 5)])  # The first part is empty.
    parts = [collect_statistics(part, step=999) for part in np.split(random.permutation(x), cuts)]
    parts[1] = pickle.loads(pickle.dumps(parts[1]))
    parts[2] = Statistics.from_plain(from_bytes(to_bytes(parts[2].to_plain())))
    merged, whole = (
        reduce(Statistics.merge, parts[:3]).merge(reduce(Statistics.merge, parts[:2:-1])),
        collect_statistics(x),
    )
    assert_same_sketch(merged.features.sketch, whole.features.sketch)
    for name in ("count", "missing", "infinite", "zeros", "minimum", "maximum", "exact_mean"):
        np.testing.assert_array_equal(getattr(merged.features, name), getattr(whole.features, name))
    np.testing.assert_allclose(merged.features.variance, whole.features.variance, rtol=1e-9)


def test_a_full_tally_is_folded_in_without_loss(monkeypatch):
    monkeypatch.setattr(features, "MAX_ROWS", 9000)
    monkeypatch.setattr(tally, "MAX_ROWS", 9000)
    x = edge_case_matrix(30_000)
    assert_same_sketch(collect_statistics(x).features.sketch, reference_sketch(x))


def test_a_cell_holds_the_largest_count_and_sum():
    x = np.full((tally.MAX_ROWS + 5, 1), np.nextafter(np.float32(2), np.float32(0)))
    x[:5000, 0] = edge_case_matrix(5000)[:, -1]
    assert_same_sketch(collect_statistics(x, step=100_000).features.sketch, reference_sketch(x))


@given(arrays(np.float32, st.tuples(st.integers(1, 40), st.integers(1, 3)), elements=st.floats(width=32)))
def test_counts_and_moments_match_numpy(x):
    stats = collect_statistics(x, step=7).features
    for j, column in enumerate(x.T):
        finite = column[np.isfinite(column)].astype(np.float64)
        counts = (stats.count[j], stats.missing[j], stats.infinite[j], stats.zeros[j])
        assert counts == (len(finite), np.isnan(column).sum(), np.isinf(column).sum(), (column == 0).sum())
        if len(finite):
            size = np.abs(finite).max()
            assert (stats.minimum[j], stats.maximum[j]) == (finite.min(), finite.max())
            assert stats.mean[j] == pytest.approx(finite.mean(), abs=size * 1e-12)
            assert stats.variance[j] == pytest.approx(finite.var(), abs=size**2 * 1e-12)


def test_the_variance_is_accurate_under_a_large_offset():
    x = (1.7e9 + 128 * np.random.default_rng(0).integers(0, 3, (50_000, 1))).astype(np.float32)
    assert collect_statistics(x, step=4096).features.variance[0] == pytest.approx(x.astype(np.float64).var(), rel=1e-9)


def test_blocks_of_a_wide_table_keep_their_order():
    x = normal(50, 300) + np.arange(300, dtype=np.float32)
    np.testing.assert_array_equal(collect_statistics(x).features.maximum, x.max(axis=0))


@pytest.mark.parametrize("name", ["housing", "magic", "cora", "pubmed", "banking77"])
def test_quantiles_are_within_half_a_percent_in_rank(name):
    x, shares = shared_matrix(name)[:, :200], np.linspace(0.001, 0.999, 199)
    stats = collect_statistics(x).features
    for j, column in enumerate(np.sort(x.T).astype(np.float64)):
        quantiles = stats.distribution(j).quantiles(shares)
        below, up_to = (np.searchsorted(column, quantiles, side) / len(x) for side in ("left", "right"))
        assert np.maximum(below - shares, shares - up_to).max() <= 0.005


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (16, 16), (37, 150), (200, 17)])
def test_transpose(shape):
    x = normal(shape[0], shape[1] + 2)[:, 2:]
    np.testing.assert_array_equal(transpose(x, np.empty(shape[::-1], np.float32)), x.T)


def test_class_sums_skip_missing_values_and_unlabelled_rows():
    first, second = ClassCollector(2), ClassCollector(2)
    first.add(np.array([[1, np.nan], [3, 4], [100, 100]], np.float32), Labels(["b"], np.array([0, 0, -1])))
    second.add(np.array([[5, np.inf], [8, 8]], np.float32), Labels(["a", "b"], np.array([0, 1])))
    merged = first.result().merge(second.result())
    assert (merged.labels, merged.rows.tolist()) == (["a", "b"], [1, 3])
    np.testing.assert_array_equal(merged.means, [[5, np.nan], [4, 6]])


@pytest.mark.parametrize("names", [False, True])
def test_class_sums_are_the_same_however_rows_are_divided(names):
    x, members = normal(4000, 3).round(), np.random.default_rng(0).zipf(1.5, 4000) % 200
    x[3000::5, 1] = np.nan
    parts = [ClassCollector(3), ClassCollector(3)]
    for start in range(0, len(x), 250):
        classes, inverse = np.unique(members[start : start + 250], return_inverse=True)
        labels = [f"c{label:03}" if names else label for label in classes.tolist()]
        parts[start >= 2000].add(x[start : start + 250], Labels(labels, inverse))
        if start == 500:
            early = parts[0].result()
    assert early.rows.sum() == 750
    complete = parts[0].result()
    assert complete.to_plain()["counts"].shape == (len(complete.labels), 1)
    merged = Summary.load(complete.to_plain()).merge(pickle.loads(pickle.dumps(parts[1].result())))
    by_class = [x[members == label] for label in np.unique(members)]
    assert merged.rows.max() > 255 and merged.rows.tolist() == [len(rows) for rows in by_class]
    np.testing.assert_array_equal(merged.counts, [np.isfinite(rows).sum(axis=0) for rows in by_class])
    np.testing.assert_array_equal(merged.sums, [np.nansum(rows, axis=0) for rows in by_class])


def test_class_sums_are_dropped_when_a_merge_exceeds_the_class_limit(monkeypatch):
    monkeypatch.setattr("featpack.quantization.statistics.classes.MAX_CELLS", 6)
    halves = [ClassCollector(2), ClassCollector(2)]
    for half, labels in zip(halves, ([1, 2], [3, 4]), strict=True):
        half.add(normal(2, 2), Labels(labels, np.arange(2)))
    assert not halves[0].result().refusal
    merged = halves[0].result().merge(halves[1].result())
    assert "too many classes" in merged.refusal
    assert merged.labels == []


@pytest.mark.parametrize("distinct", [MAX_BINS - 1, MAX_BINS, MAX_BINS + 1])
@pytest.mark.parametrize("gap", [1, 2**5, 2**16])
def test_a_tally_never_starts_coarser_than_its_values_need(distinct, gap):
    keys = 0x30000000 + gap * np.arange(distinct, dtype=np.uint32)
    x = np.resize(np.r_[keys.view(np.float32), np.float32([np.nan, np.inf])], (5000, 1))
    assert_same_sketch(collect_statistics(x).features.sketch, reference_sketch(x))


def test_columns_with_gaps_between_them_give_the_same_statistics():
    x = edge_case_matrix(5000)
    spaced, whole = (
        collect_statistics(np.asfortranarray(x)[1000:], step=1500).features,
        collect_statistics(x[1000:]).features,
    )
    assert_same_sketch(spaced.sketch, whole.sketch)
    np.testing.assert_array_equal(spaced.missing, whole.missing)


@pytest.mark.parametrize("copies", [1, 2**40])
def test_a_sketch_pickles_compactly_and_losslessly(copies):
    sketch = collect_statistics(normal(20_000, 130)).features.sketch
    sketch = Sketch(sketch.shifts, sketch.starts, sketch.bins * [1, copies, 1])
    pickled = pickle.dumps(pickle.loads(pickle.dumps(sketch)))
    assert_same_sketch(pickle.loads(pickled), sketch)
    assert len(pickled) < sketch.bins.nbytes * (0.45 if copies == 1 else 0.7)


def test_quantiles_take_shares_in_any_order_and_shape():
    points = np.arange(10.0) ** 2
    values = Distribution(points, points, np.ones(10))
    np.testing.assert_array_equal(values.quantiles([[0.9, np.nan], [0.1, 1]]), [[64, np.nan], [0, 81]])
    assert isinstance(values.quantiles(0.5), float)
