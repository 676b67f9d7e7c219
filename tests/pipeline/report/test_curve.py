import numpy as np
import pytest

from featpack.pipeline.report import curve
from featpack.storage import Output
from support.data import normal, vectors
from support.report import charts, clustered, packed, prose, report, shop


def own_points(page):
    return [point for point in charts(page)[0]["curve"] if point["own"]]


@pytest.mark.parametrize(
    ("options", "larger"),
    [
        ({"bytes_per_row": 4}, {"bytes_per_row": 8}),
        ({"scheme": "trellis", "bits": 2}, {"scheme": "trellis", "bits": 4}),
        ({"scheme": "means", "bytes_per_row": 4}, {"scheme": "means", "bytes_per_row": 8}),
        ({"goal": "model", "bits": 2}, {"goal": "model", "bits": 4}),
        ({"scheme": "gigl", "bits": 2}, {"scheme": "gigl", "bits": 4}),
    ],
    ids=str,
)
def test_the_run_s_own_line_predicts_a_run_of_twice_the_bytes(tmp_path, options, larger):
    x = clustered(600)
    table = {f"f{j}": x[:, j] for j in range(16)} if "goal" in options else {"x": vectors(x)}
    points = {point["bytes"]: point for point in own_points(report(packed(tmp_path / "a", table, **options)))}
    assert {2, 4, 8} <= points.keys()
    actual = Output(packed(tmp_path / "b", table, **larger)).table().read_quality()
    assert points[8]["error"] == pytest.approx(actual.error, rel=0.05)
    if "goal" not in options:
        assert points[8]["held_out_error"] == pytest.approx(actual.held_out_nmse, rel=0.05)


@pytest.mark.parametrize("options", [{}, {"columns": {"y": {"bits": 8}}, "log_scale": ["y"]}], ids=str)
def test_a_wide_table_s_estimates_match_a_run(tmp_path, options):
    x = normal(200, 600)
    x[:, ::3] = np.exp(x[:, ::3])
    table = {"x": vectors(x[:, :500]), "y": vectors(np.exp(x[:, 500:]))}
    page = report(packed(tmp_path / "a", table, bits=4, raw=["x[1]"], **options))
    (point,) = (point for point in own_points(page) if point["flags"] == "--scheme clip --bits 2")
    actual = Output(packed(tmp_path / "b", table, bits=2, raw=["x[1]"], **options)).table()
    assert point["bytes"] == actual.entry.bytes_per_row
    assert point["error"] == pytest.approx(actual.read_quality().error, rel=0.05)
    assert "are estimated from 25" in prose(page)


def test_the_page_says_what_the_curve_leaves_out(tmp_path, monkeypatch):
    text = prose(report(packed(tmp_path / "a", shop(300), bits=4, columns={"age": {"range": "minmax"}})))
    assert "Left out: pca, auto. Rotations often lose far less, but predicting them takes a row sample" in text
    assert "sets a clip range, which the means scheme does not use" in text
    output = packed(tmp_path / "b", {"x": vectors(clustered(300))}, bytes_per_row=4)
    for limit, reason in ("_MAX_SAMPLE_VALUES", "on a sample of 300 rows"), ("_MAX_ROTATED", "for 16 features"):
        monkeypatch.setattr(curve, limit, 8)
        page = report(output)
        assert [point["bytes"] for point in own_points(page)] == [4, 8]
        assert "Left out: --scheme auto --bytes-per-row 2" in prose(page)
        assert f"That is slow to fit {reason}." in prose(page)
