"""The last step of an edit: a table's runs, shards and metadata as the new manifest lists them."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from ...quantization.errors import FeatpackError
from ..base.records import encode_schema
from ..job.edit import Decision, Rewritten, RunRemoval, TableEdit
from ..job.entry import companions
from ..job.folder import JobFile, job_of, new_attempt
from ..job.metadata import MetadataWriter
from ..job.plan import Plan
from ..job.publish import published_name
from ..job.table_files import TableFiles
from ..output import gigl, lean
from ..output.assessment import assess
from ..output.folder import Output, OutputTable
from ..output.manifest import DroppedRun, History, Removed, Run, Shard, TableEntry, history_keys, spans_of
from ..output.marginals import recover_profiles
from ..output.shards import shard_format
from .context import EditContext
from .scrub import RejectFilter, scrubbed


class EditRevision:
    """The commit's `Revision`."""

    def __init__(self, plan: Plan, context: EditContext, decision: Decision, rewritten: Sequence[Rewritten]) -> None:
        self._plan, self._context, self._decision = plan, context, decision
        self._rewritten = {each.number: each for each in rewritten}
        self._lost_labels: dict[str, set[bool | int | str] | None] = {}
        for rewrite in decision.rewrites:
            done = self._rewritten.get(rewrite.number)
            if done is None or done.shard.rows != rewrite.rows:
                held = "no shard" if done is None else f"{done.shard.rows:,} rows"
                raise FeatpackError(
                    f"the runner gave {held} for the {rewrite.rows:,} rows to keep of {rewrite.sources[0].path}."
                )

    def history(self, table: OutputTable, history: History) -> History:
        """`history` holds the job's new run, if there is one, in place of any run that it replaces."""
        if table.name not in self._decision.tables:
            return history
        edit, decision = self._edit(table.name), self._decision.tables[table.name]
        shards, revised = self._shards(table, edit, history), list[Run | DroppedRun]()
        deleted_from = () if edit.new_run else {*decision.removals, *edit.dropped_runs}
        last_deletion = max((at for at, run in enumerate(history) if run.name in deleted_from), default=0)
        # An earlier run's input may hold an older version of a deleted row.
        history = [
            run.model_copy(update={"guarded": True}) if at < last_deletion and run.superseded else run
            for at, run in enumerate(history)
        ]
        for run in history:
            if isinstance(run, Run) and run.name == edit.new_run:
                upserted = sum(each.count for name, each in decision.removals.items() if name != run.name)
                run = run.model_copy(update={"upserted_rows": upserted})
            revised.append(self._revised_run(table, edit, run) if isinstance(run, Run) else run)
        runs = [run for run in revised if isinstance(run, Run)]
        if not any(run.rows for run in runs):  # A table needs a run, if only to say what its columns are.
            last = [run for run in history if isinstance(run, Run) and run.name not in edit.dropped_runs][-1]
            revised[history.index(last)] = last = self._without_rows(table, edit, last)
            runs = [last]
        _list_shards(runs, shards)
        return revised

    def entries(self, base: Output) -> dict[str, TableEntry]:
        """The entries of the tables that get no new run."""
        tables = [base.table(name) for name in self._decision.tables if not self._edit(name).new_run]
        return {table.name: self._entry(table) for table in tables}

    def _edit(self, table: str) -> TableEdit:
        return self._context.edit.of(table) or TableEdit(name=table)

    def _metadata(self, table: OutputTable) -> MetadataWriter:
        return MetadataWriter(self._plan.folder, self._number(table), new_attempt())

    def _number(self, table: OutputTable) -> int:
        """The subfolder of the job's folder for the table's files."""
        names = list(dict.fromkeys([*(each.name for each in self._plan.tables), *table.output.manifest.tables]))
        return names.index(table.name)

    def _shards(self, table: OutputTable, edit: TableEdit, history: History) -> list[Shard]:
        """All the table's shards in order, without the empty ones."""
        written = defaultdict[tuple[bool, int], list[Shard]](list)
        for rewrite in (rewrite for rewrite in self._decision.rewrites if rewrite.table == table.name):
            written[rewrite.is_new, rewrite.first].append(self._rewritten[rewrite.number].shard)
        replaced = set(self._decision.tables[table.name].replaced)
        shards = [
            each
            for number, shard in enumerate(table.entry.shards)
            for each in (written[False, number] if number in replaced else [shard])
        ]
        if edit.new_run:
            place = [run.name for run in history].index(edit.new_run)
            before = sum(run.rows - self._removed_count(table.name, run.name) for run in history[:place])
            at = list(accumulate((shard.rows for shard in shards), initial=0)).index(before)
            new = self._context.new_runs[table.name].shards
            shards[at:at] = [each for number, shard in enumerate(new) for each in written.get((True, number), [shard])]
        shards, kind = (
            [shard.model_copy() for shard in shards if shard.rows],
            shard_format(edit.format or table.entry.format),
        )
        own = [shard for shard in shards if kind.published and job_of(shard.path) == self._plan.job]
        for index, shard in enumerate(own):
            shard.staged, shard.path = (
                shard.path,
                published_name(table.name, self._plan.job, index, len(own), kind.suffix),
            )
        return shards

    def _removed_count(self, table: str, run: str) -> int:
        removal = self._decision.tables[table].removals.get(run)
        return removal.count if removal else 0

    def _revised_run(self, table: OutputTable, edit: TableEdit, run: Run) -> Run | DroppedRun:
        count = self._removed_count(table.name, run.name)
        if run.name in edit.dropped_runs or count == run.rows:
            deleted, superseded = (0, count) if edit.new_run else (count, 0)
            return DroppedRun(
                **run.model_dump(include={"name", "request", "plan", "rejected", "guarded"}),
                place=0,
                packed_rows=run.packed_rows,
                deleted=run.deleted + deleted,
                superseded=run.superseded + superseded,
            )
        return self._without_rows(table, edit, run)

    def _without_rows(self, table: OutputTable, edit: TableEdit, run: Run) -> Run:
        """A copy of the run without its removed rows, and with metadata that does not hold them."""
        metadata, changes = self._metadata(table), dict[str, Any]()
        if edit.lean and not run.lean:
            return run.model_copy(
                update=metadata.lean_run(lean.without_values(table.read_quality(run))) | {"rejects": []}
            )
        quality = None
        if removal := self._decision.tables[table.name].removals.get(run.name):
            changes = {"rows": run.rows - removal.count, "removed": self._removed(table, edit, run, removal, metadata)}
            changes |= {"null_columns": None} if run.null_columns else {}
            if not run.lean and (statistics := scrubbed(table.output.summaries(run.summaries), self._labels(table))):
                quality = table.read_quality(run).model_copy(update={"sampled_rows": 0})
                changes |= metadata.run(statistics, quality)
        for rejects in self._reject_filters(table):
            if write := rejects.writer(table, run.model_copy(update=changes)):
                changes["rejects"] = [self._metadata(table).stream(JobFile.REJECTS, write)]
        if "rejects" in changes:
            quality = quality or table.read_quality(run)
            old, new = map(table.output.path, (run.rejects[0], changes["rejects"][0]))
            warnings = [
                each.model_copy(update={"message": each.message.replace(old, new)}) for each in quality.warnings
            ]
            changes |= self._metadata(table).quality(
                JobFile.RUN_QUALITY, quality.model_copy(update={"warnings": warnings})
            )
        return run.model_copy(update=changes)

    def _removed(
        self, table: OutputTable, edit: TableEdit, run: Run, removal: RunRemoval, metadata: MetadataWriter
    ) -> Removed:
        earlier, is_deleted = table.removed_rows(run), not edit.new_run
        rows, gone = self._context.arrays.load(removal.rows)["rows"], earlier["row"].to_numpy()
        as_packed = rows + np.searchsorted(gone - np.arange(len(gone)), rows, "right")
        added = pa.table({"row": as_packed, "is_deleted": np.full(len(rows), is_deleted)})
        return Removed(
            deleted=run.deleted + len(rows) * is_deleted,
            superseded=run.superseded + len(rows) * (not is_deleted),
            rows=metadata.removed_rows(pa.concat_tables([earlier, added]).sort_by("row")),
        )

    def _labels(self, table: OutputTable) -> set[bool | int | str] | None:
        """The classes that have lost a row. None if the shards hold codes in place of the labels."""
        if table.name not in self._lost_labels:
            numbers = (rewrite.number for rewrite in self._decision.rewrites if rewrite.table == table.name)
            labels = {label for number in numbers for label in self._rewritten[number].labels}
            self._lost_labels[table.name] = None if table.entry.label in table.fit().vocabularies else labels
        return self._lost_labels[table.name]

    def _reject_filters(self, table: OutputTable) -> list[RejectFilter]:
        filters = []
        for edit in (edit for edit in self._context.edit.tables if edit.ids == "file"):
            own = [str(table.entry.id)] if edit.name == table.name else []
            if columns := own + self._context.edge_columns(edit.name).get(table.name, []):
                filters.append(RejectFilter(self._context.index(edit), self._context.id_type(edit), columns))
        return filters

    def _entry(self, table: OutputTable) -> TableEntry:
        old, edit, fit = table.entry, self._edit(table.name), table.fit_for_encoding()
        keys = history_keys(self.history(table, old.history()))
        runs, spec = keys["runs"], table.run_input(old.runs[-1]).spec
        if edit.format not in (None, old.format):
            keys["format"] = edit.format
            if any(gigl.has_gigl_layout(fit.codec.scheme, name) for name in (old.format, keys["format"])):
                columns = gigl.shard_columns(spec, fit, keys["format"])
                keys |= {"packed_column": columns.packed_column, "arrow_schema": encode_schema(columns.schema)}
        if list(map(_described, runs)) != list(map(_described, old.runs)):
            if not fit.has_marginals:  # They are recovered from statistics that may now go.
                fit.profiles = fit.profiles or recover_profiles(table, fit)
                keys |= {"fit": self._plan.folder.write_fit(self._number(table), fit)} if fit.profiles else {}
            baseline, sparse_baseline = table.read_quality().baselines()
            assess_rows = partial(assess, spec, fit, baseline=baseline, sparse_baseline=sparse_baseline)
            keys |= TableFiles(self._metadata(table), spec, assess_rows, table).write(runs)
        entry = TableEntry.model_validate(dict(old) | keys)
        if entry.format != old.format:
            entry.companions = companions(self._plan.folder, table.name, fit, entry)
        return entry


def _described(run: Run) -> tuple[object, ...]:
    """What of a run the table's statistics and errors depend on."""
    return run.summaries, run.quality, run.removed


def _list_shards(runs: list[Run], shards: list[Shard]) -> None:
    """List each shard under the run that holds its first row."""
    starts = [span.start for span in spans_of(shards)]
    for run, span in zip(runs, spans_of(runs), strict=True):
        run.shards = shards[slice(*np.searchsorted(starts, [span.start, span.stop]))]
