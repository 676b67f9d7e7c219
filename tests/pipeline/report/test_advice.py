"""The page's advice, followed to the letter."""

import html
import re
import shlex

import numpy as np
import pytest
import yaml

from featpack.pipeline import Config, run
from featpack.pipeline.cli import run_command
from featpack.storage import Output
from support.data import normal, shared, vectors, write_shards
from support.report import charts, clustered, packed, prose, report, words


def skewed(rows=2000, seed=0):
    """Skewed columns that share one factor, and a flag."""
    x = np.exp(0.7 * normal(rows, 1, seed=seed) + 0.2 * normal(rows, 7, seed=seed + 1))
    return {f"f{j}": x[:, j] for j in range(7)} | {"flag": (np.arange(rows) % 3 == 0).astype("f4")}


def listed(page, kind):
    return [html.unescape(text) for text in re.findall(rf'<code class="{kind}">(.*?)</code>', page.read_text())]


def pack(source, output, flags):
    words = shlex.split(" ".join(flags))
    assert run_command(["run", "--input", str(source), "--output", str(output), "--workers", "1", *words]) == 0
    return output


def followed(page, flags):
    """The flags, changed as the page says. Each that it removes must be among them."""
    assert set(listed(page, "remove")) <= set(flags)
    return [flag for flag in flags if flag not in listed(page, "remove")] + listed(page, "add")


def assert_promise_kept(page, output):
    """Returns the new output's error on new rows."""
    promise = r"an error of (\S+)( or less)? on new rows in (\d+) bytes a row, against (\S+) in (\d+) now"
    error, or_less, size, present_error, present_size = re.search(promise, prose(page)).groups()
    actual = charts(report(output))[0]["current"]
    assert actual["bytes"] <= int(size) <= int(present_size)
    assert actual["held_out_error"] <= min(1.05 * float(error), float(present_error))
    assert or_less or actual["held_out_error"] >= 0.95 * float(error)
    return actual["held_out_error"]


@pytest.mark.parametrize(
    "flags",
    [
        ["--bits 2"],
        ["--bits 4", "--range minmax"],
        ["--scheme clip", "--bits 4", "--percentiles 1,99", "--raw f0"],
        ["--bits 4", "--range=-5,20", "--log-scale f1"],
        ["--scheme pca", "--bytes-per-row 3"],
        ["--scheme pca", "--target-error 0.05"],
        ["--scheme means", "--bits 3"],
        ["--scheme int4"],
        ["--scheme gigl", "--bits 2"],
    ],
    ids=" ".join,
)
def test_advice_runs_and_gives_what_it_promises(tmp_path, flags):
    source = write_shards(tmp_path / "in", skewed())
    page = report(pack(source, tmp_path / "a", flags))
    assert_promise_kept(page, pack(source, tmp_path / "b", advised := followed(page, flags)))
    assert all(flag in advised for flag in flags if flag.startswith(("--raw", "--log-scale")))


@pytest.mark.parametrize("flags", [["--bits 2"], ["--scheme pca", "--bits 2"]], ids=" ".join)
def test_advice_is_as_good_as_a_byte_budget_and_then_ends(tmp_path, flags):
    source = write_shards(tmp_path / "in", skewed())
    page = report(pack(source, tmp_path / "a", flags))
    error = assert_promise_kept(page, pack(source, tmp_path / "b", followed(page, flags)))
    budgeted = pack(source, tmp_path / "c", ["--bytes-per-row 2"])
    assert error <= Output(budgeted).table().read_quality().held_out_nmse * 1.001
    assert "should give" not in prose(report(budgeted))


@pytest.mark.parametrize("flags", [["--bits 2"], ["--bits 4", "--log-scale population,total_rooms"]], ids=" ".join)
def test_advice_on_the_housing_data(tmp_path, flags):
    source, flags = shared("data/housing/data.parquet"), ["--id id", "--label label", *flags]
    page = report(pack(source, tmp_path / "a", flags))
    assert_promise_kept(page, pack(source, tmp_path / "b", followed(page, flags)))


