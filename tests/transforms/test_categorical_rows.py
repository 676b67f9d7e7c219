"""Categorical columns in a user's own pipeline."""

import apache_beam as beam
import pyarrow as pa
import pytest
from apache_beam.testing.util import assert_that, equal_to

from featpack.storage import RowStore, load_fit, pack
from featpack.transforms import FitQuantizer, Quantize, WritePacked, quantize
from support.categories import clicks

OPTIONS = {"id": "id", "categorical": "country,shop,tags", "max_categories": {"shop": 10}}
NAMES = ["id", "country", "shop", "tags"]


@pytest.fixture
def expected(tmp_path):
    pack(clicks(), tmp_path / "expected", **OPTIONS)
    return RowStore(tmp_path / "expected")


@pytest.mark.parametrize("reuses_fit", [False, True])
def test_write_packed(tmp_path, expected, reuses_fit):
    rows = [{key: value for key, value in row.items() if value is not None} for row in clicks().to_pylist()]
    options = {"id": "id", "fit": tmp_path / "expected"} if reuses_fit else OPTIONS
    with beam.Pipeline("FnApiRunner") as pipeline:
        pipeline | beam.Create(rows) | WritePacked(tmp_path / "out", **options)
    assert load_fit(tmp_path / "out").fit_id == expected.fit.fit_id
    assert RowStore(tmp_path / "out").take(NAMES).sort_by("id") == expected.take(NAMES)


@pytest.mark.parametrize("as_rows", [False, True])
def test_fit_and_quantize(expected, monkeypatch, as_rows):
    monkeypatch.setattr(quantize, "MAX_HELD_BYTES", 0)
    with beam.Pipeline("FnApiRunner") as pipeline:
        rows = pipeline | beam.Create(clicks().to_pylist() if as_rows else clicks().to_batches(37))
        fit = rows | FitQuantizer(**OPTIONS)
        assert_that(fit | beam.Map(lambda fit: fit.fit_id), equal_to([expected.fit.fit_id]), "fit")
        coded = rows | Quantize(fit) | beam.FlatMap(lambda batch: pa.table(batch).select(NAMES).to_pylist())
        assert_that(coded, equal_to(expected.take(NAMES).to_pylist()), "rows")
