"""Warnings and advice say what is true, and name only options that are not yet in use."""

import numpy as np
import pytest

from featpack.storage import RowStore
from support.data import normal, vectors, write_shards
from support.jobs import command
from support.operations import featpack


def job(tmp_path, table, *flags, name="out"):
    source = write_shards(tmp_path / f"{name}-in", table)
    return featpack("run", "--input", source, "--output", tmp_path / name, "--workers", 1, *flags)


def test_zero_padding_is_not_blamed_on_far_values(tmp_path):
    x = normal(4000, 8) * (np.arange(4000) % 100 < 22)[:, None]
    assert job(tmp_path, {"v": vectors(x.astype(np.float32))}, "--bits", 4)["warnings"] == []


@pytest.mark.parametrize("flags", [["--log-scale", "a"], ["--scheme", "means"], ["--goal", "model"]], ids=str)
def test_no_warning_advises_an_option_that_was_given(tmp_path, flags):
    rng = np.random.default_rng(0)
    fitted = np.where(rng.random(3000) < 0.05, 1e30, rng.normal(1000, 1, 3000))
    warnings = job(tmp_path, {"a": fitted}, "--bits", 4, *flags)["warnings"]
    later = {"a": np.r_[fitted[fitted < 1e30], 1e38]}
    warnings += job(tmp_path, later, "--fit", tmp_path / "out", name="later")["warnings"]
    assert any("Outliers" in warning for warning in warnings)
    assert not any(" ".join(flags).removesuffix(" a") in warning for warning in warnings)


def test_remedies_suit_the_jobs_options(tmp_path):
    x = np.abs(normal(1000, 40))
    x[0] = 1e9
    table = {"v": vectors(x)}
    (warning,) = job(tmp_path, table, "--goal", "model", "--scheme", "means", "--bits", 2)["warnings"]
    assert warning.endswith("use --log-scale or --raw.")
    (warning,) = job(tmp_path, table, "--fit", tmp_path / "out", name="reused")["warnings"]
    assert "make a new fit with" in warning
    (warning,) = job(tmp_path, table, "--scheme", "pca", "--bits", 2, name="pca")["warnings"]
    assert "--goal model (without --scheme)" in warning


def test_only_values_that_decode_as_zeros_do_are_lost(tmp_path):
    people = np.ceil(np.random.default_rng(0).lognormal(7, 0.7, 3000))
    table = {"people": people, "spend": np.where(np.arange(3000) % 3, 0, people)}
    result, decoded = job(tmp_path, table, "--bits", 2), RowStore(tmp_path / "out").decode(slice(None))
    lost = [np.mean(decoded[values != 0, j] == 0) for j, values in enumerate(table.values())]
    assert lost[0] == 0 < lost[1]
    assert [feature["lost_share"] for feature in result["features"]] == pytest.approx(lost)


def test_clip_recommends_the_model_goal_only_where_it_keeps_much_more(tmp_path, capsys):
    rng = np.random.default_rng(0)
    bell = {"a": rng.normal(size=3000), "b": rng.random(3000), "flag": 1.0 * (rng.random(3000) < 0.1)}
    assert job(tmp_path, bell, "--bits", 4, name="bell")["advice"] == []
    table = bell | {"votes": rng.lognormal(0, 2, 3000)}
    (advice,) = job(tmp_path, table, "--bits", 4, "--scheme", "clip")["advice"]
    assert "values in votes." in advice and "add --goal model and leave out --scheme" in advice
    assert advice in command(capsys, "inspect", tmp_path / "out").out
    assert job(tmp_path, table, "--bits", 4, "--goal", "model", name="goal")["advice"] == []


@pytest.mark.parametrize(
    ("words", "holds_rows"),
    [(["run", "--scheme", "pca"], True), (["run", "--goal", "model"], False), (["plan", "--no-probe"], True)],
)
def test_saved_input_rows_are_announced(tmp_path, capsys, words, holds_rows):
    source = write_shards(tmp_path / "in", dict(zip("ab", normal(50, 2).T, strict=True)))
    printed = command(capsys, *words, "--input", source, "--output", tmp_path / "out", "--workers", 1).out
    assert ("statistics hold 50 exact input rows" in printed) == holds_rows
