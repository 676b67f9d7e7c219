import numpy as np
import pytest

from featpack.quantization.quality import damage
from featpack.storage import RowStore
from support.data import normal
from support.report import by_name, packed, prose, report

LABEL = np.arange(4000) % 2
NOISE = normal(4000, 1)[:, 0]


def gap(values):
    return values[LABEL == 1].mean(dtype=np.float64) - values[LABEL == 0].mean(dtype=np.float64)


@pytest.mark.parametrize(
    ("values", "options", "least", "most"),
    [
        pytest.param(NOISE + 0.3 * LABEL, {"bits": 1}, 0.4, 0.8, id="shrank"),
        pytest.param(0.45 + 0.1 * LABEL + 0.01 * NOISE, {"bits": 2, "range": (-1, 2)}, 2, 20, id="grew"),
        pytest.param(np.where(LABEL, np.where(NOISE > 2, 200, -1), 1), {"range": (-1, 1)}, -2, -0.1, id="reversed"),
    ],
)
def test_separation_kept_is_the_share_of_the_gap_that_remains(tmp_path, values, options, least, most):
    output = packed(tmp_path, {"label": LABEL, "a": values.astype("f4")}, label="label", **options)
    share = gap(RowStore(output).decode(slice(None))[:, 0]) / gap(values.astype("f4"))
    assert least < share < most
    assert by_name(page := report(output))["a"]["kept"] == pytest.approx(share, rel=1e-3)
    assert f"Separation kept {share:.2%}" in prose(page)


def test_equal_class_means_have_no_separation_to_keep(tmp_path):
    table = {"label": LABEL, "same": np.repeat(NOISE[:2000], 2), "apart": NOISE + LABEL}
    rows = by_name(report(packed(tmp_path, table, label="label")))
    assert rows["same"]["kept"] is None and rows["apart"]["kept"] == pytest.approx(1, abs=0.01)


def test_the_page_says_when_there_are_too_many_classes_to_measure_it(tmp_path, monkeypatch):
    monkeypatch.setattr(damage, "_MAX_CLASS_CELLS", 3)
    page = report(packed(tmp_path, {"label": np.arange(4000) % 4, "a": NOISE + LABEL}, label="label"))
    assert by_name(page)["a"]["kept"] is None and "The classes explain" in prose(page)
    assert "separation kept were not measured for this label: it has too many classes (over 3," in prose(page)
