import json

import numpy as np
import pytest

from featpack.pipeline.cli import run_command
from support.data import vectors, write_shards
from support.report import packed


def table(rows=50):
    counts = np.arange(rows)
    return {
        "id": counts,
        "label": counts % 2,
        "price": counts / 7,
        "emb": vectors(np.ones((rows, 3), "f4")),
        "clicks": counts % 5,
        "member": counts % 3 == 0,
        "city": counts.astype(str),
    }


def printed(capsys, *arguments):
    capsys.readouterr()
    assert run_command(list(map(str, arguments))) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "taken", "left_out"),
    [
        ([], ["price", "emb"], ["clicks", "member"]),
        (["--keep", "city"], ["price", "emb"], ["clicks", "member"]),
        (["--drop", "member"], ["price", "emb"], ["clicks"]),
        (["--features", "clicks,price"], ["clicks", "price"], ["emb", "member"]),
        (["--features", "price,emb,clicks,member"], ["price", "emb", "clicks", "member"], []),
    ],
)
def test_run_names_the_columns(tmp_path, capsys, flags, taken, left_out):
    source = write_shards(tmp_path / "in", table())
    command = ["run", "--input", source, "--output", tmp_path / "out", "--id", "id", "--label", "label", *flags]
    result = json.loads(printed(capsys, *command, "--workers", 1, "--json"))
    assert (result["feature_columns"], result["left_out_columns"]) == (taken, left_out)
    text = printed(capsys, *command)
    assert f"columns taken  {', '.join(taken)}\n" in text
    assert (f"left out       {', '.join(left_out)}. " in text) == ("--features" in text) == bool(left_out)


def test_edge_endpoints_are_not_left_out(tmp_path, capsys):
    edges = {"a": np.arange(9), "b": np.arange(9), "hops": np.arange(9)}
    output = packed(tmp_path, edges, src="a", dst="b")
    assert json.loads(printed(capsys, "inspect", output, "--json"))["left_out_columns"] == ["hops"]


def test_an_output_without_the_record_shows_those_that_passed_through(tmp_path, capsys):
    output = packed(tmp_path, table(), id="id", label="label", keep=["clicks", "city"])
    manifest = json.loads((output / "manifest.json").read_text())
    del manifest["tables"]["default"]["left_out"]
    (output / "manifest.json").write_text(json.dumps(manifest))
    assert json.loads(printed(capsys, "inspect", output, "--json"))["left_out_columns"] == ["clicks"]
