"""Whole commands on Delta, Iceberg and Lance tables."""

import json
import shutil
from pathlib import Path

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featpack import storage
from featpack.pipeline import Config, run
from featpack.pipeline.runners.staging import input_extras, worker_requirements
from featpack.quantization import DataError
from featpack.storage import Output, RowStore
from featpack.storage.job.plan import parse_plan
from featpack.storage.sources.tables.source import TableSource
from support.jobs import command, pack
from support.tables import FORMATS, Delta, Lance, day

pytestmark = pytest.mark.slow
FLAGS = ("--id", "id", "--bits", "4", "--workers", "2")


@pytest.fixture(params=FORMATS)
def table(request, tmp_path):
    table = request.param(tmp_path / "t", day(1), ["day"])
    table.append(day(2))
    return table


@pytest.fixture
def out(tmp_path):
    return tmp_path / "packed"


@pytest.fixture
def job(capsys, table, out):
    def start(*flags, status=0, name="run"):
        outcome = command(capsys, name, "--input", table.path, "--output", out, *FLAGS, *flags)
        assert outcome.status == status, outcome.err
        return outcome

    return start


def ids_of(output):
    return RowStore(output).take(["id"], slice(None))["id"].to_pylist()


def test_a_table_gives_the_fit_and_bytes_of_the_same_rows_in_files(table, job, out, tmp_path, capsys):
    table.delete_positions([3, 4])
    job("--where", "price > -1.0", "--num-shards", "3")
    rows = table.rows("price > -1.0").cast(day(1).schema).sort_by("id")
    expected, found = pack(tmp_path, rows, id="id", bits=4), RowStore(out)
    assert Output(out).table().entry.fit_id == Output(tmp_path / "out").table().entry.fit_id
    np.testing.assert_array_equal(found.packed(slice(None)), expected.packed(slice(None)))
    assert found.take(["id", "day", "country"], slice(None)) == expected.take(["id", "day", "country"], slice(None))
    assert command(capsys, "verify", out, "--source", tmp_path / "in").status == 0

    pinned = {"kind": table.kind, "table": table.path, "version": table.version, "filter": "price > -1.0"}
    assert json.loads((out / "manifest.json").read_text())["tables"]["default"]["runs"][0]["source"] == pinned
    assert command(capsys, "inspect", out, "--json").json["runs"][0]["source"] == pinned
    assert f"version {table.version}, where price > -1.0" in command(capsys, "inspect", out).out
    extras = input_extras(parse_plan((out / Output(out).table().entry.runs[0].plan).read_bytes()))
    library = {"delta": "deltalake==", "iceberg": "pyiceberg[", "lance": "pylance=="}[table.kind]
    assert any(requirement.startswith(library) for requirement in worker_requirements(extras))


def test_fit_plan_and_a_sampled_fit(table, job, out, capsys):
    first = table.version
    table.append(day(3))
    assert job("--snapshot", first, "--json", name="fit").json["rows"] == 120
    planned = command(capsys, "plan", "--input", table.path, "--where", "day = 3", "--id", "id", "--json")
    assert planned.json["tables"]["default"]["rows"] == 60
    assert job("--fit-rows", "100", "--where", "id != 105", "--overwrite", "--json").json["rows"] == 179


def test_commits_during_a_job_and_before_its_resumption_are_not_read(table, job, out, monkeypatch, capsys):
    first, read = table.version, TableSource.read

    def commit_and_fail(self, piece, schema, batch_rows):
        if "price" in schema.names and table.version == first:  # Pass 1 has begun.
            table.append(day(3))
            table.delete("id = 105")
        if "id" in schema.names and "price" in schema.names:
            raise OSError(28, "No space left on device")
        return read(self, piece, schema, batch_rows)

    with monkeypatch.context() as patch:
        patch.setattr(TableSource, "read", commit_and_fail)
        job("--snapshot", first, "--workers", "1", status=1)
    assert table.version != first
    job("--snapshot", first)
    assert len(list(out.glob("jobs/*"))) == 1 and ids_of(out) == [*range(100, 160), *range(200, 260)]
    assert command(capsys, "verify", out, "--source").status == 0


