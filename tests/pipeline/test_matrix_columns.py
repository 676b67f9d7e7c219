"""Matrix columns through jobs, commands, pipelines and serving."""

import json

import apache_beam as beam
import lance
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch
from apache_beam.testing.util import assert_that, equal_to
from safetensors.numpy import save_file

from featpack import storage
from featpack.pipeline import Config, run, run_fit
from featpack.quantization import DataError, fit
from featpack.storage import Output, RowStore, load_fit
from featpack.transforms import FitQuantizer, Quantize, WritePacked
from support.data import write_shards
from support.jobs import command, pack
from support.matrices import histories, nested, tensors

X, IS_PADDING = histories()
WRITERS = {
    "nested.parquet": lambda path: pq.write_table(pa.table({"x": nested(X)}), path),
    "tensor.parquet": lambda path: pq.write_table(pa.table({"x": tensors(X)}), path),
    "tensor.arrow": lambda path: pyarrow.feather.write_feather(pa.table({"x": tensors(X)}), path),
    "rows.jsonl": lambda path: path.write_text(
        "\n".join(json.dumps({"x": row}).replace("[0.0, 0.0, 0.0, 0.0]", "[0, 0, 0, 0]") for row in X.tolist())
    ),
    "tensor.lance": lambda path: lance.write_dataset(pa.table({"x": tensors(X)}), path),
    "x.npy": lambda path: np.save(path, X),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "record.npy": lambda path: np.save(path, X.reshape(300, -1).view([("x", "f4", (5, 4))])[:, 0]),
    "x.npz": lambda path: np.savez(path, history=X),
    "x.safetensors": lambda path: save_file({"history": X}, path),
}
IN_MEMORY = {
    "tensor": lambda: torch.from_numpy(X),
    "cells": lambda: {"x": list(X)},
    "frame": lambda: pd.DataFrame({"x": list(X)}),
    "table": lambda: pa.table({"x": tensors(X)}),
    "rows": lambda: [[{"x": row}] for row in X],
    "nested rows": lambda: [{"x": row} for row in X.tolist()],
    "stream": lambda: iter(np.split(X, 10)),
}


def check(folder):
    store, expected = RowStore(folder), fit(X, bits=4)
    assert store.fit.inputs().shapes == {"x": (5, 4)} and store.table.output.manifest.format_version == 2
    assert store.fit.fit_id == expected.fit_id
    np.testing.assert_array_equal(store.packed(slice(None)), expected.encode(X))


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_keeps_its_shape(tmp_path, capsys, name):
    WRITERS[name](tmp_path / name)
    run(Config(input=tmp_path / name, output=tmp_path / "out", bits=4, workers=1, num_shards=2))
    check(tmp_path / "out")
    assert command(capsys, "verify", tmp_path / "out", "--source").status == 0


@pytest.mark.parametrize("name", IN_MEMORY)
def test_rows_in_memory_keep_their_shape(tmp_path, name):
    storage.pack(IN_MEMORY[name](), tmp_path / "out", bits=4)
    check(tmp_path / "out")
    storage.pack(IN_MEMORY[name](), tmp_path / "again", fit=tmp_path / "out")
    check(tmp_path / "again")


@pytest.mark.parametrize("form", ["arrays", "lists", "nested", "tensors"])
def test_a_pipelines_rows_keep_their_shape(tmp_path, form):
    elements = {
        "arrays": [{"x": row} for row in X],
        "lists": [{"x": row} for row in X.tolist()],
        "nested": pa.table({"x": nested(X)}).to_batches(70),
        "tensors": pa.table({"x": tensors(X)}).to_batches(70),
    }
    expected = fit(X, bits=4)
    with beam.Pipeline("FnApiRunner") as pipeline:
        rows = pipeline | beam.Create(elements[form])
        rows | WritePacked(tmp_path / "out", bits=4)
        fitted = rows | FitQuantizer(bits=4)
        found = fitted | beam.Map(lambda each: (each.fit_id, each.layout.shapes))
        assert_that(found, equal_to([(expected.fit_id, {"x": (5, 4)})]), "fit")
        packed = rows | Quantize(fitted) | beam.FlatMap(lambda batch: batch["packed"].to_pylist())
        assert_that(packed, equal_to(list(map(bytes, expected.encode(X)))), "rows")
    assert (load_fit(tmp_path / "out").fit_id, load_fit(tmp_path / "out").layout.shapes) == (
        expected.fit_id,
        {"x": (5, 4)},
    )


