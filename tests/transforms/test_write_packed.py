import datetime
import decimal
import typing

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to

from featpack.quantization import ConfigError
from featpack.storage import Output, RowStore, pack
from featpack.storage.direct.staging import Stager
from featpack.storage.tools.verify import verify
from featpack.transforms import FitQuantizer, Quantize, WritePacked, write_packed
from support import jobs
from support.operations import day, save, snapshot

pytestmark = pytest.mark.slow
OPTIONS = {"id": "id", "label": "label", "bits": 4}
TABLE, _ = jobs.mixed_table()


class Example(typing.NamedTuple):
    id: int
    label: str
    a: float
    b: float | None
    emb: typing.Sequence[float]


ELEMENTS = {
    "dicts": TABLE.to_pylist(),
    "dicts without their nulls": [{k: v for k, v in row.items() if v is not None} for row in TABLE.to_pylist()],
    "rows": [beam.Row(**row) for row in TABLE.to_pylist()],
    "named tuples": [Example(**row) for row in TABLE.to_pylist()],
    "arrow": [TABLE.slice(0, 0), TABLE.slice(0, 100), *TABLE.slice(100).to_batches(130)],
}


def new_pipeline():
    return beam.Pipeline(
        FnApiRunner(), PipelineOptions([], direct_num_workers=2, direct_running_mode="multi_threading")
    )


def write(elements, output, **options):
    with new_pipeline() as pipeline:
        _ = pipeline | beam.Create(elements) | WritePacked(output, **options)


def rows_by_id(output, table=None):
    store = RowStore(output, table)
    return store.take(sorted(store.schema.names)).sort_by("id").to_pylist()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return jobs.pack(tmp_path_factory.mktemp("job"), TABLE, **OPTIONS).table.output.folder


@pytest.mark.parametrize("kind", ELEMENTS)
def test_elements_give_the_jobs_fit_and_bytes(tmp_path, reference, kind):
    expected = rows_by_id(reference)
    with new_pipeline() as pipeline:
        rows = pipeline | beam.Create(ELEMENTS[kind]).with_output_types(typing.Any)
        manifest = rows | "Fitted" >> WritePacked(tmp_path / "fitted", **OPTIONS)
        _ = rows | "Reused" >> WritePacked(tmp_path / "reused", fit=reference, id="id", label="label")
        assert_that(manifest | beam.Map(lambda manifest: manifest.rows), equal_to([len(TABLE)]), label="manifest")
        quantized = rows | Quantize(rows | FitQuantizer(**OPTIONS)) | beam.FlatMap(lambda batch: batch.to_pylist())
        assert_that(quantized, equal_to(expected), label="quantized")
    for output in (tmp_path / "fitted", tmp_path / "reused"):
        assert rows_by_id(output) == expected and verify(Output(output)) == []
        table, theirs = Output(output).table(), Output(reference).table()
        assert table.entry.fit_id == theirs.entry.fit_id and table.entry.class_means
        errors = [[feature.nmse for feature in each.read_quality().features] for each in (table, theirs)]
        np.testing.assert_allclose(*errors, rtol=1e-4)
        assert not list(output.glob("jobs/*/staged"))


def test_rows_as_bigquery_yields_them(tmp_path):
    def row(i):
        return {
            "id": i,
            "price": decimal.Decimal(i) / 4,
            "emb": [i / 2, 1.0] if i > 150 else [],
            "user": {"age": None if i < 100 else i / 3, "city": "a"},
            "tags": [] if i % 2 else ["x"],
            "seen": datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC),
            "day": datetime.date(2026, 1, 1) if i > 150 else None,
        }

    rows = [row(i) for i in range(200)]
    table = pa.Table.from_pylist([each | {"emb": each["emb"] or None} for each in rows])
    job = jobs.pack(tmp_path, table, id="id")
    with new_pipeline() as pipeline:
        given = pipeline | beam.Create(rows)
        _ = given | WritePacked(tmp_path / "rows", id="id")
        assert_that(given | FitQuantizer(id="id") | beam.Map(lambda fit: fit.fit_id), equal_to([job.fit.fit_id]))
    assert job.fit.feature_names == ["price", "emb[0]", "emb[1]", "user.age"]
    assert rows_by_id(tmp_path / "rows") == rows_by_id(tmp_path / "out")


