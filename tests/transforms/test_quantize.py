import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to

from featpack.quantization import ConfigError
from featpack.transforms import FitQuantizer, Quantize
from support.jobs import mixed_table, nested_table, pack


def id_and_bytes(batch):
    return zip(batch["id"].to_pylist(), batch["packed"].to_pylist(), strict=True)


@pytest.fixture
def job(tmp_path):
    return pack(tmp_path, mixed_table()[0], id="id", label="label", bits=4)


def test_a_users_pipeline_gets_the_fit_and_bytes_of_the_job(job):
    table, _ = mixed_table()
    elements = [table.slice(0, 0), table.slice(0, 100), *table.slice(100).to_batches(130)]
    options = beam.options.pipeline_options.PipelineOptions(
        [], direct_num_workers=2, direct_running_mode="multi_threading"
    )
    with beam.Pipeline(FnApiRunner(), options) as pipeline:
        batches = pipeline | beam.Create(elements)
        fitted = batches | FitQuantizer(id="id", label="label", bits=4)
        packed = batches | Quantize(fitted, drop=["label"])
        assert_that(fitted | beam.Map(lambda fit: fit.fit_id), equal_to([job.fit.fit_id]), label="fit")
        assert_that(
            packed | beam.FlatMap(id_and_bytes), equal_to(list(id_and_bytes(job.take(["id", "packed"])))), label="rows"
        )
        assert_that(
            packed | beam.Map(lambda batch: batch.num_columns) | beam.Distinct(), equal_to([2]), label="columns"
        )


def test_quantize_takes_an_earlier_output(tmp_path, job):
    with beam.Pipeline(FnApiRunner()) as pipeline:
        packed = pipeline | beam.Create([mixed_table()[0].select(["emb", "id", "b", "a"])]) | Quantize(tmp_path / "out")
        assert_that(packed | beam.FlatMap(id_and_bytes), equal_to(list(id_and_bytes(job.take(["id", "packed"])))))


@pytest.mark.parametrize(
    ("elements", "message"),
    [
        ([], "no rows to fit"),
        ([pa.table({"a": [0.0, 1e39]})], "row 1, column 'a'"),
        ([np.zeros(3)], "one row or one feature"),
        ([(1.0, 2.0)], "names no columns"),
    ],
)
def test_bad_elements_are_explained(elements, message):
    with pytest.raises(Exception, match=message), beam.Pipeline(FnApiRunner()) as pipeline:
        _ = pipeline | beam.Create(elements) | FitQuantizer()


def test_options_are_checked_at_once():
    with pytest.raises(ConfigError, match="Did you mean 'bits'"):
        FitQuantizer(bitz=4)


@pytest.mark.parametrize("table", [nested_table(), pa.table({"id": [1, 2, 3], "x": [None, [1.0, 2], [3.0, 5]]})])
def test_single_rows_with_structs_or_a_null_first_vector(tmp_path, table):
    expected = list(id_and_bytes(pack(tmp_path, table).take(["id", "packed"])))
    with beam.Pipeline(FnApiRunner()) as pipeline:
        batches = pipeline | beam.Create(table.to_batches(1), reshuffle=False)
        assert_that(batches | Quantize(batches | FitQuantizer()) | beam.FlatMap(id_and_bytes), equal_to(expected))


def test_a_feature_that_only_later_batches_have_is_not_dropped():
    with pytest.raises(Exception, match="differ in their features"), beam.Pipeline(FnApiRunner()) as pipeline:
        batches = [pa.table({"a": [1.0]}), pa.table({"a": [1.0], "b": [2.0]})]
        _ = pipeline | beam.Create(batches, reshuffle=False) | FitQuantizer()
