"""The last step of a job: account for every row, and replace the manifest if it is the one the job started from."""

import json
import shutil
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, Protocol

from ...quantization.errors import DataError, FeatpackError, listing
from ...quantization.statistics.summary import Summary
from ..errors import ManifestError
from ..filesystems import files
from ..output.folder import Output, OutputTable
from ..output.manifest import MANIFEST, History, Manifest, TableEntry
from ..sources import Source
from .entry import EntryWriter, first_reject_message
from .folder import Fitted, JobFile, JobFolder, Receipt, job_of, new_attempt, removed, stage_of
from .plan import Plan, TablePlan
from .publish import publish, retired, withdrawn
from .scratch import remove_scratch

Parts = Mapping[int, Mapping[str, Summary]]


class Revision(Protocol):
    """Applies a plan's edit to the manifest."""

    def history(self, table: OutputTable, history: History) -> History:
        """The runs of a table to which the job adds one."""

    def entries(self, base: Output) -> dict[str, TableEntry]:
        """The entries of the other tables that change."""


class _Base(Output):
    """The output that a job adds to. It can read the job's own files too, which have no checksums yet."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.output)
        self._job = plan.job
        if not plan.starts_from(self.content):
            raise FileNotFoundError(MANIFEST)

    def _check(self, relative: str, checksum: str | None) -> None:
        if job_of(relative) != self._job:
            super()._check(relative, checksum)
        elif checksum is None:
            raise FileNotFoundError(self.path(relative))


def check_bad_share(table: TablePlan, rejected: int, read: int, example: str) -> None:
    """Raise `DataError` if more rows were rejected than --max-bad-share allows."""
    if rejected > table.max_bad_share * read:
        raise DataError(
            f"{rejected:,} of {read:,} rows are bad, over the {table.max_bad_share:g} that --max-bad-share allows. "
            f"The first: {example}"
        )


def no_rows(source: Source[Any]) -> DataError:
    """The error for an input that turns out to be empty."""
    return DataError(f"the input has no rows: {listing(fragment.path for fragment in source.fragments)}.")


def commit(plan: Plan, receipts: Sequence[Receipt], parts: Parts, revision: Revision | None = None) -> Manifest:
    """Publish a job's work and return the new manifest. Running this twice, even at once, is harmless.

    `parts` holds each table's merged summaries from pass 2. Raises `DataError` if the rows do not add up, `GateError`
    if a gate fails, and `FeatpackError` if another job has changed the output.
    """
    folder, swapped = plan.folder, False
    start = folder.read(MANIFEST)
    # An edit comes without its revision only if it is known to be committed, perhaps with nothing to change.
    if plan.starts_from(start) and (revision or not plan.edit):
        if before := _parse(start):  # Its job may have been killed just after its commit.
            remove_scratch(plan.output, before)
        try:
            manifest = _manifest(plan, before, receipts, parts, revision)
            if before and plan.edit and manifest.tables == before.tables:
                return _leave_unchanged(plan, before)
            swapped = _swap(folder, start, manifest)
        except FileNotFoundError as error:
            if folder.read(MANIFEST) == start:  # Otherwise another attempt has committed, and cleared its scratch.
                raise removed(error) from None
    latest = _parse(folder.read(MANIFEST))
    if latest is None or not (swapped or _holds(latest, plan)):
        folder.enter("running")
        raise overtaken(plan)
    publish(plan.output, latest)
    folder.enter("committed")
    return latest


def is_committed(plan: Plan) -> bool:
    """Whether the output's manifest lists this job's work."""
    latest = _parse(plan.folder.read(MANIFEST))
    return latest is not None and _holds(latest, plan)


def is_overtaken(plan: Plan) -> bool:
    """Whether the manifest is no longer the one that the job started from."""
    return not plan.starts_from(plan.folder.read(MANIFEST))


def overtaken(plan: Plan) -> FeatpackError:
    """The error for a job that has lost a race."""
    return FeatpackError(
        f"another job changed {plan.output} while this one ran, so this one published nothing. "
        "Run it again to start from what is there now."
    )


def _holds(manifest: Manifest, plan: Plan) -> bool:
    """An edit may leave no file of its own, and may even find nothing to change."""
    if plan.job == manifest.job or plan.job in map(job_of, manifest.listed_paths()):
        return True
    return plan.edit is not None and stage_of(plan.folder.read(plan.folder.state)) == "committed"


def _leave_unchanged(plan: Plan, manifest: Manifest) -> Manifest:
    plan.folder.enter("committed")
    remove_scratch(plan.output, manifest.model_copy(update={"job": plan.job}))
    return manifest


def _parse(content: bytes | None) -> Manifest | None:
    try:
        return None if content is None else Manifest.parse(content, MANIFEST)
    except ManifestError:  # --overwrite may replace a damaged manifest.
        return None


def _swap(folder: JobFolder, start: bytes | None, manifest: Manifest) -> bool:
    """At this stage `clean` keeps away from the folder, so what is found there now is still there after the swap."""
    if not folder.enter("committing"):
        raise FileNotFoundError("by `featpack clean`")
    written = {path for path in manifest.listed_paths() if job_of(path) == folder.job}
    if absent := written - folder.contents():
        folder.enter("running")
        raise FileNotFoundError(listing(sorted(absent), 3))
    return files.filesystem(folder.output).swap(folder.path(MANIFEST), start, manifest.to_bytes())


def _manifest(
    plan: Plan, before: Manifest | None, receipts: Sequence[Receipt], parts: Parts, revision: Revision | None
) -> Manifest:
    folder, receipts = plan.folder, plan.in_unit_order(receipts)
    base = _Base(plan) if plan.append and before else None
    tables, checksums = (dict(base.manifest.tables), dict(base.manifest.checksums)) if base else ({}, {})
    for index, table in enumerate(plan.tables):
        table_receipts = [receipt for receipt in receipts if plan.units[receipt.unit].table == index]
        fitted, attempt = folder.read_fitted(index), new_attempt()
        rejects = _join_rejects(folder, table_receipts, folder.name(JobFile.REJECTS, table=index, attempt=attempt))
        if plan.pack:
            _check_row_counts(plan, table, fitted, table_receipts, rejects)
        writer = EntryWriter(plan, index, fitted, table_receipts, attempt)
        old = base.table(table.name) if base and table.name in tables else None
        tables[table.name] = writer.entry(parts.get(index, {}), rejects, old, revision.history if revision else None)
        checksums |= writer.checksums
    if base and revision:
        tables |= revision.entries(base)
    listed = sorted({path for table in tables.values() for path in table.metadata_paths()})
    manifest = Manifest(
        format_version=max(_format_version(folder, table) for table in tables.values()),
        featpack_version=version("featpack"),
        job=plan.job,
        request=plan.request,
        rows=sum(table.rows for table in tables.values()),
        config=plan.config,
        tables=tables,
        checksums={path: checksums.get(path) or files.file_checksum(folder.path(path)) for path in listed},
    )
    manifest.withdrawn = withdrawn(plan.output, before, manifest)
    if base:
        manifest.previous, manifest.has_deletions = base.manifest.previous, base.manifest.has_deletions
    if base and plan.edit:
        manifest.previous, manifest.retired = folder.previous_manifest, retired(base.manifest, manifest)
        manifest.has_deletions |= any(edit.ids == "file" or edit.dropped_runs for edit in plan.edit.tables)
    return manifest


def _format_version(folder: JobFolder, table: TableEntry) -> int:
    return max(table.format_version, int(json.loads(files.read_bytes(folder.path(table.fit)))["format_version"]))


def _join_rejects(folder: JobFolder, receipts: list[Receipt], path: str) -> str | None:
    sources, system = [receipt.rejects for receipt in receipts if receipt.rejects], files.filesystem(folder.output)
    if not sources:
        return None
    with system.create(folder.path(path)) as sink:
        for source in sources:
            with system.open(folder.path(source)) as file:
                shutil.copyfileobj(file, sink)
    return path


def _check_row_counts(
    plan: Plan, table: TablePlan, fitted: Fitted, receipts: list[Receipt], rejects: str | None
) -> None:
    """Rows planned = rows counted in pass 1 = rows read in pass 2 = rows written + rows rejected."""
    for receipt in receipts:
        pieces = list(plan.pieces(receipt.unit))
        counts = {"read in pass 2": receipt.read, "written or rejected": receipt.shard.rows + receipt.rejected}
        if fitted.counted:
            counts["counted in pass 1"] = fitted.counted.get(receipt.unit, 0)
        if all(piece.rows is not None for piece in pieces):
            counts["listed by the files"] = sum(piece.rows or 0 for piece in pieces)
        if len(set(counts.values())) > 1:
            found = ", ".join(f"{count:,} {what}" for what, count in counts.items())
            raise DataError(f"the rows of {listing({piece.fragment.path for piece in pieces})} do not add up: {found}.")
    read = sum(receipt.read for receipt in receipts)
    if not read:
        raise no_rows(table.source)
    if rejects:
        path = plan.folder.path(rejects)
        example = f"{first_reject_message(path)} All are in {path}."
        check_bad_share(table, sum(receipt.rejected for receipt in receipts), read, example)
