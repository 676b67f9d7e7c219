import shutil
import sys

import numpy as np
import pytest
import yaml

from featpack.pipeline import Config, run, run_fit
from featpack.pipeline.cli import run_command
from featpack.storage import Output
from support.data import vectors, write_shards
from support.plans import chosen, plan
from support.report import packed, words


def spending(rows=1500):
    """The label follows the order of a heavy-tailed amount, which least squared error erases. Sorted by label."""
    random = np.random.default_rng(0)
    level = random.normal(size=rows)
    label = level + 0.2 * random.normal(size=rows) > -0.5
    columns = {
        "label": np.where(label, "yes", "no"),
        "amount": np.exp(4 * level.clip(max=2)),
        "age": random.random(rows),
    }
    return {name: values[np.argsort(label)] for name, values in columns.items()} | {"visits": np.arange(rows) % 7}


def lines(result):
    settings = result["tables"]["default"]["settings"]
    return {
        (line["setting"].get("goal", line["setting"]["scheme"]), line["setting"].get("bits")): line for line in settings
    }


def notes(result):
    return " ".join(result["tables"]["default"]["notes"])


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    return packed(tmp_path_factory.mktemp("earlier"), spending(), run_fit, label="label")


def test_the_probe_overrules_squared_error(earlier, tmp_path, capsys):
    result = plan(capsys, earlier, "--workers", 1)
    table, clip, goal = result["tables"]["default"], lines(result)["clip", 8], lines(result)["model", 8]
    assert table["probe"].items() >= {"label": "label", "metric": "AUC", "train_rows": 1000, "test_rows": 500}.items()
    assert (table["feature_columns"], table["left_out_columns"]) == (["amount", "age"], ["visits"])
    assert clip["held_out_error"] < 0.01 and clip["probe_loss"] > 10 + clip["probe_noise"]
    assert abs(goal["probe_loss"]) < 1 and chosen(result)["setting"]["goal"] == "model"
    manifest = run(Config(**result["config"], output=tmp_path))
    assert manifest.tables["default"].bytes_per_row == chosen(result)["bytes_per_row"]
    assert Output(tmp_path).table().fit().options["goal"] == "model"
    assert plan(capsys, earlier, "--workers", 2)["tables"] == result["tables"]


@pytest.mark.parametrize(
    ("flags", "setting"),
    [
        (["--goal", "model", "--bits", 5], {"scheme": "auto", "goal": "model", "bits": 5}),
        (["--goal", "model", "--bytes-per-row", 1], {"scheme": "auto", "goal": "model", "bytes_per_row": 1}),
        (["--goal", "model", "--scheme", "means", "--bits", 3], {"scheme": "means", "goal": "model", "bits": 3}),
    ],
)
def test_a_requested_goal_is_chosen(earlier, capsys, flags, setting):
    result = plan(capsys, earlier, "--no-probe", *flags)
    assert chosen(result)["setting"] == setting and result["config"].items() >= setting.items()
    assert ("clip", 4) in lines(result) and "No forecast" not in notes(result)


def test_features_are_judged_in_the_scale_that_they_were_fitted_in(earlier, capsys):
    for flags in (["--goal", "model"], ["--goal", "error", "--log-scale", "amount"]):
        result = plan(capsys, earlier, "--no-probe", *flags)
        assert chosen(result)["scaled_error"] <= 0.01 and chosen(result)["setting"]["bits"] < 8
    assert chosen(result)["held_out_error"] > 0.01


def test_a_column_that_was_left_out_cannot_be_taken_from_statistics(earlier, capsys):
    assert "give --input" in plan(capsys, earlier, "--features", "amount,age,visits", status=2)["message"]
    assert plan(capsys, earlier, "--features", "a*", "--no-probe")["config"]["features"] == ["a*"]


def test_the_goal_can_be_ruled_out(earlier, capsys):
    assert "model" not in {name for name, _ in lines(plan(capsys, earlier, "--no-probe", "--goal", "error"))}
    assert "--goal" in plan(capsys, earlier, "--goal", "model", "--scheme", "clip", status=2)["message"]


def test_an_earlier_outputs_goal_does_not_reach_other_schemes(tmp_path, capsys):
    output = packed(tmp_path, spending(100), goal="model", bits=4)
    config = plan(capsys, output, "--scheme", "clip", "--bits", 4)["config"]
    assert "goal" not in config
    run(Config(**config, output=tmp_path / "again", workers=1))
    assert Output(tmp_path / "again").table().fit().codec.scheme == "clip"


def test_an_input_that_has_gone_or_moved(tmp_path, capsys):
    output = packed(tmp_path, spending(450), label="label")
    shutil.move(tmp_path / "in", tmp_path / "moved")
    result = plan(capsys, output)
    assert result["tables"]["default"]["probe"] is chosen(result)["probe_loss"] is None
    assert "No probe without the input" in notes(result)
    assert "No probe" not in notes(plan(capsys, output, "--no-probe"))
    assert chosen(plan(capsys, output, "--input", tmp_path / "moved"))["probe_loss"] is not None
    other = write_shards(tmp_path / "other", {"age": np.ones(9)})
    assert "needs the column 'amount'" in notes(plan(capsys, output, "--input", other))


def test_without_scikit_learn_recall_remains(tmp_path, capsys, monkeypatch):
    x = np.random.default_rng(0).normal(size=(600, 8)).astype("f4")
    output = packed(tmp_path, {"emb": vectors(x), "label": x[:, 0] > 0}, run_fit, label="label")
    monkeypatch.setitem(sys.modules, "sklearn", None)
    result = plan(capsys, output)
    assert "featpack[probe]" in notes(result) and result["tables"]["default"]["recall_rows"] == {"emb": 200}
    recalls = [lines(result)["clip", bits]["recall"]["emb"] for bits in (1, 4, 8)]
    assert recalls[0] < 0.8 < recalls[1] < recalls[2] and ("model", 4) not in lines(result)
    assert run_command(["plan", str(output)]) == 0
    assert f"Recall@10 is {chosen(result)['recall']['emb']:.3f} for emb" in " ".join(capsys.readouterr().out.split())


def test_the_notes_say_what_the_probe_does_not_see(tmp_path, capsys):
    table = spending(300) | words(300)
    mixed = packed(tmp_path / "mixed", table, run_fit, label="label", sparse=["words"])
    assert "does not see the sparse features (words)" in notes(plan(capsys, mixed))
    assert "no column 'lable'" in notes(plan(capsys, mixed, "--label", "lable"))
    assert "regression needs numbers" in notes(plan(capsys, mixed, "--probe-task", "regression"))
    alone = packed(tmp_path / "alone", table, run_fit, label="label", sparse=["words"], drop=["amount", "age"])
    assert "No probe: it does not see sparse features" in notes(plan(capsys, alone))


def test_the_text_fits_an_80_column_terminal(earlier, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert run_command(["plan", str(earlier)]) == 0
    text, config = capsys.readouterr().out.split("# Save as")
    assert max(map(len, text.splitlines())) <= 80
    assert all(words in text for words in ("AUC lost", "goal model", "> --goal model --bits", "left out       visits."))
    assert yaml.safe_load("#" + config)["goal"] == "model"