def test_decoded_rows_are_nested_and_repack_as_matrices(tmp_path, capsys):
    store = pack(tmp_path, {"a": np.arange(301.0), "h": pa.array([*X.tolist(), None])})
    decoded = store.decode(slice(300))[:, 1:].reshape(X.shape).tolist()
    assert store.to_reader().read_all()["h"].to_pylist() == [*decoded, None]
    command(capsys, "decode", tmp_path / "out", "--output", tmp_path / "d.parquet")
    assert pq.read_table(tmp_path / "d.parquet")["h"].to_pylist()[:300] == decoded
    run(Config(input=tmp_path / "out", output=tmp_path / "again", bits=2, workers=1))
    again = RowStore(tmp_path / "again")
    assert again.fit.layout.shapes == {"h": (5, 4)}
    np.testing.assert_array_equal(again.decode(slice(300))[:, 1:].reshape(X.shape).any(axis=2), ~IS_PADDING)
    assert "h [5, 4] with padding" in command(capsys, "inspect", tmp_path / "again").out


def test_figures_are_of_the_real_values(tmp_path, capsys):
    store = pack(tmp_path, {"h": nested(X), "y": np.arange(300) % 2}, label="y", scheme="pca", bits=4)
    quality, real = store.table.read_quality(), ~IS_PADDING[:, 4]
    last, errors = quality.features[-1], np.square(store.decode(slice(None))[real, -1] - X[real, 4, 3])
    assert (last.count, last.missing, last.zeros, last.clipped) == (real.sum(), 0, 0, 0) and not quality.warnings
    assert last.mse == pytest.approx(errors.mean(), rel=1e-3) and last.mean == pytest.approx(13, abs=0.5)
    assert command(capsys, "report", tmp_path / "out", "--output", tmp_path / "r.html").status == 0
    settings = command(capsys, "plan", tmp_path / "out", "--json").json["tables"]["default"]["settings"]
    planned = next(each for each in settings if each["setting"] == {"scheme": "pca", "bits": 4})
    assert planned["bytes_per_row"] == 11 and planned["error"] == pytest.approx(quality.nmse, rel=0.1)


def test_saved_statistics_serve_any_scheme(tmp_path):
    full, _ = histories(padded=False)
    for name, x in (("a", X), ("b", full)):
        storage.pack(x, tmp_path / name)
    for scheme in ("means", "int8"):
        run_fit(Config(statistics=[tmp_path / "a", tmp_path / "b"], output=tmp_path / scheme, scheme=scheme))
        assert load_fit(tmp_path / scheme).fit_id == fit(np.concatenate([X, full]), scheme).fit_id


def test_a_matrix_without_padding_is_version_1_and_warns_of_padding_later(tmp_path):
    full, _ = histories(padded=False)
    store = pack(tmp_path, {"h": nested(full)})
    assert store.table.output.manifest.format_version == 1 and store.fit.layout.shapes == {"h": (5, 4)}
    assert store.table.output.load(json.loads, store.table.entry.fit)["columns"] == [
        {"name": "h", "width": 20, "vector": True}
    ]
    run(Config(input=write_shards(tmp_path / "new", {"h": nested(X)}), output=tmp_path / "out", append=True, workers=1))
    store = RowStore(tmp_path / "out")
    np.testing.assert_array_equal(store.packed(slice(300, None)), store.fit.encode({"h": X}))
    quality = store.table.read_quality(store.table.entry.runs[-1])
    (message,) = (warning.message for warning in quality.warnings if warning.kind == "padding")
    assert f"({IS_PADDING.sum()})" in message and "{h: {padded: true}}" in message
    last, errors = quality.features[-1], np.square(store.decode(slice(300, None))[:, -1] - X[:, 4, 3])
    assert (last.count, last.zeros) == (300, IS_PADDING[:, 4].sum())
    assert last.mse == pytest.approx(errors.mean(), rel=1e-3)


def test_a_samples_fit_gives_way_to_padding_that_it_did_not_see(tmp_path):
    x, _ = histories(6000, padded=False)
    x[4321, 2] = 0
    assert not pack(tmp_path, {"h": nested(x)}, fit_rows=1000).decode(4321).reshape(5, 4)[2].any()


def test_a_flat_fit_takes_matrices_and_the_reverse(tmp_path):
    flat = X.reshape(300, -1)
    for name, fitted, new in (("flat", flat, X), ("shaped", X, flat)):
        storage.pack(fitted, tmp_path / name)
        storage.pack(new, tmp_path / name, append=True, allow_duplicates=True)
        np.testing.assert_array_equal(*np.split(RowStore(tmp_path / name).packed(slice(None)), 2))


def test_a_kept_matrix_passes_through_as_it_came(tmp_path):
    storage.pack({"a": X[:, 0, 0], "h": nested(X), "t": X}, tmp_path / "out", keep="h,t")
    kept = RowStore(tmp_path / "out").take(["h", "t"]).to_pydict()
    assert kept == {"h": X.tolist(), "t": X.reshape(300, -1).tolist()}


