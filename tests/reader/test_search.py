import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from featpack.quantization import ConfigError
from featpack.reader import FeatureStore, search
from featpack.reader.search import scan_in_torch, topk
from support.data import normal
from support.jobs import mixed_table, pack

METRICS = ["dot", "cosine", "l2"]
SCANS = [topk, scan_in_torch]
OPTIONS = [
    {},
    {"fill": "mean"},
    {"fill": 0, "dtype": torch.bfloat16},
    {"features": ["emb"], "normalize": "standard"},
    {"features": ["emb[3]", "b", "a"], "normalize": "quantile", "fill": 0, "missing_marks": True},
]


@pytest.fixture(autouse=True, scope="module")
def small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "_CHUNK_VALUES", 128 * 37)
        patch.setattr(search, "_DEVICE_CHUNK_VALUES", 1000)
        yield


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    pack(folder, mixed_table()[0], [200, 400], bits=2, id="id", label="label", raw="a", num_shards=3)
    return folder / "out"


def brute_force(x, queries, k, metric):
    x, queries = x.double().numpy()[None], queries.double().numpy()[:, None]
    with np.errstate(invalid="ignore"):
        scores = np.sqrt(((x - queries) ** 2).sum(2)) if metric == "l2" else (x * queries).sum(2)
        if metric == "cosine":
            norms = np.linalg.norm(x, axis=2) * np.linalg.norm(queries, axis=2)
            scores = scores / np.where(norms == 0, 1, norms)
    rows = np.argsort(scores if metric == "l2" else -scores, axis=1, kind="stable")[:, :k]
    return torch.from_numpy(np.take_along_axis(scores, rows, 1)).float(), torch.from_numpy(rows)


def check(scan, store, queries, k, metric):
    """A plain tensor also serves as a store, which lets a test choose its exact values."""
    (scores, rows), (expected_scores, expected_rows) = (
        scan(store, queries, k, metric),
        brute_force(store[:], queries, k, metric),
    )
    assert torch.equal(rows, expected_rows)
    torch.testing.assert_close(scores.float(), expected_scores, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("scan", SCANS)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_equals_searching_the_decoded_rows(output, scan, metric, options):
    store = FeatureStore(output, **options)
    for k in (1, 10, 590):
        check(scan, store, torch.tensor(normal(5, store.size(1))), k, metric)


@pytest.mark.parametrize("threads", [1, 3])
def test_many_queries_on_any_number_of_threads(output, monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    check(topk, FeatureStore(output).to("cpu"), torch.tensor(normal(300, 7)), 7, "dot")


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("scan", SCANS)
def test_ties_go_to_the_lower_row(scan, metric):
    x = torch.tensor(normal(4, 50))[torch.arange(300) % 4]
    check(scan, x, torch.tensor(normal(3, 50, seed=1)), 100, metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("scan", SCANS)
def test_rows_that_float32_scores_cannot_tell_apart(scan, metric):
    x = torch.tensor(normal(400, 40)) + 30_000
    check(scan, x, x[100:120], 5, metric)


def test_a_row_is_at_distance_zero_from_itself():
    x = torch.tensor(normal(400, 40)) + 30_000
    scores, rows = topk(x, x, 1, "l2")
    assert rows[:, 0].tolist() == list(range(400)) and not scores.any()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("scale", [1e-30, 1e-22, 1e19, 1e30])
def test_products_beyond_the_range_of_float32(metric, scale):
    x = torch.tensor(normal(220, 9)) * scale
    check(topk, x[:200], x[200:], 5, metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("scan", SCANS)
@given(seed=st.integers(0, 1000), k=st.integers(1, 90))
def test_missing_infinite_and_zero_values(scan, metric, seed, k):
    random = np.random.default_rng(seed)
    x = random.choice([0, 1, -2, np.nan, np.inf, -np.inf], (90, 2), p=[0.4, 0.2, 0.2, 0.1, 0.05, 0.05])
    check(scan, torch.tensor(x).float(), torch.tensor([[0.0, 0], [1, 0], [-1, 4]]), k, metric)


def test_shapes_and_kinds_of_queries(output):
    store, queries = FeatureStore(output), normal(6, 7)
    scores, rows = topk(store, torch.tensor(queries, requires_grad=True), 4)
    assert (scores.dtype, rows.dtype, scores.requires_grad) == (torch.float32, torch.int64, False)
    assert torch.equal(topk(store, queries.reshape(2, 3, 7).astype(np.float64), 4)[1], rows.view(2, 3, 4))
    assert torch.equal(topk(store, queries[2].tolist(), 4)[1], rows[2])
    assert torch.equal(topk(store, queries[::-1], 4)[1], rows.flip(0))
    assert topk(store, queries[:0], 4)[1].shape == (0, 4)


def test_a_store_with_fewer_than_k_rows_returns_them_all(output):
    scores, rows = topk(FeatureStore(output), np.ones(7, int), 10**12)
    assert sorted(rows.tolist()) == list(range(600))
    assert rows[scores.isnan()].tolist() == rows[-55:].tolist() == list(range(0, 600, 11))
    assert topk(torch.empty(0, 7), np.ones((2, 7)), 3)[0].shape == (2, 0)


@pytest.mark.parametrize("metric", METRICS)
def test_results_are_on_the_stores_device(output, metric):
    scores, rows = topk(FeatureStore(output).to("meta"), normal(2, 7), 3, metric)
    assert scores.is_meta and rows.is_meta and scores.shape == rows.shape == (2, 3) and scores.dtype == torch.float32


@pytest.mark.parametrize(
    ("queries", "k", "metric", "message"),
    [
        (np.ones((7, 2)), 1, "dot", r"\[..., 7\], not torch.float64 of shape \[7, 2\]"),
        (1.0, 1, "dot", "of shape"),
        (["a"] * 7, 1, "dot", "real numbers"),
        (np.ones(7, complex), 1, "dot", "real numbers"),
        ([[0] * 7, [0, 0, np.nan, 0, 0, 0, 0]], 1, "dot", r"queries\[1, 2\] is nan.*fill="),
        ([1e300] * 7, 1, "dot", "inf in float32"),
        (np.ones(7), 0, "dot", "k must be"),
        (np.ones(7), 2.5, "dot", "k must be"),
        (np.ones(7), 1, "L2", "Did you mean 'l2'"),
    ],
)
def test_bad_arguments(output, queries, k, metric, message):
    with pytest.raises(ConfigError, match=message):
        topk(FeatureStore(output), queries, k, metric)
