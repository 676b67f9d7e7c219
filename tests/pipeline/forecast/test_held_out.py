from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from featpack.pipeline import Config, run_fit
from featpack.pipeline.forecast import sampling
from featpack.pipeline.forecast.forecaster import Forecast, Forecaster
from featpack.pipeline.forecast.held_out import measure, split
from featpack.pipeline.forecast.recall import NeighborSearch
from featpack.pipeline.forecast.sampling import Sample, read_sample, spread_pieces
from featpack.quantization.base.options import FitOptions
from featpack.storage import Output
from featpack.storage.sources import Piece
from support.data import vectors
from support.report import packed


def test_the_sample_is_bounded_seeded_and_spread_over_sorted_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_ROWS", 500)
    rows = np.arange(50_000)
    output = packed(tmp_path, {"x": rows.astype("f4"), "label": (rows // 10_000).astype(str)}, run_fit)
    table, fit = Config(input=tmp_path / "in", label="label").table_configs()["default"], Output(output).table().fit()
    sample = read_sample(table, fit, None)
    classes = sample.x[:, 0].astype(int) // 10_000
    assert len(np.unique(sample.x)) == 500 and sample.labels.to_pylist() == classes.astype(str).tolist()
    assert all(np.bincount(half, minlength=5).min() > 30 for half in np.split(classes, 2))
    assert np.array_equal(read_sample(table, fit, None).x, sample.x)


def test_a_large_input_is_read_in_a_few_places_across_it():
    pieces = [Piece(None, start, start + 1, 2**27, 1) for start in range(3200)]
    starts = [piece.start for piece in spread_pieces(pieces, np.random.default_rng(0))]
    assert [start // 100 for start in starts] == list(range(32))
    assert len({start % 100 for start in starts}) > 10  # A fixed stride could follow the input's own period.


def test_a_features_only_missing_value_is_a_training_row():
    x = np.arange(60, dtype="f4").reshape(30, 2)
    x[29, 1] = np.nan
    sample, train_rows = split(Sample(x))
    assert train_rows == 21 and not np.isnan(sample.x[train_rows:]).any()
    assert sorted(sample.x[:, 0]) == x[:, 0].tolist()


def test_recall_matches_a_plain_search():
    random = np.random.default_rng(0)
    x = random.normal(size=(150, 6)).astype("f4")
    decoded, hits = x.round(), 0
    decoded += random.normal(0, 0.01, x.shape).astype("f4")
    for row, query in enumerate(x):
        true, found = (
            [j for j in np.argsort(-(base @ query) / np.linalg.norm(base, axis=1)) if j != row][:10]
            for base in (x, decoded)
        )
        hits += len(set(true) & set(found))
    assert hits < 1400 and NeighborSearch(x).recall(decoded) == pytest.approx(hits / 1500)


def test_ties_zeros_and_missing_vectors_cost_no_recall():
    random = np.random.default_rng(0)
    x = (random.random((300, 6)) < 0.3).astype("f4")
    x[:5] = np.nan
    assert NeighborSearch(x).recall(x + random.normal(0, 1e-5, x.shape).astype("f4")) == 1
    assert not NeighborSearch(x[:50]).usable


def test_the_codec_has_not_seen_the_scored_rows(tmp_path):
    """Only the held-out rows vary in the last 8 dimensions, so only a codec that has seen them can keep those."""
    x = np.random.default_rng(0).normal(size=(600, 10)).astype("f4")
    x[:400, 2:] = 0
    table = Output(packed(tmp_path, {"emb": vectors(x)}, run_fit)).table()
    forecaster, forecast = Forecaster(table.statistics(), table.fit(), FitOptions()), Forecast({"bits": 8}, 10, 0)
    with ThreadPoolExecutor(1) as pool:
        assert measure([forecast], forecaster, Sample(x), None, pool).searched_rows == {"emb": 200}
    codec = forecaster.codec(forecast.setting)
    assert NeighborSearch(x[400:]).recall(codec.decode(codec.encode(x[400:]))) > 0.95
    assert forecast.recall["emb"] < 0.5
