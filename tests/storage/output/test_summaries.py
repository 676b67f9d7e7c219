"""The stored form of statistics."""

import gc
import io
import json
import weakref
import zipfile

import numpy as np
import pyarrow as pa
import pytest

from featpack.pipeline import Config, run, run_fit
from featpack.quantization import DataError
from featpack.quantization.base.layout import Column, Layout
from featpack.quantization.base.serialization import from_bytes, split_arrays, to_bytes
from featpack.quantization.rotation.groups import rotation_collectors
from featpack.quantization.statistics import sample
from featpack.quantization.statistics.classes import Labels
from featpack.quantization.statistics.table import Statistics, StatisticsCollector
from featpack.storage import FormatVersionError, Output
from featpack.storage.output import compression
from featpack.storage.output.summaries import read_summaries, stored_size, without_extra_rows, write_summaries
from featpack.storage.planning.reuse import SHORT_SAMPLE, reused_fit
from support.data import ROOT, normal, vectors, write_shards
from support.quality import embedding


def gather(x, with_sample=True):
    layout = Layout((Column("x", x.shape[1], True),))
    collector = StatisticsCollector(layout, rotation_collectors(layout) if with_sample else None)
    collector.add(x, Labels(["a", "b"], np.arange(len(x)) % 2))
    return collector.result()


def written(statistics):
    write_summaries(sink := io.BytesIO(), statistics)
    return sink


def assert_same_bits(first, second):
    (tree, arrays), (other_tree, others) = (split_arrays(each.to_plain()) for each in (first, second))
    assert tree == other_tree
    for name, array in arrays.items():
        assert (array.dtype, array.shape, array.tobytes()) == (
            others[name].dtype,
            others[name].shape,
            others[name].tobytes(),
        )


def awkward(rows, width):
    x = normal(rows, width)
    x[:, 0], x[:, 1], x[::3, 2] = np.nan, 7, -0.0
    x[:4, 3] = np.array([np.inf, -np.inf, 3e38, -3e38])[:rows]
    return np.concatenate([x, x[: rows // 2]])


@pytest.mark.parametrize("with_sample", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(0, 4), (1, 4), (40, 131), (5000, 6)])
def test_statistics_come_back_bit_for_bit(monkeypatch, rows, width, with_sample):
    monkeypatch.setattr(compression, "_CHUNK_BYTES", 4096)
    statistics = gather(awkward(rows, width), with_sample).merge(gather(normal(rows, width, seed=1), with_sample))
    assert_same_bits(read_summaries(written(statistics)), statistics)


def test_a_sketch_that_the_sample_does_not_give_is_stored():
    statistics = Statistics(gather(normal(50, 4)).parts | {"sample": gather(normal(9, 4)).parts["sample"]})
    assert_same_bits(read_summaries(written(statistics)), statistics)


@pytest.mark.parametrize("rows", [1000, 50_000])
def test_sketches_take_under_a_fifth_of_their_plain_size(rows):
    statistics = gather(normal(rows, 32), with_sample=False)
    assert 5 * stored_size(statistics) < len(to_bytes(statistics.to_plain()))


def test_a_sample_of_every_row_takes_the_place_of_the_sketches():
    x = normal(1500, 32)
    assert stored_size(gather(x)) < x.nbytes + 16 * len(x)


def test_written_statistics_are_freed_without_the_garbage_collector():
    statistics = gather(normal(9, 4))
    rows = weakref.ref(statistics.parts["sample"].rows)
    gc.disable()
    try:
        written(statistics)
        del statistics
        assert rows() is None
    finally:
        gc.enable()


def test_a_reader_of_plain_files_refuses_and_says_to_upgrade():
    with pytest.raises(DataError, match="later featpack, so upgrade"):
        Statistics.from_plain(from_bytes(written(gather(normal(9, 4))).getvalue()))


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda index: index.update(encoding=3), FormatVersionError),
        (lambda index: index["arrays"][0].update(dtype="O"), ValueError),
        (lambda index: index["arrays"].reverse(), ValueError),
        (lambda index: index["tree"]["parts"]["features_00000"]["sketch"].update(recounted="0"), ValueError),
    ],
)
def test_what_cannot_be_read_is_refused(change, error):
    with zipfile.ZipFile(written(gather(normal(9, 4)))) as source, zipfile.ZipFile(sink := io.BytesIO(), "w") as copy:
        change(index := json.loads(source.read("index.json")))
        copy.writestr("index.json", json.dumps(index))
        copy.writestr("data", source.read("data"))
    with pytest.raises(error):
        read_summaries(sink)


def test_the_first_release_s_statistics_open_whole():
    output = Output(ROOT / "tests/fixtures/format-1/output")
    for table in output.tables():
        plain = Statistics.from_plain(from_bytes(output.read(table.entry.summaries)))
        assert_same_bits(table.statistics(), plain)
        assert_same_bits(read_summaries(written(plain)), plain)


def test_committed_compressed_statistics_open():
    folder = ROOT / "tests/fixtures/summaries-2"
    with (folder / "summaries.npz").open("rb") as file, (folder / "plain.npz").open("rb") as plain:
        assert_same_bits(read_summaries(file), read_summaries(plain))


@pytest.fixture
def small_core(monkeypatch):
    monkeypatch.setattr(sample, "_MAX_CORE_ROWS", 200)


def test_cores_merge_to_the_core_of_all_rows(small_core):
    x = normal(900, 4)
    merged = without_extra_rows(gather(x[:600])).merge(without_extra_rows(gather(x[600:])))
    found, expected = (without_extra_rows(each).parts["sample"] for each in (merged, gather(x)))
    np.testing.assert_array_equal(found.rows, expected.rows)
    assert (len(found.rows), found.rest.total, found.lacks_extra_rows) == (200, 700, True)


def test_only_a_fit_keeps_the_extra_rows_and_a_refit_without_them_says_so(tmp_path, small_core):
    options = {"input": write_shards(tmp_path / "in", pa.table({"x": vectors(embedding(600, 8))})), "workers": 1}
    fit_id = run_fit(Config(**options, output=tmp_path / "fit", scheme="pca", bits=2)).tables["default"].fit_id
    run(Config(**options, output=tmp_path / "out", scheme="pca", bits=2))
    assert [Output(tmp_path / name).table().read_quality().sampled_rows for name in ("fit", "out")] == [600, 200]
    whole, cut = (reused_fit("default", Config(statistics=tmp_path / name), None) for name in ("fit", "out"))
    assert (whole.fit.fit_id, whole.notes, cut.notes) == (fit_id, [], [SHORT_SAMPLE])
