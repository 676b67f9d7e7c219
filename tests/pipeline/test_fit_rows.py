"""`--fit-rows`: a fit from a sample and one read of the input, or a second read where the sample falls short."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from featpack.storage import Output, RowStore, load_fit
from featpack.storage.passes import write
from featpack.storage.sources.files.source import FileSource
from featpack.storage.tools.verify import verify
from support.data import normal, vectors, write_shards
from support.operations import before_call, count_calls, featpack, interrupt

ROWS, GROUP = 64_000, 500
UNSAMPLED = 2 * GROUP - 1  # The last row of the second row group.


def save(folder, x, **columns):
    table = {"id": np.arange(len(x)), **{f"f{j}": x[:, j] for j in range(x.shape[1])}, **columns}
    return write_shards(folder / "in", table, [len(x) // 4] * 4, row_group_size=GROUP)


def run(source, output, *flags, status=0):
    return featpack("run", "--input", source, "--output", output, "--id", "id", "--workers", 1, *flags, status=status)


def quality(output):
    return Output(output).table().read_quality()


def refit_note(output):
    return "".join(warning.message for warning in quality(output).warnings if "--fit-rows" in warning.message)


def assert_holds(output, x):
    store = RowStore(output)
    assert verify(Output(output)) == []
    assert store.take(["id"], slice(None))["id"].to_pylist() == list(range(len(x)))
    np.testing.assert_array_equal(store.packed(slice(None)), load_fit(output).codec.encode(x))


@pytest.fixture
def rows_read(monkeypatch):
    """Counts the rows that the source hands out, under the key "rows"."""
    counter, read = Counter(), FileSource.read

    def counting(*arguments):
        for batch in read(*arguments):
            counter["rows"] += len(batch.data)
            yield batch

    monkeypatch.setattr(FileSource, "read", counting)
    return counter


@pytest.mark.parametrize("flags", [("--bits", 4), ("--scheme", "means", "--bits", 2), ("--goal", "model", "--bits", 3)])
def test_input_sorted_by_time_is_read_once_and_loses_as_little(tmp_path, rows_read, flags):
    x = normal(ROWS, 8)
    x[:, 0] += np.linspace(0, 20, ROWS)
    source = save(tmp_path, x, label=np.arange(ROWS) * 3 // ROWS)
    run(source, tmp_path / "once", "--label", "label", "--fit-rows", 8000, *flags)
    assert ROWS + 8000 <= rows_read["rows"] < 1.3 * ROWS
    run(source, tmp_path / "twice", "--label", "label", *flags)
    once, twice = quality(tmp_path / "once"), quality(tmp_path / "twice")
    assert load_fit(tmp_path / "once").fit_id != load_fit(tmp_path / "twice").fit_id
    assert once.measured and once.error <= 1.05 * twice.error
    assert [(f.count, f.min, f.max) for f in once.features] == [(f.count, f.min, f.max) for f in twice.features]
    assert_holds(tmp_path / "once", x)
    # The statistics are those of all rows, so they give the fit of two passes.
    featpack("fit", "--statistics", tmp_path / "once", "--output", tmp_path / "refit", *flags)
    assert load_fit(tmp_path / "refit").fit_id == load_fit(tmp_path / "twice").fit_id


@pytest.mark.parametrize("layout", ["row groups", "one row group", "csv"])
def test_the_fit_is_the_same_for_any_workers_and_shards(tmp_path, layout):
    x = normal(ROWS, 3)
    table, source = pa.table({"id": np.arange(ROWS), **dict(zip("abc", x.T, strict=True))}), tmp_path / "in"
    if layout == "csv":
        pyarrow.csv.write_csv(table, source := tmp_path / "in.csv")
    else:
        write_shards(source, table, row_group_size=GROUP if layout == "row groups" else ROWS)
    ids = set()
    for number, flags in enumerate([(), ("--workers", 3), ("--workers", 2, "--num-shards", 7)]):
        ids.add(run(source, tmp_path / str(number), "--bits", 2, "--fit-rows", 5000, *flags)["fit_id"])
        assert not refit_note(tmp_path / str(number))
    assert len(ids) == 1 and run(source, tmp_path / "all", "--bits", 2)["fit_id"] not in ids


def with_value(value, base=None):
    x = normal(ROWS, 4)
    x[:, 1] = x[:, 1] if base is None else base
    x[UNSAMPLED, 1] = value
    return x


@pytest.mark.parametrize(
    ("x", "flags", "cause"),
    [
        (with_value(np.nan), ("--bits", 4), "could not mark f1 as missing"),
        (with_value(np.nan), ("--bits", 4, "--on-bad-row", "skip"), "could not mark f1 as missing"),
        (with_value(np.nan), ("--goal", "model", "--bits", 4), "could not mark f1 as missing"),
        (with_value(1, base=0), ("--bits", 1), "lacked values of f1"),
        (with_value(2, base=np.arange(ROWS) % 2), ("--goal", "model", "--bits", 4), "lacked values of f1"),
        (with_value(40), ("--bits", 8), "had an error of"),
        (with_value(4.5), ("--range", "minmax", "--bits", 2), "lacked the extremes of"),
        (with_value(4.5), ("--bits", 2, "--columns", "{f1: {range: minmax}}"), "lacked the extremes of f1,"),
        (with_value(1, base=np.nan), ("--bits", 4), "lacked values of f1"),
        (with_value(3, base=np.arange(ROWS) % 2), ("--bits", 2), "lacked values of f1"),
        (with_value(500, base=np.nan), ("--bits", 4, "--raw", "f1", "--fill", "mean"), "another mean to fill f1"),
        (
            with_value(1003, base=np.random.default_rng(0).integers(0, 1000, ROWS))[:, 1:2],
            ("--percentiles", "0,100", "--max-clipped", 0),
            "failed a quality gate",
        ),
    ],
    ids=[
        *("missing", "missing and skip", "missing code", "rare flag", "rare category", "outlier"),
        *("minmax", "minmax for a column", "rare constant", "rare count", "mean to fill with", "gate"),
    ],
)
def test_a_sample_that_falls_short_gives_way_to_the_fit_of_all_rows(tmp_path, x, flags, cause):
    source = save(tmp_path, x)
    sampled = run(source, tmp_path / "out", "--fit-rows", 4000, "--num-shards", 3, *flags)
    assert cause in refit_note(tmp_path / "out")
    assert sampled["fit_id"] == run(source, tmp_path / "twice", *flags)["fit_id"]
    assert quality(tmp_path / "out").error == pytest.approx(quality(tmp_path / "twice").error)
    assert_holds(tmp_path / "out", x)
    assert len(list((tmp_path / "out").rglob("part-*.arrow"))) == 3


@pytest.mark.parametrize(("flags", "expected"), [(("--nullable", "f1"), np.nan), (("--fill", 0), 0)])
def test_the_advice_on_missing_values_saves_the_second_read(tmp_path, rows_read, flags, expected):
    run(save(tmp_path, with_value(np.nan)), tmp_path / "out", "--bits", 4, "--fit-rows", 8000, *flags)
    assert rows_read["rows"] < 1.3 * ROWS
    np.testing.assert_allclose(RowStore(tmp_path / "out").decode([UNSAMPLED])[0, 1], expected, atol=0.2)


def test_a_binary_sparse_feature_that_the_sample_lacked_is_kept(tmp_path):
    present = [row == UNSAMPLED for row in range(ROWS)]
    columns = {"s.indices": [[3] * is_set for is_set in present], "s.values": [[1.0] * is_set for is_set in present]}
    source = save(tmp_path, normal(ROWS, 2), **columns)
    run(source, tmp_path / "out", "--bits", 4, "--fit-rows", 4000, "--sparse", "s", "--sparse-size", "{s: 10}")
    assert "lacked values of s" in refit_note(tmp_path / "out")
    assert quality(tmp_path / "out").sparse[0].nmse == 0


def test_a_sparse_index_that_the_sample_lacked_is_no_bad_row(tmp_path):
    indices = (np.arange(ROWS) % 10)[:, None]
    indices[UNSAMPLED] = 99
    source = save(tmp_path, normal(ROWS, 1), s_indices=vectors(indices), s_values=vectors(normal(ROWS, 1, 1)))
    result = run(source, tmp_path / "out", "--sparse", "s", "--fit-rows", 4000, "--on-bad-row", "skip")
    assert result["rows"] == ROWS and load_fit(tmp_path / "out").sparse[0].size == 100
    assert "largest indices of s" in refit_note(tmp_path / "out")


def test_bad_rows_are_reported_or_skipped_as_in_two_passes(tmp_path):
    values = normal(ROWS, 1)[:, 0].astype(np.float64)
    values[[0, UNSAMPLED]] = 1e39
    source, flags = save(tmp_path, normal(ROWS, 2), big=values), ("--bits", 2, "--fit-rows", 4000)
    assert "row 0 " in run(source, tmp_path / "failed", *flags, status=3)["message"]
    flags += ("--on-bad-row", "skip")
    assert "row 0 " in run(source, tmp_path / "many", *flags, "--max-bad-share", 0, status=3)["message"]
    assert run(source, tmp_path / "out", *flags)["rows"] == ROWS - 2
    assert not refit_note(tmp_path / "out")


def test_a_stopped_job_keeps_its_sample_and_its_shards(tmp_path, monkeypatch, rows_read):
    x = normal(ROWS, 4)
    source, flags = save(tmp_path, x), ("--bits", 2, "--fit-rows", 4000, "--num-shards", 4)
    with monkeypatch.context() as patch:
        before_call(patch, write, "_pack", interrupt, call=4)
        run(source, tmp_path / "out", *flags, status=1)
    rows_read.clear()
    packed = count_calls(monkeypatch, write, "_pack")
    run(source, tmp_path / "out", *flags)
    assert (len(packed), rows_read["rows"]) == (1, ROWS // 4)
    assert_holds(tmp_path / "out", x)


def test_a_rotation_is_fitted_on_the_sample(tmp_path):
    x = normal(ROWS, 16) @ normal(16, 16, 1)
    source = write_shards(tmp_path / "in", {"id": np.arange(ROWS), "x": vectors(x)}, row_group_size=GROUP)
    for name, flags in (("once", ("--fit-rows", 30_000)), ("twice", ())):
        run(source, tmp_path / name, "--scheme", "pca", "--bits", 2, *flags)
    assert not refit_note(tmp_path / "once")
    assert quality(tmp_path / "once").error <= 1.05 * quality(tmp_path / "twice").error
    assert_holds(tmp_path / "once", x)


def test_a_small_input_and_later_appends_take_no_sample(tmp_path):
    x = normal(2000, 3)
    source = save(tmp_path, x[:1000])
    first = run(source, tmp_path / "out", "--fit-rows", 1000, "--append")
    assert first["fit_id"] == run(source, tmp_path / "twice")["fit_id"]
    later = save(tmp_path / "later", x[1000:], id=np.arange(1000, 2000))
    assert run(later, tmp_path / "out", "--fit-rows", 1000, "--append")["fit_id"] == first["fit_id"]
    assert_holds(tmp_path / "out", x)