def test_an_exact_table_is_advised_the_fewest_bytes_that_keep_it_exact(tmp_path):
    source = write_shards(tmp_path / "in", {"x": vectors((normal(200, 32) > 0) * (np.arange(32) < 24).astype("f4"))})
    page = report(pack(source, tmp_path / "a", []))
    assert listed(page, "add") == ["--scheme means", "--bytes-per-row 3"]
    assert assert_promise_kept(page, pack(source, tmp_path / "b", followed(page, []))) == 0


def test_a_codebook_that_memorizes_few_rows_is_not_advised(tmp_path):
    page = report(packed(tmp_path, {"x": vectors(normal(120, 8))}))
    assert min(point["held_out_error"] for point in charts(page)[0]["curve"]) == 0
    assert "should give" not in prose(page) and "With so few rows" in prose(page)


def test_advice_compares_errors_on_new_rows(tmp_path):
    source = write_shards(tmp_path / "in", {"x": vectors(clustered(100, 64))})
    page = report(pack(source, tmp_path / "a", flags := ["--scheme pca", "--bits 2"]))
    current = charts(page)[0]["current"]
    assert current["error"] < 0.9 * current["held_out_error"]
    assert f"against {current['held_out_error']:.3g} in" in prose(page)
    assert_promise_kept(page, pack(source, tmp_path / "b", followed(page, flags)))


def test_advice_for_a_reused_fit_starts_from_the_command_that_made_it(tmp_path):
    flags = ["--bits 4", "--range minmax", "--raw f0"]
    fit = pack(write_shards(tmp_path / "old", skewed()), tmp_path / "fit", flags)
    source = write_shards(tmp_path / "new", {name: 3 * values for name, values in skewed(seed=4).items()})
    page = report(pack(source, tmp_path / "a", [f"--fit {fit}"]))
    assert "Take the command that made the fit, without any --fit" in prose(page)
    assert_promise_kept(page, pack(source, tmp_path / "b", followed(page, flags)))


def test_advice_for_one_of_several_tables_overrides_what_they_share(tmp_path):
    source = str(write_shards(tmp_path / "in", skewed()))
    tables = {"items": {"input": source, "bits": 4}, "flags": {"input": source, "features": ["flag"], "bits": 1}}
    shared = {"scheme": "clip", "range": "minmax", "workers": 1}
    run(Config(tables=tables, output=tmp_path / "a", **shared))
    page = report(tmp_path / "a")
    assert "under tables.items" in prose(page)
    for key in yaml.safe_load("\n".join(listed(page, "remove"))):
        del tables["items"][key]
    tables["items"] |= yaml.safe_load("\n".join(listed(page, "add")))
    run(Config(tables=tables, output=tmp_path / "b", **shared))
    assert_promise_kept(page, tmp_path / "b")


def test_advice_does_not_widen_sparse_features(tmp_path):
    source = write_shards(tmp_path / "in", skewed() | words(2000))
    page = report(pack(source, tmp_path / "a", flags := ["--bits 4", "--sparse words"]))
    output = pack(source, tmp_path / "b", followed(page, flags))
    assert_promise_kept(page, output)
    assert Output(output).table().fit().sparse[0].bits == 4


def test_a_fit_for_a_model_is_not_sent_back_to_squared_error(tmp_path):
    random = np.random.default_rng(0)
    table = {f"f{j}": random.lognormal(0, 1.2, 3000) for j in range(4)}
    clip = Output(packed(tmp_path / "clip", table, bits=4)).table().read_quality()
    text = prose(report(tmp_path / "clip" / "out"))
    assert "--goal model" in clip.advice[0] and clip.advice[0].split("--")[0] in text
    assert text.index("--goal model") < text.index("If squared error is all that matters")
    output = packed(tmp_path / "model", table, goal="model", bits=4)
    means = Output(packed(tmp_path / "means", table, scheme="means", bits=4)).table().read_quality()
    assert means.nmse < 0.8 * Output(output).table().read_quality().nmse
    assert "should give" not in prose(report(output))
