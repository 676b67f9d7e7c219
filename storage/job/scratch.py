"""Removing a committed job's scratch files."""

import contextlib
import time
from collections.abc import Iterable
from pathlib import Path

from ..filesystems import files
from ..output.manifest import Manifest
from .folder import JobFolder, job_of

# A record's temporary file that is newer than this may be another attempt's write in progress.
_WRITE_SECONDS = 60


def remove_scratch(output: str, manifest: Manifest) -> None:
    """Remove what the manifest's job wrote and it does not list, other than the job's records.

    No reader has seen those files, and no later manifest lists them. So this is safe to repeat at any time. Another
    attempt at the job may lose its files, and then finds that the job is committed.
    """
    folder, listed = JobFolder(output, manifest.job), {*manifest.listed_paths(), manifest.previous}
    if job_of(folder.plan) != manifest.job:
        return
    scratch = []
    for file in files.filesystem(output).walk(folder.path(folder.root)):
        path = file.path.removeprefix(folder.path(""))
        if path in listed or not folder.is_job_file(path) or folder.is_record(path):
            continue
        if not folder.is_temporary_record(path) or time.time() - file.modified > _WRITE_SECONDS:
            scratch.append(path)
    files.parallel_map(folder.delete, scratch)
    remove_empty_folders(folder, scratch)


def remove_empty_folders(job: JobFolder, removed: Iterable[str]) -> None:
    """On a local disk, remove the job's folders that have become empty by losing these files."""
    if not files.is_remote(job.output):
        parents = {parent for path in removed for parent in Path(path).parents if parent.is_relative_to(job.root)}
        for parent in sorted(parents, reverse=True):
            with contextlib.suppress(OSError):  # It is not empty.
                Path(job.output, parent).rmdir()
