import subprocess
import sys

import numpy as np
import pytest
import yaml

from featpack.pipeline import Config, run, run_fit
from featpack.pipeline.cli import run_command
from featpack.pipeline.forecast.forecaster import Forecaster
from featpack.quantization.base.layout import Column, Layout
from featpack.quantization.base.options import FitOptions
from featpack.quantization.quality.score import table_error
from featpack.quantization.statistics.sample import sample_size
from featpack.storage import Output
from support.data import write_shards
from support.plans import chosen, plan
from support.report import graph, packed, shop, words


def measured(output):
    return Output(output).table().quality()["nmse"]


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    return packed(tmp_path_factory.mktemp("earlier"), shop(), id="id", label="label", bits=4, raw=["flag"])


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Statistics of twice the rows that the sample holds, so that half of a run's rows are new to a rotation."""
    folder = tmp_path_factory.mktemp("large")
    packed(folder, shop(2 * sample_size(12)), lambda config: run_fit(config, collect=FitOptions(scheme="auto")))
    return folder


@pytest.mark.parametrize(
    ("scheme", "bits"), [("clip", 1), ("clip", 8), ("means", 3), ("pca", 2), ("pca", 4), ("trellis", 1)]
)
def test_a_prediction_is_within_15_percent_of_the_run(large, tmp_path, scheme, bits):
    table = Output(large / "out").table()
    forecast = Forecaster(table.statistics(), table.fit(), FitOptions()).forecast({"scheme": scheme, "bits": bits})
    config = Config(input=large / "in", statistics=large / "out", output=tmp_path, scheme=scheme, bits=bits, workers=1)
    assert run(config).tables["default"].bytes_per_row == forecast.bytes_per_row
    assert forecast.error == pytest.approx(measured(tmp_path), rel=0.15)


def test_the_printed_config_runs_without_pass_1(tmp_path, capsys):
    source = write_shards(tmp_path / "in", shop(100))
    arguments = ["--input", source, "--id", "id", "--log-scale", "price", "--bytes-per-row", 7, "--workers", 1]
    assert run_command(["plan", *map(str, arguments), "--output", str(tmp_path / "plan")]) == 0
    printed = capsys.readouterr().out
    assert all(scheme in printed for scheme in ("clip", "means", "pca", "trellis", "auto"))
    assert Output(tmp_path / "plan").manifest.rows == 0
    (tmp_path / "pack.yaml").write_text(printed[printed.index("# Save as") :])
    assert run_command(["run", str(tmp_path / "pack.yaml"), "--output", str(tmp_path / "out")]) == 0
    progress, table = capsys.readouterr().err, Output(tmp_path / "out").table()
    assert "Pass 2" in progress and "Pass 1" not in progress
    assert (table.entry.bytes_per_row, table.entry.id, table.fit().options["log_scale"]) == (7, "id", ["price"])


def test_an_earlier_output_stands_in_for_the_input(earlier, capsys):
    result = plan(capsys, earlier, "--no-probe")
    table = result["tables"]["default"]
    (same,) = (own for own in table["settings"] if own["setting"] == {"scheme": "clip", "bits": 4})
    assert same["packed_bytes"] == 2000 * Output(earlier).table().entry.bytes_per_row
    assert same["error"] == pytest.approx(measured(earlier), rel=0.02)
    assert "row sample" in table["notes"][0]
    assert result["config"].items() >= {"id": "id", "raw": ["flag"], "statistics": [str(earlier)]}.items()
    assert result["config"]["input"] == [str(earlier.parent / "in")]
    assert plan(capsys, "--statistics", earlier, "--no-probe") == result


