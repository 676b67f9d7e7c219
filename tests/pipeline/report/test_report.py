import re
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from featpack.pipeline import Config, run, run_fit
from featpack.pipeline.cli import run_command
from featpack.pipeline.report.backfill import backfilled
from featpack.storage import Output, RowStore, load_fit
from support.data import normal, vectors, write_shards
from support.report import by_name, charts, clustered, graph, packed, prose, report, shop, words


def test_the_figures_are_those_of_the_decoded_rows(tmp_path):
    table = shop()
    output = packed(tmp_path, table, id="id", label="label", bits=2)
    page, decoded = report(output), RowStore(output).decode(slice(None)).astype(np.float64)
    rows = by_name(page)
    for j, name in enumerate(["price", "age", "flag", "score"]):
        x, got, histogram = table[name], decoded[:, j], rows[name]["histogram"]
        assert rows[name]["nmse"] == pytest.approx(np.nanmean((x - got) ** 2) / np.nanvar(x), rel=1e-3)
        assert rows[name]["codes"] == len(np.unique(got[~np.isnan(got)]))
        assert rows[name]["missing_share"] == np.isnan(x).mean()
        low, high = histogram["range"]
        assert rows[name]["clipped_share"] == pytest.approx(((x < low) | (x > high)).sum() / np.isfinite(x).sum(), 1e-3)
        span = histogram["start"], histogram["stop"]
        np.testing.assert_allclose(histogram["counts"], np.histogram(x, len(histogram["counts"]), span)[0], atol=3)
        assert sum(histogram["counts"]) + histogram["beyond"] == np.isfinite(x).sum()
    span = rows["score"]["histogram"]["start"], rows["score"]["histogram"]["stop"]
    drawn = np.interp(rows["score"]["histogram"]["levels"], [0, 1000], span)
    np.testing.assert_allclose(drawn, np.unique(decoded[:, 3]), atol=0.01)

    x, got = np.stack(table["emb"].to_numpy(zero_copy_only=False)), decoded[:, 4:]
    cosine = np.mean(1 - (x * got).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(got, axis=1))
    assert f"Cosine error {cosine:.3g}" in prose(page)
    codec_bytes = sum(path.stat().st_size for path in output.glob("jobs/*/0/fit-*/fit.*"))
    assert f"96.0 kB → {(8000 + codec_bytes) / 1000:.1f} kB with the codec" in prose(page)


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "pca", "bits": 2},
        {"bytes_per_row": 20, "raw": ["x[0]"]},
        {"scheme": "q4_0"},
        {"scheme": "gigl", "bits": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("job", [run, run_fit])
def test_other_schemes_with_rows_and_without(tmp_path, options, job):
    page = report(packed(tmp_path, {"x": vectors(normal(100, 32))}, job, **options))
    (data,) = charts(page)
    assert len(data["features"]) == 32 and all(sum(row["histogram"]["counts"]) == 100 for row in data["features"])
    assert len(data["curve"]) >= 10
    if job is run_fit and options.get("scheme") == "q4_0":  # A block form's error takes rows, and none were kept.
        assert data["current"]["error"] is None
    else:
        assert 0 < data["current"]["error"] < 0.5
    assert ("errors are predicted" in prose(page)) == (job is run_fit)


def test_drift_and_appended_runs(tmp_path):
    output = packed(tmp_path, shop(), id="id", bits=4, run_name="monday")
    assert "Drift" not in prose(report(output))
    later = write_shards(tmp_path / "later", shop(500, seed=5, price_factor=4))
    run(Config(input=later, output=output, append=True, run_name="tuesday", workers=1))
    page = report(output)
    assert [own["name"] for own in charts(page)[0]["drift"] if own["drifted"]] == ["price"]
    assert "1 of 12 features drifted. price" in prose(page)
    table = Output(output).table()
    (warning,) = (warning for warning in table.read_quality(table.entry.runs[1]).warnings if warning.kind == "drift")
    assert prose(page).count(warning.message.split(".")[0]) == 1
    assert "monday 2,000" in prose(page) and "tuesday 500" in prose(page)


def test_a_sparse_feature_s_drift_is_shown(tmp_path):
    fit = packed(tmp_path / "a", words(), sparse=["words"])
    later = words() | {"words_values": vectors(np.random.default_rng(1).uniform(5, 9, (300, 3)).astype("f4"))}
    page = report(packed(tmp_path / "b", later, sparse=["words"], fit=fit))
    assert "1 of 1 features drifted. words" in prose(page)


def test_each_table_of_a_graph_and_sparse_features(tmp_path):
    tables = graph(tmp_path) | {"texts": {"input": write_shards(tmp_path / "texts", words()), "sparse": ["words"]}}
    run(Config(tables=tables, output=tmp_path / "out", workers=1))
    page = report(tmp_path / "out")
    assert [len(data["features"]) for data in charts(page)] == [12, 0, 0]
    assert "50 edges · from src (nodes) to dst (nodes) · no features" in prose(page)
    assert "words 41 900 8" in prose(page)


def test_awkward_columns_and_their_warnings(tmp_path):
    random, rows = np.random.default_rng(0), 3000
    table = {
        "counts": np.floor(random.lognormal(1, 2, rows)),
        "empty": np.full(rows, np.nan),
        "constant": np.full(rows, 3e38),
        "stray": np.r_[1e30, np.inf, random.normal(size=rows - 2)],
    }
    page = report(packed(tmp_path, table, bits=4))
    found = by_name(page)
    assert found["empty"]["histogram"] is None and found["constant"]["codes"] == 1
    assert found["stray"]["histogram"]["stop"] < 10 and 1 <= found["stray"]["histogram"]["beyond"] <= 6
    assert found["counts"]["lost_share"] > 0.5
    assert all(flag in prose(page) for flag in ("--log-scale", "--drop", "--raw"))


def test_the_error_on_new_rows_stands_beside_that_on_the_fitted_rows(tmp_path):
    output = packed(tmp_path, {"x": vectors(clustered(400))}, bytes_per_row=4)
    new, codec = clustered(4000, seed=1), load_fit(output).codec
    actual = np.mean((codec.decode(codec.encode(new)) - new) ** 2) / new.var(axis=0).mean()
    fitted, held_out = map(
        float, re.search(r"Error (\S+) squared.* new rows (\S+) exp", prose(report(output))).groups()
    )
    assert held_out == pytest.approx(actual, rel=0.25)
    assert fitted < 0.9 * held_out
    assert "Error on new rows" not in prose(report(packed(tmp_path / "clip", {"x": vectors(new)}, bits=4)))


def test_a_scaled_feature_leads_with_its_error_in_that_scale(tmp_path):
    counts = np.floor(np.random.default_rng(0).pareto(0.8, 5000))
    output = packed(tmp_path, {"counts": counts}, bits=4, log_scale=["counts"])
    row, decoded = by_name(page := report(output))["counts"], RowStore(output).decode(slice(None))[:, 0]
    assert row["scale"] == "log" and row["error"] < 0.05
    assert row["nmse"] == pytest.approx(np.mean((decoded - counts) ** 2) / counts.var(), rel=1e-3)
    shown = re.search(r"Error (\S+) in the fitted scale \(log\); plain error (\S+)", prose(page)).groups()
    assert list(map(float, shown)) == pytest.approx([row["error"], row["nmse"]], rel=0.01)
    assert "far above the table's" not in prose(page)


def test_a_code_for_missing_values_counts_as_used_and_is_not_drawn(tmp_path):
    output = packed(tmp_path, shop(), features=["age", "score"], goal="model", bits=3)
    row, decoded = by_name(report(output))["age"], RowStore(output).decode(slice(None))[:, 0]
    assert row["codes"] == len(np.unique(decoded)) == 2 ** row["bits"]
    assert len(row["histogram"]["levels"]) == row["codes"] - 1


def test_an_output_of_the_first_release(tmp_path):
    folder = Path(__file__).parents[2] / "fixtures" / "format-1" / "output"
    page = tmp_path / "page.html"
    assert run_command(["report", str(folder), "--output", str(page)]) == 0
    for table, data in zip(Output(folder).tables(), charts(page), strict=True):
        stored = table.quality()
        assert data["current"]["error"] == stored["nmse"]
        if table.name in ("clip", "means", "int4"):
            assert data["current"]["held_out_error"] == pytest.approx(stored["nmse"], rel=0.1)


def test_an_earlier_release_s_lost_values_are_corrected(tmp_path):
    skewed = np.exp(normal(2000, 1)[:, 0])
    table = Output(packed(tmp_path, {"positive": skewed + 0.01, "zeros": np.floor(skewed)}, bits=2)).table()
    quality = table.read_quality()
    earlier = [feature.model_copy(update={"lost_share": 0.75}) for feature in quality.features]
    corrected = backfilled(quality.model_copy(update={"features": earlier}), table.fit(), table.statistics())
    assert [feature.lost_share for feature in corrected.features] == [0, 0.75]


def test_the_page_has_its_date(tmp_path):
    before = datetime.now(UTC).replace(microsecond=0)
    page = report(packed(tmp_path, shop(50)))
    made = datetime.fromisoformat(re.search(r'<time datetime="(.*?)"', page.read_text())[1])
    assert before <= made <= datetime.now(UTC)
    assert f"Made on {made.date()}" in prose(page)


def test_where_the_page_goes(tmp_path):
    output = packed(tmp_path, shop(50))
    assert run_command(["report", str(output), "--output", str(tmp_path / "new" / "page.html")]) == 0
    assert "50 rows × 12 features" in prose(tmp_path / "new" / "page.html")
    assert run_command(["report", str(output), "--output", str(output / "manifest.json")]) == 2
    assert run_command(["report", str(tmp_path / "in")]) == 3
