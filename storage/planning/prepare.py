"""Saving a job's plan and any reused fit in its folder, or finding those of an earlier attempt."""

from collections.abc import Mapping
from copy import copy
from importlib.metadata import version
from typing import cast

from ...quantization.base.options import FitOptions
from ..filesystems import files
from ..job.folder import JOB_DIGITS, Fitted, JobFile, JobFolder, removed
from ..job.plan import Plan, parse_plan
from ..job.publish import publish
from ..output.manifest import MANIFEST, Manifest, fit_arrays_path
from ..sources.chunks.memory import MemorySource
from .appending import SourceMaker
from .config import JobConfig
from .job import Job, digest, next_folder
from .pending import PendingTable, pending_job

# Increment this when a plan's meaning changes, so that a job begun by older code starts afresh.
_PLAN_REVISION = 4


def prepare(
    config: JobConfig,
    workers: int,
    pack: bool,
    collect: FitOptions | None = None,
    *,
    sources: Mapping[str, SourceMaker] | None = None,
    name: str | None = None,
) -> Job | Manifest:
    """Plan a job and save the plan. Returns the manifest instead if the output already holds the job's result.

    Without `pack` the job only fits. `collect` names a scheme whose statistics pass 1 gathers in place of the table's.
    `sources` take the place of the tables' `input`. `name` is that of a job which has staged rows in its folder.
    Raises `ConfigError` or `DataError`, before anything is written.
    """
    pending = pending_job(config, pack, collect, sources)
    output, current, base, config = pending.output, pending.current, pending.base, pending.config
    if base:
        JobFolder(output, base.manifest.job).confirm()
    if base and not pending.tables:
        publish(output, base.manifest)
        return base.manifest
    tables, request, fitting = pending.tables, pending.request, pending.fitting
    checksum = None if current is None else files.checksum(current)
    folder = JobFolder(
        output, name or digest([version("featpack"), _PLAN_REVISION, request, fitting, checksum])[:JOB_DIGITS]
    )
    while _is_expired(folder):  # Its shards would not fit together with those of a new plan.
        folder = next_folder(folder)
    # Planned before anything is written, so that a mistake in the options leaves no folder behind.
    planned = None if folder.read(folder.plan) else pending.plan(folder.job, workers)
    while _is_expired(folder) or not folder.enter("running"):
        if name:
            raise removed("by `featpack clean`")
        folder = next_folder(folder)
    if folder.read(folder.plan) is None:
        folder.claim(
            folder.plan, planned if planned and planned.job == folder.job else pending.plan(folder.job, workers)
        )
    if folder.read(folder.result):
        if folder.read(MANIFEST) != current:  # The same job, started twice, has just finished and wants its result.
            return prepare(config, workers, pack, collect, sources=sources, name=name)
        folder.delete(folder.result)
    content = files.read_bytes(folder.path(folder.plan))
    plan = parse_plan(content)
    if plan.edit and current:
        folder.write(folder.previous_manifest, current)
    for table_plan, table in zip(plan.tables, tables, strict=True):
        if isinstance(table.source, MemorySource):
            table.source.empty_is_missing = cast(MemorySource, table_plan.source).empty_is_missing
            table_plan.attach(table.source)
    unfitted = [index for index, table in enumerate(tables) if not _install_fit(plan, index, table)]
    return Job(plan, files.checksum(content), unfitted)


def _is_expired(folder: JobFolder) -> bool:
    content = folder.read(folder.plan)
    return content is not None and any(table.source.is_expired() for table in parse_plan(content).tables)


def _install_fit(plan: Plan, index: int, table: PendingTable) -> bool:
    """Save a reused fit where pass 2 looks for it. Returns whether the table now has a fit, from any attempt."""
    folder, spec = plan.folder, plan.tables[index].spec
    if folder.read(folder.fitted(index)):
        saved = folder.read_fitted(index)
        needed = filter(None, (saved.fit, fit_arrays_path(saved.fit), saved.summaries))
        if all(files.filesystem(folder.output).stat(folder.path(path)) for path in needed):
            return True
        folder.delete(folder.fitted(index))
    if table.reused is None:
        return False
    # The output's fit must serve this input too, so it gains this job's bfloat16 columns.
    fit = copy(table.reused.fit)
    fit.bfloat16 = spec.bfloat16
    stored = table.existing.fit() if table.existing else None
    # It also gains its marginals, since the run that they are recovered from may be replaced or deleted.
    is_complete = stored and stored.bfloat16 == fit.bfloat16 and (stored.has_marginals or not fit.profiles)
    if table.existing and is_complete:
        fitted = Fitted(fit=table.existing.entry.fit)
    else:
        fitted = Fitted(fit=folder.write_fit(index, fit))
    if table.reused.statistics and not plan.pack:
        fitted.summaries = folder.name(JobFile.PASS_1_SUMMARIES, table=index)
        folder.write_statistics(fitted.summaries, table.reused.statistics)
    folder.claim(folder.fitted(index), fitted)
    return True