def test_marks_and_choice_without_a_probe(earlier, capsys):
    result = plan(capsys, earlier, "--no-probe")
    points = [(own["packed_bytes"], own["held_out_error"]) for own in result["tables"]["default"]["settings"]]
    beaten = [any(b <= size and e <= error and (b, e) != (size, error) for b, e in points) for size, error in points]
    marked = {p for p, own in zip(points, result["tables"]["default"]["settings"], strict=True) if own["unbeaten"]}
    assert any(beaten) and marked == {point for point, lost in zip(points, beaten, strict=True) if not lost}
    assert chosen(result)["packed_bytes"] == min(size for size, error in points if error <= 0.01)
    five_bits = plan(capsys, earlier, "--no-probe", "--goal", "error", "--bits", 5)
    assert chosen(five_bits)["setting"] == {"scheme": "means", "bits": 5}
    assert chosen(plan(capsys, earlier, "--no-probe", "--scheme", "clip"))["setting"]["scheme"] == "clip"


def test_a_setting_out_of_reach_is_a_note_and_keeps_the_statistics(tmp_path, capsys):
    source = write_shards(tmp_path / "in", shop(100))
    result = plan(capsys, "--input", source, "--output", tmp_path / "plan", "--scheme", "gigl", "--bits", 3)
    assert "No forecast for --scheme gigl --bits 3" in result["tables"]["default"]["notes"][0]
    assert Output(tmp_path / "plan").table().statistics().rows == 100


def test_a_graph(tmp_path, capsys):
    tables = graph(tmp_path)
    write_shards(tmp_path / "nodes", shop(900))
    (tmp_path / "graph.yaml").write_text(yaml.safe_dump({"tables": tables, "bits": 2, "workers": 1}))
    result = plan(capsys, tmp_path / "graph.yaml", "--output", tmp_path / "plan")
    assert result["tables"]["links"]["settings"] == result["tables"]["links"]["left_out_columns"] == []
    assert result["tables"]["nodes"]["probe"]["classes"] == 3
    manifest = run(Config(**result["config"], output=tmp_path / "out"))
    assert manifest.tables["nodes"].bytes_per_row == chosen(result, "nodes")["bytes_per_row"]
    assert manifest.tables["links"].rows == 50
    assert plan(capsys, tmp_path / "out", "--bits", 1, "--no-probe")["config"]["tables"]["links"]["src"] == "src"


def test_sparse_features_alone_and_no_output(tmp_path, capsys):
    result = plan(capsys, "--input", write_shards(tmp_path, words()), "--sparse", "words", "--workers", 1)
    assert (chosen(result)["setting"]["bits"], chosen(result)["packed_bytes"]) == (4, 900 * 4.5)
    assert chosen(result)["sparse_error"] == pytest.approx(1 / 256, rel=0.15)  # Even steps on even values.
    assert "statistics" not in result["config"]


def test_refusals(earlier, tmp_path, capsys):
    source, before = earlier.parent / "in", (earlier / "manifest.json").read_bytes()
    assert "never replaces" in plan(capsys, "--input", source, "--output", earlier, "--overwrite", status=2)["message"]
    assert (earlier / "manifest.json").read_bytes() == before
    assert "trellis" in plan(capsys, "--input", source, "--output", tmp_path, "--scheme", "trelis", status=2)["message"]
    assert not list(tmp_path.iterdir())
    assert "nothing to plan" in plan(capsys, "--input", source, "--fit", earlier, status=2)["message"]
    assert "--input" in plan(capsys, source, status=2)["message"]


def test_an_embeddings_constant_dimension_does_not_swamp_the_error():
    variance, errors = np.r_[np.ones(19), 1e-20], np.r_[np.full(19, 0.1), 1e-18]
    assert table_error(Layout((Column("x", 20, True),)), variance, errors) == pytest.approx(0.1)
    assert table_error(Layout(tuple(Column(str(j)) for j in range(20))), variance, errors) == pytest.approx(101.9 / 20)


def test_neither_command_imports_beam_for_an_earlier_output(earlier):
    code = (
        "import sys; from featpack.pipeline.cli import run_command as go\n"
        "assert go(['plan', sys.argv[1], '--no-probe']) == go(['report', sys.argv[1]]) == 0\n"
        "assert not {'apache_beam', 'torch', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, earlier], check=True, capture_output=True)
