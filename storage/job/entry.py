"""A table's entry in the manifest, and the files of metadata that it points to."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...quantization.errors import GateError, listing
from ...quantization.scheme import get_scheme, scheme_names
from ...quantization.statistics.summary import Summary
from ...quantization.statistics.table import Statistics
from ..base.records import encode_schema
from ..filesystems import files
from ..output import gigl, lean
from ..output.assessment import assess
from ..output.folder import OutputTable
from ..output.gates import failed_gates
from ..output.manifest import History, Run, TableEntry, history_keys, is_guarded
from ..output.quality import Quality
from ..output.shards import shard_format
from ..output.summaries import without_extra_rows
from ..table.categorical import with_top_counts
from ..table.fit import Fit
from .folder import Fitted, JobFolder, Receipt
from .metadata import MetadataWriter
from .plan import Plan
from .publish import published_name, table_prefix
from .table_files import TableFiles

_LONGEST_REJECT = 2**27

Revise = Callable[[OutputTable, History], History]
"""Takes a table as it was and its history with the new run, and applies the job's edit to that."""


def first_reject(path: str) -> dict[str, Any]:
    """The first entry in a file of rejected rows."""
    with files.filesystem(path).open(path) as file:
        return dict(json.JSONDecoder().raw_decode(file.read(_LONGEST_REJECT).decode(errors="replace"))[0])


def first_reject_message(path: str) -> str:
    """Where the first rejected row in that file is, and what is wrong with it."""
    first = first_reject(path)
    return f"{first['place']}, column {first['column']!r}: {first['reason']}"