@pytest.mark.parametrize(
    ("odd", "problem"),
    [
        ([[1.0] * 4] * 4 + [[1.0] * 3], "its lists differ in length"),
        ([[1.0] * 4] * 3, r"the matrix has the shape \[3, 4\], not \[5, 4\].*zeros as padding"),
        ([[1.0] * 5] * 4, r"the matrix has the shape \[4, 5\], not \[5, 4\]"),
        ([], r"the matrix has 0 values, not the shape \[5, 4\]"),
    ],
)
@pytest.mark.parametrize(("row", "options"), [(0, {"features": "h"}), (200, {})])
def test_a_ragged_row_is_named(tmp_path, odd, problem, row, options):
    cells = X.tolist()
    cells[row] = odd
    with pytest.raises(DataError, match=rf"\.parquet, row {row} .*column 'h': {problem}"):
        pack(tmp_path, {"h": cells}, sizes=[300], **options)
    run(Config(input=tmp_path / "in", output=tmp_path / "skipped", on_bad_row="skip", workers=1, **options))
    assert Output(tmp_path / "skipped").manifest.rows == 299


def test_arrays_of_another_shape_are_refused(tmp_path):
    swapped = X.reshape(300, 4, 5)
    np.save(tmp_path / "a.npy", X)
    np.save(tmp_path / "b.npy", swapped)
    with pytest.raises(DataError, match=r"\[5, 4\] in .*a.npy, but \[4, 5\] in .*b.npy"):
        run(Config(input=tmp_path / "*.npy", output=tmp_path / "both"))
    with pytest.raises(DataError, match=r"the shapes \[5, 4\] and \[4, 5\]"):
        storage.pack([[{"x": row} for row in (X[0], X[1], swapped[0])]], tmp_path / "rows")
    storage.pack(X, tmp_path / "out")
    with pytest.raises(DataError, match=r"shape \[4, 5\], not \[5, 4\]"):
        run(Config(input=tmp_path / "b.npy", output=tmp_path / "out", append=True))


def requests(x):
    """Requests for all rows, and for the first alone."""
    many = [x, torch.from_numpy(x), list(x), x.tolist(), nested(x), tensors(x)]
    frame = pd.DataFrame({"x": list(x)})
    return [*({"x": each} for each in many), frame, [{"x": row} for row in x]], [
        {"x": x[0]},
        {"x": x[0].tolist()},
        {"x": list(x[0])},
        frame.iloc[0],
    ]


@pytest.mark.parametrize("rows", [1, 5, 7])
def test_serving_takes_any_form_and_checks_the_shape(tmp_path, rows):
    storage.pack(X, tmp_path / "out")
    fitted, stored = load_fit(tmp_path / "out"), RowStore(tmp_path / "out").packed(slice(rows))
    (many, one), flat = requests(X[:rows]), X[:rows].reshape(rows, -1)
    for request in (*many, {"x": flat}, {"x": flat.tolist()}):
        np.testing.assert_array_equal(fitted.encode(request), stored)
    for request in (*one, {"x": flat[0].tolist()}):
        np.testing.assert_array_equal(fitted.encode(request), stored[:1])
    many, one = requests(X[:rows].reshape(rows, 4, 5))
    for request in (*many, *one):
        with pytest.raises(DataError, match=r"column 'x': the matrix has the shape \[4, 5\], not \[5, 4\]"):
            fitted.encode(request)


def test_only_a_column_of_nothing_but_padding_gets_a_warning(tmp_path):
    def kinds(x):
        storage.pack(x, tmp_path, append=True)
        table = Output(tmp_path).table()
        return [warning.kind for warning in table.read_quality(table.entry.runs[-1]).warnings]

    assert kinds(X * (np.arange(5) < 4)[:, None]) == []
    assert kinds(X * 0) == ["all_padding"]


def test_a_rotation_expects_the_error_of_the_real_values(tmp_path):
    for seed in (0, 1):
        storage.pack(histories(2000, positions=9, seed=seed)[0], tmp_path, scheme="pca", bits=4, append=True)
    table = Output(tmp_path).table()
    quality = table.read_quality(table.entry.runs[-1])
    assert quality.held_out_nmse == pytest.approx(quality.nmse, rel=0.3) and not quality.warnings


def test_export_onnx_takes_none_for_no_normalization(tmp_path, capsys):
    storage.pack(X, tmp_path / "out")
    for name, flags in (("plain.onnx", []), ("none.onnx", ["--normalize", "none"])):
        assert command(capsys, "export-onnx", tmp_path / "out", "--output", tmp_path / name, *flags).status == 0
    assert (tmp_path / "none.onnx").read_bytes() == (tmp_path / "plain.onnx").read_bytes()
