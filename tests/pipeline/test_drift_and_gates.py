"""Drift is judged from distributions, and gates by feature, on the scale of the fit."""

import json
import shutil

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from featpack.storage import Output, RowStore, load_fit
from support.data import ROOT, normal, vectors, write_shards
from support.operations import featpack
from support.quality import embedding


def job(tmp_path, name, table, *flags, verb="run", status=0):
    source = write_shards(tmp_path / f"{name}-in", table)
    return featpack(verb, "--input", source, "--output", tmp_path / name, "--workers", 1, *flags, status=status)


def columns(seed, rows=3000):
    rng = np.random.default_rng(seed)
    base = rng.normal(size=rows)
    return {
        "a": base + rng.normal(0, 0.3, rows),
        "b": 100 + base,
        "count": np.floor(rng.pareto(0.8, rows)),
        "rare": rng.lognormal(size=rows) * (rng.random(rows) < 0.06),
        "flag": 1.0 * (rng.random(rows) < 0.02),
        "capped": np.where(rng.random(rows) < 0.4, 0.3, rng.normal(size=rows)),
        "constant": np.full(rows, 2.5),
    }


@pytest.mark.parametrize("flags", [["--bits", 4], ["--scheme", "pca", "--bits", 4], ["--goal", "model"]], ids=str)
def test_only_the_changed_features_drift(tmp_path, flags):
    fitted = job(tmp_path, "fit", columns(0), *flags)
    same = job(tmp_path, "same", columns(1, 8000), "--fit", tmp_path / "fit")
    assert same["drifted"] == [] and not any("fit again" in warning for warning in same["warnings"])
    assert same["held_out_nmse"] == pytest.approx(fitted["held_out_nmse"], rel=0.01)
    assert job(tmp_path, "few", columns(2, 12), "--fit", tmp_path / "same")["drifted"] == []
    new = columns(3)
    changes = {"a": new["a"] / 10, "rare": new["rare"] / 10, "flag": 1.0 * (new["b"] > 101.4)}
    changes["constant"] = new["constant"] - 1
    changed = job(tmp_path, "changed", new | changes, "--fit", tmp_path / "same")
    assert changed["drifted"] == list(changes)
    assert any("differs from that of the fit's rows in a, rare, flag" in warning for warning in changed["warnings"])
    assert changed["features"][0]["drift"] == pytest.approx(0.4, abs=0.05)  # That of N(0, 1) and N(0, 0.1).


def test_new_rows_under_centroids_are_judged_against_held_out_rows(tmp_path):
    x = embedding(6000, 48, clusters=400)
    fitted = job(tmp_path, "fit", {"x": vectors(x[:3000])}, "--bytes-per-row", 6)
    same = job(tmp_path, "same", {"x": vectors(x[3000:])}, "--fit", tmp_path / "fit")
    assert same["nmse"] > 1.5 * fitted["nmse"]
    assert same["held_out_nmse"] == pytest.approx(fitted["held_out_nmse"], rel=0.1)
    assert same["nmse"] == pytest.approx(fitted["held_out_nmse"], rel=0.3)
    assert (same["drifted"], same["warnings"]) == ([], [])
    unrelated = np.random.default_rng(0).permuted(x[3000:], axis=0)  # Each dimension keeps its distribution.
    worse = job(tmp_path, "worse", {"x": vectors(unrelated)}, "--fit", tmp_path / "fit")
    assert worse["drifted"] == [] and "on new rows like those of the fit" in worse["warnings"][0]


def test_a_rare_feature_that_dies_has_drifted(tmp_path):
    job(tmp_path, "fit", {"flag": 1.0 * (np.arange(20_000) % 200 == 0)})
    assert job(tmp_path, "dead", {"flag": np.zeros(20_000)}, "--fit", tmp_path / "fit")["drifted"] == ["flag"]
    assert job(tmp_path, "few", {"flag": np.zeros(200)}, "--fit", tmp_path / "fit")["drifted"] == []


def test_the_values_of_a_sparse_feature_drift(tmp_path):
    def table(values):
        return {"s_indices": [[row % 7] for row in range(len(values))], "s_values": vectors(values)}

    job(tmp_path, "fit", table(normal(900, 1)), "--sparse", "s")
    assert job(tmp_path, "same", table(normal(900, 1, seed=1)), "--fit", tmp_path / "fit")["drifted"] == []
    assert job(tmp_path, "small", table(normal(900, 1, seed=1) / 10), "--fit", tmp_path / "fit")["drifted"] == ["s"]


