"""Removing what jobs have left in an output: files that the manifest does not list and that featpack wrote."""

import json
import math
import time
from collections import defaultdict
from dataclasses import dataclass, field

from ..access.cache import remove_stale
from ..errors import ManifestError
from ..filesystems import files
from ..filesystems.files import FileStat
from ..output.folder import Output
from ..output.manifest import MANIFEST
from ..output.sizes import file_sizes
from .folder import JOBS, JobFolder, job_of, stage_of
from .publish import PUBLISHED_NAME, publish_shards
from .scratch import remove_empty_folders

# A job that is about to swap the manifest must not lose a shard, whatever --older-than says.
_COMMIT_SECONDS = 600
_REPORT_TITLE, _TITLE_BYTES = " · featpack report</title>".encode(), 4096


@dataclass
class Cleaned:
    """What `clean` removed, or with `dry_run` would remove."""

    removed: list[FileStat] = field(default_factory=list)
    spared: list[str] = field(default_factory=list)
    """The unfinished jobs that were left alone."""
    folder_bytes: int | None = None
    """The size of all the files that are left in the folder. None if it cannot be listed."""


def clean(folder: str, *, older_than: float | None = None, dry_run: bool = False) -> Cleaned:
    """Remove the job files that the manifest does not list, and stale caches. Safe beside running jobs.

    An unfinished job is removed only if it has written nothing for `older_than` seconds. Once rows have been
    deleted, earlier reports go too, and so do the jobs that a later commit has overtaken. Raises `ManifestError` if the
    folder is not an output.
    """
    folder = files.absolute(folder).removesuffix(f"/{MANIFEST}")
    system, cleaned, jobs = files.filesystem(folder), Cleaned(), _files_by_job(folder)
    # In this order, a job that is seen to have committed is in the manifest unless a later one has replaced it.
    states = {job: job.read(job.state) for job in jobs}
    manifest_file = system.stat(f"{folder}/{MANIFEST}")
    output = Output(folder) if manifest_file else None
    if not (output or jobs):
        raise ManifestError(f"{folder} has no {MANIFEST} and no unfinished job: it is not an output.")
    listed = output.manifest.listed_paths() if output else set()
    in_use = {*map(job_of, listed), output.manifest.job if output else None}
    erases = output is not None and output.manifest.has_deletions
    for job, found in jobs.items():
        unlisted = {path: file for path, file in found.items() if path not in listed}
        if job.job in in_use:
            unlisted = {path: file for path, file in unlisted.items() if not job.is_record(path)}
        elif not (
            (
                _is_over(job, states[job], list(found.values()), older_than, output is not None)
                or (erases and output and _is_overtaken(job, output))
            )
            and (dry_run or job.change_stage(states[job], "removing"))
        ):
            cleaned.spared.append(job.job)
            continue
        cleaned.removed += unlisted.values()
        if not dry_run:
            _remove(job, list(unlisted), whole=job.job not in in_use)
    if output and manifest_file:
        # A job that was killed just after its commit has not yet withdrawn the shards that it replaced.
        withdrawn = [
            output.path(path)
            for path in output.manifest.withdrawn
            if PUBLISHED_NAME.fullmatch(path) and path not in listed
        ]
        stale = [file for file in files.parallel_map(system.stat, withdrawn) if file]
        stale += _old_reports(folder, manifest_file.modified) if erases else []
        files.parallel_map(system.delete, [] if dry_run else [file.path for file in stale])
        cleaned.removed += stale
        if stale and not dry_run:  # Otherwise a glob would find neither the old shards nor the new ones.
            publish_shards(folder, output.manifest, {path for found in jobs.values() for path in found})
        # A reader of an earlier version may have indexed a deleted id at any time.
        cleaned.removed += remove_stale(output, math.inf if erases else manifest_file.modified, dry_run)
    if (left := file_sizes(folder)) is not None:
        gone = {file.path for file in cleaned.removed} if dry_run else set()
        cleaned.folder_bytes = sum(size for path, size in left.items() if path not in gone)
    return cleaned


def _files_by_job(folder: str) -> dict[JobFolder, dict[str, FileStat]]:
    """The files that jobs wrote, by their path in the output. They are known by their names."""
    jobs: dict[JobFolder, dict[str, FileStat]] = defaultdict(dict)
    for file in files.filesystem(folder).walk(f"{folder}/{JOBS}"):
        path = file.path.removeprefix(f"{folder}/")
        if name := job_of(path):
            job = JobFolder(folder, name)
            if job.is_job_file(path):
                jobs[job][path] = file
    return jobs


def _is_over(
    job: JobFolder, state: bytes | None, found: list[FileStat], older_than: float | None, has_manifest: bool
) -> bool:
    """Whether a job that the manifest does not list was replaced, or has been idle for long enough."""
    stage = stage_of(state)
    if stage == "removing" or (stage == "committed" and has_manifest):
        return True
    if older_than is None:
        return False
    resumed = files.filesystem(job.output).stat(job.path(job.state))  # It may have since the folder was listed.
    idle = max(time.time() - max(file.modified for file in [*found, *filter(None, [resumed])]), 0)
    return idle >= (max(older_than, _COMMIT_SECONDS) if stage == "committing" else older_than)


def _is_overtaken(job: JobFolder, output: Output) -> bool:
    """Whether the job started from an earlier manifest, so that it can never commit."""
    plan = job.read(job.plan)
    return plan is not None and json.loads(plan)["base"] != files.checksum(output.content)


def _old_reports(folder: str, committed: float) -> list[FileStat]:
    """The pages that `featpack report` wrote into the folder before the last commit. They are known by their title."""
    system = files.filesystem(folder)

    def is_report(file: FileStat) -> bool:
        with system.open(file.path) as page:
            return _REPORT_TITLE in page.read(_TITLE_BYTES)

    pages = (file for file in system.walk(folder) if file.path.lower().endswith((".html", ".htm")))
    return [page for page in pages if page.modified <= committed and is_report(page)]


def _remove(job: JobFolder, paths: list[str], whole: bool) -> None:
    """The state goes last, so that no job enters a folder that is half removed."""
    last = [job.state, *([] if files.is_remote(job.output) else [files.lock_path(job.state)])] if whole else []
    files.parallel_map(job.delete, [path for path in paths if path not in last])
    for path in last:
        job.delete(path)
    remove_empty_folders(job, [*paths, *last])