class EntryWriter:
    """One attempt at the entry of the plan's table `index`. `checksums` has those of the small files it wrote."""

    def __init__(self, plan: Plan, index: int, fitted: Fitted, receipts: Sequence[Receipt], attempt: str) -> None:
        self._plan, self._table, self._fitted, self._receipts = plan, plan.tables[index], fitted, receipts
        self._folder, self._fit = plan.folder, plan.folder.read_fit(fitted.fit)
        self._metadata = MetadataWriter(plan.folder, index, attempt)
        self.checksums = self._metadata.checksums

    def entry(
        self, parts: Mapping[str, Summary], rejects: str | None, old: OutputTable | None, revise: Revise | None
    ) -> TableEntry:
        """Write the metadata and return the entry.

        `parts` are the summaries of pass 2, and `old` is the table to append to. `revise` is set if the job also
        changes its earlier rows. Raises `GateError`.
        """
        statistics, metadata = Statistics({**self._first_pass(), **parts}), self._metadata
        if self._fitted.summaries is None:  # Pass 2 has counted the categories.
            statistics = with_top_counts(statistics, self._table.spec.categorical)
        if self._plan.pack:  # An output without rows is there to be fitted from, so it keeps the whole sample.
            statistics = without_extra_rows(statistics)
        earlier = {run.name: run for run in old.entry.runs} if old else {}
        replaced = earlier.get(self._plan.run_name)
        notes = self._notes(rejects) + (self._replacement_notes(old, replaced) if old and replaced else [])
        quality = self._assess(statistics, notes)
        self._check_gates(quality)
        if self._table.lean:
            quality, rejects = lean.without_values(quality), None
            saved = metadata.lean_run(quality)
        else:
            saved = metadata.run(statistics, quality)
        if not self._plan.pack:
            whole = (
                metadata.lean_table(None) if self._table.lean else metadata.table(self._table.spec, statistics, quality)
            )
            return self._describe([], old, saved | whole)
        run = self._run(rejects, saved)
        run.replaced_rows = replaced.rows if replaced else None
        before = {each.name: each for each in (old.entry.history() if old else ())}
        run.guarded = run.name in before and is_guarded(before[run.name])
        history = [*(before | {run.name: run}).values()]
        history = revise(old, history) if revise and old else history
        table = TableFiles(
            metadata, self._table.spec, self._assess, old, {run.summaries: statistics}, {run.quality: quality}
        )
        return self._describe(history, old, table.write(history_keys(history)["runs"]))

    def _first_pass(self) -> dict[str, Summary]:
        return {} if self._fitted.summaries is None else self._folder.read_statistics(self._fitted.summaries).parts

    def _assess(self, statistics: Statistics, notes: Sequence[tuple[str, str]] = ()) -> Quality:
        table = self._table
        return assess(table.spec, self._fit, statistics, table.baseline, table.sparse_baseline, notes)

    def _check_gates(self, quality: Quality) -> None:
        table = self._table
        if failed := list(failed_gates(quality, self._fit.layout, table.max_clipped, table.max_error)):
            where = f" in the table {table.name}" if len(self._plan.tables) > 1 else ""
            raise GateError("\n".join([f"a quality gate failed{where}, so nothing was published.", *failed]))

    def _replacement_notes(self, old: OutputTable, replaced: Run) -> list[tuple[str, str]]:
        """A warning if the run that this one replaces had more rows, or files that this one lacks."""
        rows = sum(receipt.shard.rows for receipt in self._receipts)
        paths = {fragment.path for fragment in self._table.source.fragments}
        files_before = [] if replaced.source else old.run_input(replaced).source.fragments  # A table rewrites its own.
        dropped = [part.path for part in files_before if part.path not in paths]
        if rows >= replaced.rows and not dropped:
            return []
        note = f"The run {replaced.name!r} was replaced: its {replaced.rows:,} rows were dropped for {rows:,} new ones."
        if dropped:
            note += (
                f" The new run does not read {listing(dropped)}. If those rows should stay, append again under this "
                "--run-name with all of the run's files."
            )
        return [("replaced", note)]

    def _notes(self, rejects: str | None) -> list[tuple[str, str]]:
        table, receipts = self._table, self._receipts
        notes = [("input", note) for note in table.notes] + [("fit_rows", note) for note in self._fitted.notes]
        if rejects:
            rejected = sum(receipt.rejected for receipt in receipts)
            where = f"They are in {self._folder.path(rejects)}."
            if table.lean:  # The reason may quote a value.
                first = first_reject(self._folder.path(rejects))
                where = f"--lean keeps no copy of them. The first is {first['place']}, column {first['column']!r}."
            notes.append(("rejected", f"{rejected:,} bad rows were skipped. {where}"))
        empty_rows = Counter[str]()
        for counts in [receipt.empty_rows for receipt in receipts] or [self._fitted.empty_rows]:
            empty_rows.update(counts)
        if empty_rows:
            text = f"Empty rows were skipped: {empty_rows.total():,} in {listing(empty_rows, 3)}"
            notes.append(("empty_rows", f"{text}. If they are rows of missing values, pass --keep-empty-rows."))
        passed = sum(receipt.passed_bytes for receipt in receipts)
        packed = sum(receipt.shard.rows for receipt in receipts) * self._fit.codec.bytes_per_row
        if passed > packed > 0 and not (self._fit.sparse or self._fit.vocabularies):
            text = f"The columns passed through ({listing(table.spec.passed)}) outweigh the packed features"
            advice = "Leave out what you do not need with --drop."
            if vectors := [name for name in table.spec.unpacked_vectors if name in table.spec.passed]:
                advice = f"The vectors in {listing(vectors)} are packed only as features."
            notes.append(("passed", f"{text}, {passed / packed:.1f} to 1. {advice}"))
        return notes

    def _run(self, rejects: str | None, saved: dict[str, Any]) -> Run:
        shards, kind = [receipt.shard.model_copy() for receipt in self._receipts], shard_format(self._table.format)
        for index, shard in enumerate(shards if kind.published else ()):
            shard.staged = shard.path
            shard.path = published_name(self._table.name, self._plan.job, index, len(shards), kind.suffix)
        nulls = [receipt.null_columns for receipt in self._receipts]
        return Run(
            name=self._plan.run_name,
            request=self._plan.request,
            rows=sum(shard.rows for shard in shards),
            rejected=sum(receipt.rejected for receipt in self._receipts),
            rejects=[rejects] if rejects else [],
            fit_rows=self._fitted.sampled_rows,
            null_columns=None if None in nulls else sorted({name for names in nulls for name in names or ()}),
            source=self._table.source.pinned(),
            plan=self._folder.plan,
            shards=shards,
            **saved,
        )

    def _describe(self, history: History, old: OutputTable | None, saved: dict[str, Any]) -> TableEntry:
        spec = self._table.spec
        columns = gigl.shard_columns(spec, self._fit, self._table.format)
        entry = TableEntry(
            fit_id=self._fit.fit_id,
            bytes_per_row=self._fit.codec.bytes_per_row,
            format=self._table.format,
            packed_column=columns.packed_column,
            id=spec.id,
            label=spec.label,
            edges=spec.edges,
            left_out=spec.left_out,
            arrow_schema=encode_schema(columns.schema),
            fit=self._fitted.fit,
            fit_rows=old.entry.fit_rows if old else self._fitted.sampled_rows,
            **history_keys(history),
            **saved,
        )
        entry.companions = companions(self._folder, self._table.name, self._fit, entry)
        return entry


def companions(folder: JobFolder, table: str, fit: Fit, entry: TableEntry) -> dict[str, str]:
    """The table's text files for other projects' readers, by path."""
    prefix, codec, texts = table_prefix(table), fit.codec, {}
    if codec.scheme in scheme_names():  # A fit may come from a user's scheme that is not installed here.
        texts = get_scheme(codec.scheme).companions(codec, entry.edges is not None)
    if gigl.has_gigl_layout(codec.scheme, entry.format):
        texts |= gigl.companions(fit, entry, folder.path(prefix).rstrip("/"))
    return {prefix + file: text for file, text in texts.items()}
