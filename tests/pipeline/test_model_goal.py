"""`--goal model` together with formats, appends, serving, sparse features and saved statistics."""

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
import torch

from featpack.quantization import fit
from featpack.reader import FeatureStore
from featpack.storage import RowStore, load_fit
from support.data import same_bits, vectors, write_shards
from support.jobs import command
from support.operations import featpack
from support.quality import embedding


def day(number, rows=500):
    rng = np.random.default_rng(number)
    return pa.table(
        {
            "id": number * rows + np.arange(rows),
            "spend": pa.array(rng.lognormal(0, 2, rows), mask=rng.random(rows) < 0.1),
            "flag": 1.0 * (rng.random(rows) < 0.3),
        }
    )


def run(tmp_path, table, name, *flags, verb="run"):
    source = write_shards(tmp_path / f"in-{len(list(tmp_path.iterdir()))}", table, [200, len(table) - 200])
    return featpack(verb, "--input", source, "--output", tmp_path / name, "--id", "id", "--workers", 1, *flags)


@pytest.mark.parametrize("shard_format", ["arrow", "parquet", "tfrecord"])
def test_every_decoder_restores_the_missing_values_of_appended_rows(tmp_path, capsys, shard_format):
    days = [day(number).append_column("v", vectors(embedding(500, 12, seed=0))) for number in (0, 1)]
    run(tmp_path, days[0], "out", "--goal", "model", "--bytes-per-row", 6, "--format", shard_format)
    assert run(tmp_path, days[1], "out", "--append", "--goal", "model")["goal"] == "model"
    table, store = pa.concat_tables(days), FeatureStore(tmp_path / "out")
    assert [segment.form for segment in load_fit(tmp_path / "out").codec.segments] == ["rotated", "table"]
    packed, decoded = store.packed(slice(None)), store[:].numpy()
    assert np.array_equal(packed.numpy(), load_fit(tmp_path / "out").encode(table))
    assert np.isnan(decoded[:, 0]).tolist() == table["spend"].is_null().to_pylist()
    assert decoded[:, 1].tolist() == table["flag"].to_pylist()
    assert same_bits(store.dequantizer().decode_in_torch(packed).numpy()[:, :2], decoded[:, :2])
    assert not torch.isnan(FeatureStore(tmp_path / "out", fill="mean")[:]).any()
    assert command(capsys, "export-onnx", tmp_path / "out", "--output", tmp_path / "decoder.onnx").status == 0
    (served,) = onnxruntime.InferenceSession(tmp_path / "decoder.onnx").run(None, {"packed": packed.numpy()})
    assert same_bits(served[:, :2], decoded[:, :2])
    assert command(capsys, "verify", tmp_path / "out", "--source").status == 0


def test_a_job_a_refit_from_clip_statistics_and_fit_agree(tmp_path):
    table = day(0)
    run(tmp_path, table, "clip")
    refit = featpack("fit", "--statistics", tmp_path / "clip", "--output", tmp_path / "refit", "--goal", "model")
    in_memory = fit(table.drop_columns("id").to_pandas(), goal="model")
    assert run(tmp_path, table, "out", "--goal", "model")["fit_id"] == refit["fit_id"] == in_memory.fit_id


def test_sparse_values_keep_their_small_counts(tmp_path):
    counts = np.ceil(np.random.default_rng(0).pareto(0.7, (500, 2))).astype(np.float32)
    table = pa.table({"id": np.arange(500), "s_indices": [[1, 4]] * 500, "s_values": vectors(counts)})
    result = run(tmp_path, table, "out", "--sparse", "s", "--goal", "model", "--bits", 4, "--max-error", 0.02)
    decoded = RowStore(tmp_path / "out").sparse("s", slice(None)).values.reshape(counts.shape)
    assert result["sparse"][0]["scale"] == "rank" and (decoded[counts < 3] == counts[counts < 3]).all()