def test_a_timestamp_is_named_with_its_cure(tmp_path):
    def day(number):
        return {"time": 1.7e9 + 86_400 * (number + np.linspace(0.01, 0.99, 500)), "a": normal(500, 1, number)[:, 0]}

    (advice,) = job(tmp_path, "fit", day(0))["advice"]
    assert "time look like Unix times" in advice and "--raw" in advice
    later = job(tmp_path, "later", day(1), "--fit", tmp_path / "fit")
    assert len(np.unique(RowStore(tmp_path / "later").decode(slice(None))[:, 0])) == 1
    (warning,) = [warning for warning in later["warnings"] if "one value" in warning]
    assert "time (100%)" in warning and "grows with time" in warning and "--raw" in warning
    assert not any("far ones" in warning or "more bits" in warning for warning in later["warnings"])
    assert job(tmp_path, "raw", day(0), "--raw", "time")["advice"] == []


@pytest.mark.parametrize("verb", ["run", "fit"])
def test_a_scaled_feature_is_judged_on_its_scale(tmp_path, verb):
    table = {"count": np.floor(np.random.default_rng(0).pareto(0.8, 20_000))}
    flags = ["--bits", 4, "--max-error", 0.05]
    assert "exceeded by count (" in job(tmp_path, "plain", table, *flags, verb=verb, status=4)["message"]
    for scale, option in {"log": ["--log-scale", "count"], "rank": ["--goal", "model"]}.items():
        result = job(tmp_path, scale, table, *flags, *option, verb=verb)
        assert result["features"][0]["scale"] == scale and result["scaled_nmse"] < 0.05
    assert Output(tmp_path / "log").table().quality()["nmse"] > 0.05
    strict = ["--bits", 4, "--max-error", 1e-4, "--log-scale", "count"]
    assert "on its log scale" in job(tmp_path, "strict", table, *strict, verb=verb, status=4)["message"]


def test_the_scaled_error_is_that_of_the_decoded_rows(tmp_path):
    first, second = (np.floor(np.random.default_rng(seed).pareto(0.8, 5000)) for seed in (0, 1))
    job(tmp_path, "fit", {"count": first}, "--bits", 4, "--log-scale", "count")
    result = job(tmp_path, "out", {"count": 3 * second}, "--fit", tmp_path / "fit")
    decoded = RowStore(tmp_path / "out").decode(slice(None))[:, 0]
    expected = np.mean((np.log1p(decoded) - np.log1p(3 * second)) ** 2) / np.log1p(first).var()
    assert result["features"][0]["scaled_nmse"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("limits", "failing"),
    [
        ("0.01", ["a", "v[0]", "v[1]"]),
        ("0.01,a=off", ["v[0]", "v[1]"]),
        ("v[1]=0.01, v=none, 0.01, a=0.9", ["v[1]"]),
        ("a=0.01", ["a"]),
        ("0.01,a=1,v*=off", []),
    ],
)
def test_gates_take_limits_and_exemptions_by_feature(tmp_path, limits, failing):
    table = {"a": normal(200, 1)[:, 0], "flag": np.arange(200) % 2 * 1.0, "v": vectors(normal(200, 2))}
    result = job(tmp_path, "out", table, "--bits", 1, "--max-error", limits, status=4 if failing else 0)
    assert [name for name in ("a", "flag", "v[0]", "v[1]") if f" {name} (" in result.get("message", "")] == failing


def test_a_config_file_gives_limits_as_a_mapping(tmp_path):
    (tmp_path / "gates.yaml").write_text("bits: 2\nmax_clipped: {'*': 0, a: off}\n")
    message = job(tmp_path, "out", dict(zip("ab", normal(200, 2).T, strict=True)), tmp_path / "gates.yaml", status=4)
    assert "--max-clipped 0 is exceeded by b (" in message["message"] and " a (" not in message["message"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-error", "0.1,prise=1"], "there is no feature 'prise'. Did you mean 'price'?"),
        (["--max-error", "price=high"], "max_error.price: Input should be a valid number"),
        (["--max-error", "price=1,price=2"], "two limits"),
        (["--max-clipped", "price=2"], "less than or equal to 1"),
        (["--max-error", "-1"], "greater than or equal to 0"),
    ],
)
def test_a_bad_limit_is_refused_before_the_job(tmp_path, flags, cause):
    assert cause in job(tmp_path, "out", {"price": [1.0, 2]}, *flags, status=2)["message"]
    assert not (tmp_path / "out").exists()


def test_appends_to_a_first_release_output_find_drift(tmp_path):
    fixture = ROOT / "tests/fixtures/format-1"
    old, table = shutil.copytree(fixture / "output", tmp_path / "old"), pq.read_table(fixture / "input.parquet")
    fit_id = load_fit(old, "clip").fit_id
    for shift, drifted in {0: [], 100: ["a"]}.items():
        shifted = table.set_column(table.column_names.index("a"), "a", pc.add(table["a"], shift)).slice(1)
        tables = json.dumps({"clip": {"input": str(write_shards(tmp_path / f"in-{shift}", shifted))}})
        result = featpack("run", "--tables", tables, "--output", old, "--append", "--workers", 1)["tables"]["clip"]
        assert (result["drifted"], result["fit_id"]) == (drifted, fit_id)
