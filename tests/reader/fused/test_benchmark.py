"""The logic of `make bench-gpu`. No time is judged."""

import pytest
import torch

from featpack.reader import FeatureStore
from support.data import ROOT

pytestmark = pytest.mark.slow
SMALL = ["--rows", "500", "--width", "8", "--batches", "3", "20", "--rounds", "1"]


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import gpu

    return gpu


def test_it_says_when_there_is_no_device(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no CUDA device"):
        gpu.main([])


def test_it_reports_each_comparison_and_judges_only_a_gpu(gpu, device, launches, capsys):
    gpu.main([*SMALL, "--device", str(device)])
    report = capsys.readouterr().out
    assert report.count("| 3 rows: ") == report.count("| 20 rows: ") == 6 and launches
    assert ("dry run" in report) == (">= 1.5" not in report) == (device.type == "cpu")


def test_it_refuses_to_time_wrong_rows(gpu, monkeypatch):
    monkeypatch.setattr(FeatureStore, "gather", lambda store, rows, *_, **__: store[rows.flip(0)])
    with pytest.raises(AssertionError, match="non_blocking"):
        gpu.main([*SMALL, "--device", "cpu"])
