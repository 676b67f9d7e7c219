"""The sizes that commands print."""

import json

import pyarrow as pa
import pytest
from rich.filesize import decimal

from featpack.pipeline.console.json_output import print_json
from featpack.storage import Output
from featpack.storage.errors import AccessDeniedError
from featpack.storage.filesystems.files import LocalFileSystem
from featpack.storage.output import class_means
from featpack.storage.tools.describe import describe
from support.data import normal, vectors, write_shards
from support.disk import folder_bytes
from support.jobs import command
from support.operations import featpack, pack


def test_every_command_gives_the_true_size_and_counts_the_codec(source, tmp_path, capsys, monkeypatch):
    output = tmp_path / "out"
    pack(source, output)
    found = pack(source, output, "--overwrite", "--scheme", "means")
    assert found["folder_bytes"] == folder_bytes(output)
    assert found["codec_bytes"] == folder_bytes((output / Output(output).table().entry.fit).parent)
    ratio = found["float32_bytes"] / (found["packed_bytes"] + found["codec_bytes"])
    printed = command(capsys, "inspect", output).out
    assert ratio < 1 and f"{1 / ratio:.1f} times larger" in printed and decimal(folder_bytes(output)) in printed
    assert featpack("clean", output, "--dry-run")["folder_bytes"] == featpack("clean", output)["folder_bytes"]
    assert featpack("clean", output)["folder_bytes"] == folder_bytes(output) < found["folder_bytes"]
    assert command(capsys, "report", output, "--output", page := tmp_path / "page.html").status == 0
    assert f"<b>{decimal(folder_bytes(output))}</b>" in page.read_text() and f"{1 / ratio:.1f}×" in page.read_text()

    def denied(*_):
        raise AccessDeniedError("no listing")

    monkeypatch.setattr(LocalFileSystem, "walk", denied)
    unlisted = command(capsys, "inspect", output, "--json").json
    assert (unlisted["folder_bytes"], unlisted["codec_bytes"]) == (None, found["codec_bytes"])


@pytest.mark.parametrize("lean", [[], ["--lean"]])
def test_a_plan_forecasts_the_folder(tmp_path, lean):
    source = write_shards(tmp_path / "in", pa.table({"x": vectors(normal(1500, 24))}))
    options = ["--input", source, "--scheme", "pca", "--bits", 8, "--workers", 1, *lean]
    planned = featpack("plan", *options, "--no-probe", *([] if lean else ["--output", tmp_path / "plan"]))
    assert planned["folder_bytes"] == (None if lean else folder_bytes(tmp_path / "plan"))
    (chosen,) = (setting for setting in planned["tables"]["default"]["settings"] if setting["chosen"])
    actual = featpack("run", *options, "--output", tmp_path / "out")["folder_bytes"]
    assert chosen["folder_bytes"] == pytest.approx(actual, abs=15_000)


def test_class_means_are_written_and_printed_in_chunks(source, tmp_path, capsys, monkeypatch):
    whole = pack(source, tmp_path / "whole")["class_means"]
    monkeypatch.setattr(class_means, "_BATCH_VALUES", 6)
    pack(source, tmp_path / "out")
    assert Output(tmp_path / "out").table().class_means()["means"].num_chunks == 2
    capsys.readouterr()
    print_json(description := describe(Output(tmp_path / "out")))
    assert capsys.readouterr().out == json.dumps(description | {"class_means": whole}) + "\n"


def test_a_fit_from_a_sample_is_named_by_run_inspect_and_report_and_after_an_append(tmp_path, capsys):
    source = write_shards(tmp_path / "in", {"x": normal(64_000, 1)[:, 0]}, [16_000] * 4, row_group_size=500)
    output, page = tmp_path / "out", tmp_path / "page.html"
    options = ["--workers", 1, "--bits", 2, "--fit-rows", 8000]
    printed = command(capsys, "run", "--input", source, "--output", output, *options).out
    more = write_shards(tmp_path / "more", {"x": normal(100, 1, seed=1)[:, 0]})
    rows = featpack("run", "--input", more, "--output", output, "--workers", 1, "--append")["fit_rows"]
    assert 8000 <= rows < 16_000
    assert command(capsys, "report", output, "--output", page).status == 0
    for text in (printed, command(capsys, "inspect", output).out, page.read_text()):
        assert f"fitted on a sample of {rows:,} rows" in text
