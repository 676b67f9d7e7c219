import numpy as np
import pytest
from scipy import stats

from featpack.quantization.statistics.features import FeatureCollector
from featpack.quantization.statistics.marginals import Marginals

ROWS = 50_000
RANDOM = np.random.default_rng(0)
COLUMNS = {
    "normal": RANDOM.standard_normal(ROWS),
    "far from zero": 1e6 + RANDOM.standard_normal(ROWS),
    "tiny": 1e-30 * RANDOM.random(ROWS),
    "huge": 1e38 * RANDOM.uniform(-1, 1, ROWS),
    "log-normal": RANDOM.lognormal(0, 2, ROWS),
    "cauchy": RANDOM.standard_cauchy(ROWS),
    "two modes": RANDOM.standard_normal(ROWS) + 100 * (RANDOM.random(ROWS) < 0.3),
    "mostly zero": RANDOM.exponential(1, ROWS) * (RANDOM.random(ROWS) < 0.2),
    "counts": RANDOM.poisson(3, ROWS),
    "flag": RANDOM.random(ROWS) < 0.1,
}


def statistics(x):
    collector = FeatureCollector(0, x.shape[1])
    collector.add(np.ascontiguousarray(x, np.float32))
    return collector.result()


@pytest.mark.parametrize("name", COLUMNS)
def test_the_curve_gives_each_value_the_normal_score_of_its_mid_rank(name):
    x = COLUMNS[name].astype(np.float32)
    marginals = Marginals.of(statistics(x[:, None]))
    errors = np.interp(x, marginals.knots[0], marginals.scores[0]) - stats.norm.ppf((stats.rankdata(x) - 0.5) / ROWS)
    assert np.sqrt(np.mean(errors**2)) < 0.02 and np.quantile(np.abs(errors), 0.99) < 0.06
    assert marginals.deviations[0] == pytest.approx(x.astype(np.float64).std(), rel=1e-3, abs=0)


def test_any_grouping_of_the_rows_gives_the_same_bits():
    x = np.stack(list(COLUMNS.values()), axis=1)
    whole, merged = Marginals.of(statistics(x)), Marginals.of(statistics(x[:776:-1]).merge(statistics(x[:777])))
    for name, array in whole.to_plain().items():
        assert array.tobytes() == getattr(merged, name).tobytes()


def test_a_feature_with_one_value_or_none_has_no_spread_and_scores_zero():
    marginals = Marginals.of(statistics(np.array([[0.1, np.nan, np.inf], [0.1, np.nan, 7]])))
    assert not marginals.deviations.any() and not marginals.scores.any()
