"""A finished job leaves no scratch files, and an append leaves one copy of the merged statistics."""

import numpy as np
import pytest

from featpack.storage import ManifestError, Output
from featpack.storage.job import commit
from featpack.storage.job.folder import JobFile, JobFolder
from featpack.storage.tools.verify import verify
from support.disk import scratch_files
from support.operations import assert_holds, before_call, day, interrupt, pack, save


@pytest.mark.parametrize("next_job", ["the same", "an append"])
def test_the_scratch_of_a_job_that_stopped_just_after_its_commit_goes_with_the_next(tmp_path, monkeypatch, next_job):
    source, output = save(tmp_path / "in", day(1, v=[[1.0], *[[1.0, 2.0]] * 399])), tmp_path / "out"
    before_call(monkeypatch, commit, "publish", interrupt)
    pack(source, output, "--on-bad-row", "skip", status=1)
    folder = JobFolder(str(output), Output(output).manifest.job)
    folder.write(folder.name(JobFile.STOP_MARKER, token="abc123"), b"")
    folder.write(f"{folder.root}/0/.0123456789ab.tmp", b"half a shard")
    folder.write(mine := f"{folder.root}/0/notes.txt", b"")
    assert len(scratch_files(output, folder.job)) > 10
    listed = Output(output).manifest.listed_paths()
    if next_job == "the same":
        pack(source, output, "--on-bad-row", "skip")
    else:
        pack(save(tmp_path / "more", day(2, v=[[1.0, 2.0]] * 400)), output, "--append")
    assert scratch_files(output, folder.job) - listed == {mine}
    assert verify(Output(output)) == []


def test_a_reader_of_an_older_version_has_its_statistics_after_the_merged_ones_are_removed(tmp_path):
    output = tmp_path / "out"
    for number in (1, 2):
        pack(save(tmp_path / str(number), day(number)), output, "--append", "--run-name", number)
    older = Output(output).table()
    statistics, means, quality = older.statistics(), older.class_means(), older.quality()
    job = pack(save(tmp_path / "3", day(3)), output, "--append", "--run-name", 1)["job"]
    assert [path.parts[-4] for path in output.rglob("all-summaries.npz")] == [job]
    assert not (output / older.entry.class_means).exists() and scratch_files(output, job) == set()
    np.testing.assert_array_equal(older.statistics().features.sketch.bins, statistics.features.sketch.bins)
    assert (older.class_means(), older.quality(), verify(older.output)) == (means, quality, [])
    assert_holds(output, day(3), day(2))

    current = Output(output).table()
    (output / current.entry.summaries).unlink()
    assert "is absent" in verify(current.output)[0]
    with pytest.raises(ManifestError, match="is absent"):
        current.statistics()