def test_the_latest_version_is_pinned_for_both_passes(table, job, out, monkeypatch):
    first, read = table.version, TableSource.read

    def commit_and_read(self, piece, schema, batch_rows):
        if "price" in schema.names and table.version == first:
            table.delete("id = 105")
        return read(self, piece, schema, batch_rows)

    monkeypatch.setattr(TableSource, "read", commit_and_read)
    assert job("--workers", "1", "--json").json["runs"][0]["source"]["version"] == first != table.version
    assert 105 in ids_of(out)


def test_appends_keep_the_filter_and_verify(table, job, out, capsys, tmp_path):
    job("--append", "--where", "country = 'jp'")
    table.append(day(3))
    job("--append", "--run-name", "third")
    before = (out / "manifest.json").read_bytes()
    job("--append")
    job("--append", "--run-name", "third")
    assert (out / "manifest.json").read_bytes() == before
    assert ids_of(out) == sorted(table.rows("country = 'jp'")["id"].to_pylist())
    table.delete("id = 303")
    assert "--run-name third" in job("--append", status=3).err
    assert "does not read" not in job("--append", "--run-name", "third").out
    assert ids_of(out) == sorted(table.rows("country = 'jp'")["id"].to_pylist())
    assert command(capsys, "verify", out, "--source", table.path).status == 0
    other = type(table)(tmp_path / "other", day(4))
    assert command(capsys, "verify", out, "--source", other.path).status == 3
    shutil.rmtree(table.path)
    assert table.path in command(capsys, "verify", out, "--source").err


def test_a_bad_row_is_named_by_its_place_in_the_table(table, job):
    rows = day(3).to_pylist()
    rows[9]["emb"].pop()
    table.append(pa.Table.from_pylist(rows, day(3).schema))
    message = job("--where", "country = 'jp'", status=3).err
    assert table.path in message and "row 9 (counting from 0), column 'emb'" in message


@pytest.mark.parametrize("format", [Delta, Lance])
def test_files_and_a_moved_table_in_one_output(format, tmp_path, out, capsys):
    table = format(tmp_path / "t", day(1))
    run(Config(input=table.path, output=out, id="id"))
    moved = Path(table.path).rename(tmp_path / "moved")
    assert command(capsys, "verify", out, "--source", moved).status == 0
    moved.rename(table.path)
    pq.write_table(day(2), tmp_path / "more.parquet")
    run(Config(input=tmp_path / "more.parquet", output=out, append=True))
    table.append(day(3))
    run(Config(input=table.path, output=out, append=True))
    assert len(ids_of(out)) == 180 and command(capsys, "verify", out, "--source").status == 0
    whole = format(tmp_path / "whole", pa.concat_tables(map(day, (1, 2, 3))).combine_chunks())
    assert command(capsys, "verify", out, "--source", whole.path).status == 0


def test_a_table_s_filter_does_not_pass_to_files_or_memory_that_are_appended(tmp_path, out):
    table = Delta(tmp_path / "t", day(1))
    pq.write_table(day(2), tmp_path / "more.parquet")
    for name in ("files", "memory"):
        run(Config(input=table.path, output=out / name, id="id", where="country = 'jp'", workers=1))
    run(Config(input=tmp_path / "more.parquet", output=out / "files", append=True, workers=1))
    storage.pack(day(2), out / "memory", append=True)
    assert ids_of(out / "files") == ids_of(out / "memory") == [*range(100, 160, 3), *range(200, 260)]


def test_a_filter_comes_from_the_run_that_is_replaced_and_only_from_the_same_table(table, job, out, tmp_path):
    job("--append", "--where", "day = 1", "--run-name", "a")
    job("--append", "--where", "day >= 2", "--run-name", "b")
    table.append(day(3))
    job("--append", "--run-name", "a")
    assert ids_of(out) == [*range(100, 160), *range(200, 260)]
    other = type(table)(tmp_path / "other", day(0))
    run(Config(input=other.path, output=out, append=True, workers=1))
    assert ids_of(out)[120:] == list(range(60))
    table.delete("day = 1")
    assert "no rows that pass --where day = 1" in job("--append", "--run-name", "a", status=3).err


def test_files_that_have_become_a_table_are_not_packed_twice(tmp_path, out):
    (tmp_path / "t").mkdir()
    pq.write_table(day(1), tmp_path / "t/part.parquet")
    config = Config(input=tmp_path / "t", output=out, append=True, workers=1)
    run(config)
    deltalake.convert_to_deltalake(tmp_path / "t")
    with pytest.raises(DataError, match=r"has packed .*part.parquet, so its rows would be there twice"):
        run(config)
