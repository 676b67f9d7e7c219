"""Running the same job again, after it finished or after it stopped."""

import shutil

import numpy as np
import pytest

from featpack.storage import Output
from featpack.storage.passes import write
from featpack.transforms.scan import ScanUnit
from support.data import normal
from support.operations import (
    SHARDS,
    assert_holds,
    before_call,
    count_calls,
    day,
    featpack,
    interrupt,
    pack,
    save,
    snapshot,
)


@pytest.mark.parametrize("flags", [[], ["--overwrite"], ["--append"], ["--append", "--run-name", "monday"]])
def test_a_finished_job_succeeds_again_and_writes_nothing(source, tmp_path, flags):
    first, before = pack(source, tmp_path / "out", "--bits", 4, *flags), snapshot(tmp_path / "out")
    assert pack(source, tmp_path / "out", "--bits", 4, "--workers", 2, *flags) == first
    assert snapshot(tmp_path / "out") == before


def test_a_finished_fit_and_a_job_under_it_succeed_again(source, tmp_path):
    for _ in range(2):
        featpack("fit", "--input", source, "--output", tmp_path / "fit")
        pack(source, tmp_path / "out", "--fit", tmp_path / "fit")
    assert [len(list((tmp_path / name / "jobs").iterdir())) for name in ("fit", "out")] == [1, 1]


def test_other_options_or_changed_input_do_not_pass_for_the_finished_job(source, tmp_path):
    pack(source, tmp_path / "out")
    assert "--overwrite" in pack(source, tmp_path / "out", "--bits", 4, status=2)["message"]
    save(source, day(2))
    assert "other input" in pack(source, tmp_path / "out", status=2)["message"]
    assert_holds(tmp_path / "out", day(1))
    pack(source, tmp_path / "out", "--overwrite")
    assert_holds(tmp_path / "out", day(2))


def test_a_file_of_labels_counts_as_input_and_only_for_its_own_run(tmp_path):
    def job(name, *flags, status=0):
        return featpack("run", "--input", tmp_path / f"{name}.npy", "--output", tmp_path / "out", *flags, status=status)

    for name, array in {"first": normal(20, 3), "second": normal(20, 3), "labels": np.zeros(20, int)}.items():
        np.save(tmp_path / f"{name}.npy", array)
    job("first", "--label-file", tmp_path / "labels.npy")
    np.save(tmp_path / "labels.npy", np.ones(20, int))
    job("first", "--label-file", tmp_path / "labels.npy", status=2)
    assert "differ in the columns label" in job("second", "--append", status=3)["message"]


@pytest.mark.parametrize("victim", ["shard", "fit", "manifest"])
def test_a_damaged_output_does_not_pass_for_finished_and_overwrite_repairs_it(source, tmp_path, victim):
    pack(source, tmp_path / "out")
    entry = Output(tmp_path / "out").table().entry
    path = {"shard": entry.shards[1].path, "fit": entry.fit, "manifest": "manifest.json"}[victim]
    (tmp_path / "out" / path).write_bytes(b"")
    assert "damaged" in pack(source, tmp_path / "out", status=2)["message"]
    pack(source, tmp_path / "out", "--overwrite")
    assert_holds(tmp_path / "out", day(1))


def test_a_stopped_job_keeps_its_fit_and_its_finished_shards(source, tmp_path, monkeypatch):
    before_call(monkeypatch, write, "_pack", interrupt, call=3)
    pack(source, tmp_path / "out", status=1)
    scanned, packed = count_calls(monkeypatch, ScanUnit, "work"), count_calls(monkeypatch, write, "_pack")
    resumed = pack(source, tmp_path / "out", "--workers", 2)
    assert (len(scanned), len(packed)) == (0, SHARDS - 2)
    assert_holds(tmp_path / "out", day(1))
    whole = pack(source, tmp_path / "whole")
    assert (resumed["fit_id"], resumed["class_means"].keys()) == (whole["fit_id"], whole["class_means"].keys())
    assert resumed["nmse"] == pytest.approx(whole["nmse"])


@pytest.mark.parametrize("pattern", ["part-00000-*.arrow", "part-00000-*.npz", "fit-*/fit.npz", "pass1-*.npz"])
def test_saved_work_that_has_gone_is_done_again(source, tmp_path, monkeypatch, pattern):
    before_call(monkeypatch, write, "_pack", interrupt, call=3)
    pack(source, tmp_path / "out", status=1)
    next((tmp_path / "out").glob(f"jobs/*/0/{pattern}")).unlink()
    pack(source, tmp_path / "out")
    assert_holds(tmp_path / "out", day(1))


@pytest.mark.parametrize("flags", [[], ["--append"]])
def test_a_stopped_job_is_not_resumed_under_other_options(source, tmp_path, monkeypatch, flags):
    before_call(monkeypatch, write, "_pack", interrupt, call=3)
    pack(source, tmp_path / "out", "--bits", 8, *flags, status=1)
    assert pack(source, tmp_path / "out", "--bits", 2, *flags)["bytes_per_row"] == 1


def test_a_job_runs_again_once_its_manifest_is_deleted(source, tmp_path):
    pack(source, tmp_path / "out")
    (tmp_path / "out/manifest.json").unlink()
    pack(source, tmp_path / "out")
    assert_holds(tmp_path / "out", day(1))


def test_a_moved_output_takes_more_rows(source, tmp_path):
    pack(source, tmp_path / "out")
    shutil.move(tmp_path / "out", tmp_path / "moved")
    pack(save(tmp_path / "more", day(2)), tmp_path / "moved", "--append")
    assert_holds(tmp_path / "moved", day(1), day(2))
    assert not (tmp_path / "out").exists()
