"""Whole jobs on files as data frames save them. The readers' rules are tested in `tests/storage/sources`."""

import uuid

import duckdb
import numpy as np
import pandas as pd

from featpack.storage import RowStore, load_fit
from support.inputs import put
from support.jobs import command


def run(capsys, source, output, *flags):
    done = command(capsys, "run", "--input", source, "--output", output, "--workers", 1, *flags)
    assert done.status == 0, done.err
    return " ".join((done.out + done.err).split())


def test_a_frame_s_index_does_not_break_an_append(tmp_path, capsys):
    frame = pd.DataFrame({"id": np.arange(9), "s": np.arange(9) / 2})
    frame.iloc[[2, 0, 1]].to_parquet(tmp_path / "1.parquet")
    frame[3:6].set_index("id").to_parquet(tmp_path / "2.parquet")
    frame[6:].astype(float).to_csv(tmp_path / "3.csv")
    for name in ("1.parquet", "2.parquet", "3.csv"):
        run(capsys, tmp_path / name, tmp_path / "out", "--id", "id", "--append")
    assert RowStore(tmp_path / "out").take(["id"])["id"].to_pylist() == [2, 0, 1, 3, 4, 5, 6, 7, 8]
    assert command(capsys, "verify", tmp_path / "out", "--source").status == 0


def test_a_vector_in_text_gets_the_option_that_packs_it(tmp_path, capsys):
    source = put(tmp_path / "a.csv", "s,emb\n0.5,1.5;2.5;3.5\n1.5,4.5;5.5;6.5\n")
    printed = run(capsys, source, tmp_path / "left")
    assert "'emb' looks like a vector left as text" in printed and "--drop" not in printed
    assert "pass --features s,emb" in printed
    run(capsys, source, tmp_path / "out", "--features", "s,emb")
    assert load_fit(tmp_path / "out").feature_names == ["s", "emb[0]", "emb[1]", "emb[2]"]


def test_uuid_ids_are_looked_up_by_their_text(tmp_path, capsys):
    ids = [str(uuid.UUID(int=7 << shift)) for shift in (0, 64, 120)]
    duckdb.sql(f"COPY (SELECT unnest({ids})::UUID id, unnest([0.5, 1.5, 2.5]) s) TO '{tmp_path}/a.parquet'")
    run(capsys, tmp_path / "a.parquet", tmp_path / "out", "--id", "id")
    assert RowStore(tmp_path / "out").rows_of([ids[2], ids[0]]).tolist() == [2, 0]