def test_quantize_keeps_rows_in_their_windows(reference):
    with beam.Pipeline(FnApiRunner()) as pipeline:
        rows = pipeline | beam.Create(TABLE.to_pylist())
        stamped = rows | beam.Map(lambda row: beam.window.TimestampedValue(row, row["id"]))
        packed = stamped | beam.WindowInto(beam.window.FixedWindows(1000)) | Quantize(reference)
        placed = packed | beam.FlatMap(
            lambda batch, window=beam.DoFn.WindowParam: [(i, int(window.start)) for i in batch["id"].to_pylist()]
        )
        assert_that(placed, equal_to([(i, i // 1000 * 1000) for i in TABLE["id"].to_pylist()]))


def test_append_stages_only_packed_rows(tmp_path, monkeypatch):
    staged, plan = [], write_packed.prepare

    def look(*arguments, **keywords):
        staged.extend(pa.ipc.open_file(path).schema.names for path in tmp_path.glob("out/jobs/*/staged/*.arrow"))
        return plan(*arguments, **keywords)

    write(day(1).to_pylist(), tmp_path / "out", id="id", label="label", append=True)
    monkeypatch.setattr(write_packed, "prepare", look)
    write(day(2).to_pylist(), tmp_path / "out", append=True, run_name="second")
    assert staged and all(names == ["id", "label", "packed"] for names in staged)
    write([], tmp_path / "out", append=True)
    pack(day(1), tmp_path / "expected", id="id", label="label")
    pack(day(2), tmp_path / "expected", append=True)
    assert rows_by_id(tmp_path / "out") == rows_by_id(tmp_path / "expected")


@pytest.mark.parametrize("reuse", [False, True])
def test_a_bundle_that_ran_twice_counts_once(tmp_path, monkeypatch, reference, reuse):
    """Each bundle is staged a second time, as by an attempt whose output the runner threw away."""
    add, finish = Stager.add, Stager.finish

    def add_twice(self, chunks):
        chunks = list(chunks)
        duplicate = Stager(self._folder, self._setup, "duplicate", False)
        add(duplicate, chunks)
        discarded.extend(finish(duplicate))
        add(self, chunks)

    discarded = []
    monkeypatch.setattr(Stager, "add", add_twice)
    write(TABLE.to_pylist(), tmp_path, **OPTIONS, **({"fit": reference} if reuse else {}))
    assert sum(part.rows for part in discarded) == len(TABLE)
    assert rows_by_id(tmp_path) == rows_by_id(reference) and Output(tmp_path).table().statistics().rows == len(TABLE)
    assert not list(tmp_path.glob("jobs/*/staged"))


@pytest.mark.parametrize("append", [False, True])
def test_a_restart_after_the_commit_adds_nothing(tmp_path, append):
    if append:
        pack(day(1), tmp_path, id="id")
    pipeline = new_pipeline()
    _ = pipeline | beam.Create(day(2).to_pylist()) | WritePacked(tmp_path, id="id", append=append)
    pipeline.run()
    committed = snapshot(tmp_path)
    pipeline.run()
    assert snapshot(tmp_path) == committed and len(RowStore(tmp_path)) == 400 * (1 + append)


def test_a_graph_from_two_collections(tmp_path):
    tables = {"nodes": {"id": "id"}, "edges": {"src": "src", "dst": "dst"}}
    with new_pipeline() as pipeline:
        nodes = pipeline | "Nodes" >> beam.Create(day(0).to_pylist())
        edges = pipeline | "Edges" >> beam.Create([{"src": i, "dst": i + 1} for i in range(9)])
        _ = {"nodes": nodes, "edges": edges} | WritePacked(tmp_path, tables=tables)
    assert [table.entry.rows for table in Output(tmp_path).tables()] == [400, 9] and verify(Output(tmp_path)) == []


GOOD = [{"id": i, "emb": [i / 3, 1.0]} for i in range(100)]


@pytest.mark.parametrize(
    ("elements", "options", "message"),
    [
        (GOOD, {"bits": 1, "max_error": 1e-6}, "a quality gate failed"),
        ([*GOOD, {"id": 777, "emb": [1.0]}], {}, "the row whose id is 777, column 'emb': the vector has 1"),
        ([*GOOD, {"id": 777, "emb": [1.0]}], {"fit": True}, "the row whose id is 777, column 'emb': the vector has 1"),
        (GOOD, {"label": "lable"}, "there is no column 'lable'"),
        ([], {}, "has no rows"),
    ],
)
def test_failures_publish_nothing_and_leave_no_rows(tmp_path, elements, options, message):
    if "fit" in options:
        pack(GOOD, tmp_path / "fit", id="id")
        options = {"fit": tmp_path / "fit"}
    with pytest.raises(Exception, match=message):
        write(elements, tmp_path / "out", id="id", **options)
    assert not (tmp_path / "out/manifest.json").exists()
    assert "fit" in options or not list(tmp_path.glob("out/jobs/*/staged"))


def test_refused_before_the_pipeline_runs(tmp_path):
    pack(GOOD, tmp_path, id="id")
    with pytest.raises(ConfigError, match="Did you mean 'bits'"):
        WritePacked(tmp_path, bitz=4)
    with pytest.raises(ConfigError, match="already holds an output"):
        _ = new_pipeline() | beam.Create(GOOD) | WritePacked(tmp_path)
    unbounded = new_pipeline() | beam.Create(GOOD)
    unbounded.is_bounded = False
    with pytest.raises(ConfigError, match="bounded"):
        _ = unbounded | WritePacked(tmp_path / "other")


def test_nested_keys_have_one_order_however_the_rows_are_divided(tmp_path):
    rows = [{"id": i, "u": {key: i / 3 for at, key in enumerate("rqp") if (i + at) % 3}} for i in range(300)]
    for shift in range(3):
        write(rows[shift:] + rows[:shift], tmp_path / str(shift), id="id")
        assert RowStore(tmp_path / str(shift)).fit.feature_names == ["u.q", "u.p", "u.r"]


@pytest.mark.parametrize("row", [{"A": 1.0, "b": 1.0}, {"other": 1.0}])
def test_quantize_refuses_rows_with_a_feature_under_another_name(reference, row):
    with pytest.raises(Exception, match="some rows lack the fit's column 'a'"), new_pipeline() as pipeline:
        _ = pipeline | beam.Create([row]) | Quantize(reference)


def test_verify_does_not_compare_rows_that_have_no_order(tmp_path):
    write(ELEMENTS["dicts"], tmp_path / "out", **OPTIONS)
    with pytest.raises(ConfigError, match="in no defined order"):
        verify(Output(tmp_path / "out"), source=[str(save(tmp_path / "in", TABLE))])
