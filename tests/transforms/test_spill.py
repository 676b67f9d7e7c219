"""Large summaries cross stages as files."""

import pickle

import numpy as np
import pytest

from featpack.storage import Output
from featpack.storage.job import commit
from featpack.transforms import job, spill
from support.data import normal, write_shards
from support.operations import count_calls, featpack

ROWS, CLASSES, LIMIT = 6000, 3000, 20_000


@pytest.fixture
def labelled(tmp_path):
    x = normal(ROWS, 2).round()  # Sums of whole numbers are the same in any order.
    x[::7, 0] = np.nan
    return write_shards(tmp_path / "in", {"a": x[:, 0], "b": x[:, 1], "label": np.arange(ROWS) % CLASSES})


def pack(source, output, *flags):
    featpack("run", "--input", source, "--output", output, "--label", "label", "--workers", 1, *flags)
    table = Output(output).table()
    return table.entry.fit_id, table.output.summaries(table.entry.summaries)


@pytest.mark.parametrize("shards", [2, 20], ids=["large parts", "small parts that add up"])
def test_no_element_is_large_and_the_result_is_the_same(labelled, tmp_path, monkeypatch, shards):
    expected_id, expected = pack(labelled, tmp_path / "inline")
    monkeypatch.setattr(spill, "MAX_INLINE_BYTES", LIMIT)
    monkeypatch.setattr(spill, "_MAX_FILES", 2)
    merges = count_calls(monkeypatch, spill.MergeSpilled, "add_input")
    fit_id, statistics = pack(labelled, tmp_path / "out", "--num-shards", shards)
    elements = [element for _, *pair in merges for element in pair]
    assert len(pickle.dumps(expected.classes)) > 3 * LIMIT > 2 * max(len(pickle.dumps(each)) for each in elements)
    assert max(len(element.paths) for element in elements) <= 2
    assert fit_id == expected_id and statistics.classes.labels == list(range(CLASSES))
    np.testing.assert_array_equal(statistics.classes.means, expected.classes.means)
    assert len(list((tmp_path / "out").rglob("*.npz"))) == len(list((tmp_path / "inline").rglob("*.npz")))


def test_a_repeated_commit_does_not_need_the_files(labelled, tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "MAX_INLINE_BYTES", LIMIT)
    calls = count_calls(monkeypatch, job, "commit")
    pack(labelled, tmp_path / "out")
    with pytest.raises(FileNotFoundError):
        calls[0][2][0]["damage"]
    assert commit.commit(*calls[0]).rows == ROWS
