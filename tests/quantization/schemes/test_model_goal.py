"""`--goal model` keeps each scalar feature's values and order, and treats vectors as `auto` does."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from featpack.quantization import BadValueError, ConfigError, FitOptions, fit
from featpack.quantization.base.layout import Column, Layout
from featpack.quantization.fitting import fit_statistics, new_collector
from support.data import normal, same_bits

ROWS = 6000


def clicks(rows=ROWS, seed=0):
    rng = np.random.default_rng(seed)
    columns = {
        "count": np.floor(rng.pareto(0.7, rows)),
        "spend": rng.lognormal(0, 3, rows) * (rng.random(rows) < 0.8),
        "change": rng.standard_t(2, rows) * (rng.random(rows) < 0.9),
        "age": np.where(rng.random(rows) < 0.002, -999, rng.normal(40, 12, rows)),
        "score": np.where(rng.random(rows) < 0.3, -999, rng.normal(0, 1, rows)),
        "flag": rng.random(rows) < 0.001,
        "grade": rng.choice([1, 2, 5, 10, 50], rows, p=[0.9, 0.05, 0.04, 0.009, 0.001]),
        "gappy": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(0, 1, rows)),
    }
    return pd.DataFrame(columns).astype(np.float32)


def round_trip(frame, **options):
    codec = fit(frame, goal="model", **options)
    return codec, pd.DataFrame(codec.decode(codec.encode(frame)), columns=frame.columns)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_flags_categories_zeros_and_sentinels_stay_exact(bits):
    frame = clicks()
    codec, decoded = round_trip(frame, bits=bits)
    assert codec.bytes_per_row <= bits and codec.mask is None
    assert decoded[["flag", "grade"]].equals(frame[["flag", "grade"]])
    assert decoded.isna().equals(frame.isna())
    for name in "count", "spend", "change":
        assert (decoded[name][frame[name] == 0] == 0).all()
    if bits >= 3:
        for name, value in {"count": 0, "spend": 0, "change": 0, "age": -999, "score": -999}.items():
            assert (decoded[name] == value).equals(frame[name] == value)


@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.parametrize(
    ("sentinel", "share", "stray"),
    [(-999, 0.02, 5), (-1, 0.001, 5), (-999, 0.001, -1200), (2e6, 0.01, 5), (9e6, 0.001, 5)],
)
def test_a_sentinel_keeps_its_own_code_beside_widely_spread_values(sentinel, share, stray, bits):
    x = np.random.default_rng(0).lognormal(10, 1, 20_000).astype(np.float32)
    x[: round(share * len(x))], x[-1] = sentinel, stray
    _, decoded = round_trip(pd.DataFrame({"income": x}), columns={"income": {"bits": bits}})
    assert np.array_equal(decoded["income"] == sentinel, x == sentinel)


def test_order_survives_where_least_squares_erases_it():
    frame = clicks()
    _, decoded = round_trip(frame, bits=4)
    means = fit(frame, "means", 4, names=list(frame))
    by_means = pd.DataFrame(means.decode(means.encode(frame)), columns=frame.columns)
    for name in frame:
        assert decoded[name][frame[name].sort_values().index].dropna().is_monotonic_increasing
        assert frame[name].rank().corr(decoded[name].rank()) > 0.98
    assert frame["spend"].rank().corr(by_means["spend"].rank()) < 0.6
    assert decoded["count"][frame["count"] < 3].equals(frame["count"][frame["count"] < 3])
    assert decoded["count"].max() > frame["count"].quantile(0.999)


def test_outliers_do_not_disturb_the_other_values():
    x = normal(ROWS, 1)
    x[:3, 0] = 1e30, 1e20, -1e10
    _, decoded = round_trip(pd.DataFrame({"a": x[:, 0]}), bits=8)
    assert np.abs(decoded["a"][3:] - x[3:, 0]).max() < 0.3
    np.testing.assert_allclose(decoded["a"][:3], x[:3, 0], rtol=1e-6)


def test_a_missing_value_takes_one_code():
    frame = clicks()[["gappy", "spend"]]
    codec, _ = round_trip(frame, columns={"*": {"bits": 4}})
    gappy, spend = codec.levels()
    assert codec.bytes_per_row == 1
    assert np.isnan(gappy).tolist() == [False] * 15 + [True] and not np.isnan(spend).any()
    with pytest.raises(BadValueError, match="--nullable"):
        codec.encode([[1, np.nan]])
    nullable = fit(frame, goal="model", bits=4, nullable=["spend"])
    negative_nan = np.array([0xFFC00001], np.uint32).view(np.float32)[0]
    decoded = nullable.decode(nullable.encode(np.array([[np.inf, negative_nan]], np.float32)))
    assert decoded[0, 0] == np.nanmax(nullable.levels()[0]) and np.isnan(decoded[0, 1])


def test_filled_values_need_no_code():
    _, decoded = round_trip(frame := clicks(), bits=4, fill=-50)
    assert (decoded["gappy"] == -50).equals(frame["gappy"].isna())


def test_too_few_bits_for_the_missing_codes_are_refused():
    x = normal(100, 9)
    x[0] = np.nan
    names = list("abcdefghi")
    with pytest.raises(ConfigError, match=r"needs a bit to mark its missing values.*--fill"):
        fit(x, goal="model", bytes_per_row=1, names=names)
    assert fit(x, goal="model", bytes_per_row=2, names=names).bytes_per_row == 2


def test_categories_do_not_starve_the_other_features():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({f"c{j}": rng.integers(8, size=500) for j in range(10)} | {"x": rng.random(500)})
    codec, _ = round_trip(frame.astype(np.float32), bits=2)
    assert min(len(levels) for levels in codec.levels()) >= 2


@pytest.mark.parametrize(
    "options", [{"scheme": "clip"}, {"scheme": "pca"}, {"target_error": 0.01}, {"range": "minmax"}]
)
def test_options_that_contradict_the_goal_are_refused(options):
    with pytest.raises(ConfigError, match=r"--goal|--range"):
        fit(normal(50, 4), goal="model", **options)


def test_the_fit_is_the_same_under_any_sharding_and_from_plain_statistics():
    frame = clicks()
    x, layout = frame.to_numpy(), Layout(tuple(map(Column, frame)))
    options, parts = FitOptions(goal="model", bits=3), []
    for rows in np.array_split(np.random.default_rng(1).permutation(x), 3):
        (collector := new_collector(layout, FitOptions())).add(np.ascontiguousarray(rows))
        parts.append(collector.result())
    merged = parts[2].merge(parts[0]).merge(parts[1])
    assert fit_statistics(merged, layout, options).fit_id == fit(frame, goal="model", bits=3).fit_id
    assert "sample" not in new_collector(layout, options).result().parts


def test_a_table_saved_as_one_matrix_is_treated_as_its_columns():
    frame = clicks()
    codec = fit(frame.to_numpy(), goal="model", bits=4)
    assert same_bits(codec.decode(codec.encode(frame.to_numpy())), round_trip(frame, bits=4)[1].to_numpy())


@pytest.mark.parametrize("width", [16, 48])
def test_a_vector_is_treated_as_auto_treats_it(width):
    x = normal(600, 4) @ normal(4, width, seed=1) + 0.1 * normal(600, width, seed=2)
    x[::3] = 0
    codec = fit(x, goal="model", bits=2, effort=1)
    assert codec.segments[0].form == "rotated" and codec.fit_id == fit(x, "auto", 2, effort=1).fit_id
    assert fit(x, "means", 2, goal="model").segments[0].form == "table"
    assert fit(x, goal="model", bits=2, columns={"x": {"one_scale": False}}).segments[0].form == "table"


def test_statistics_without_a_row_sample_serve_a_vector():
    layout = Layout((Column("v", 8, vector=True),))
    (collector := new_collector(layout, FitOptions())).add(normal(300, 8))
    assert fit_statistics(collector.result(), layout, FitOptions(goal="model", bits=2)).bytes_per_row == 2


@given(arrays(np.float32, st.tuples(st.integers(1, 40), st.just(3)), elements=st.floats(width=32)), st.integers(1, 8))
def test_any_floats_keep_their_order_and_their_missing_marks(x, bits):
    codec = fit(x, goal="model", bits=bits, names=["a", "b", "c"])
    packed = codec.encode(x)
    decoded = codec.decode(packed)
    assert np.array_equal(packed, codec.reference_encode(x)) and same_bits(decoded, codec.reference_decode(packed))
    assert np.array_equal(np.isnan(decoded), np.isnan(x)) and not np.isinf(decoded).any()
    in_order = np.take_along_axis(decoded, np.argsort(x, axis=0), axis=0)
    assert not (in_order[1:] < in_order[:-1]).any()
