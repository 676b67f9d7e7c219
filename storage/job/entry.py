"""A table's entry in the manifest, and the files of metadata that it points to."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from ...quantization.base.serialization import from_bytes
from ...quantization.errors import GateError, listing
from ...quantization.scheme import get_scheme, scheme_names
from ...quantization.statistics.classes import ClassSums
from ...quantization.statistics.summary import Summary
from ...quantization.statistics.table import Statistics
from ..base.records import encode_schema
from ..filesystems import files
from ..output import gigl
from ..output.assessment import assess
from ..output.folder import OutputTable
from ..output.gates import failed_gates
from ..output.manifest import Run, TableEntry
from ..output.quality import Quality
from ..output.shards import shard_format
from .folder import Fitted, JobFile, Receipt
from .plan import Plan
from .publish import published_name, table_prefix


class EntryWriter:
    """One attempt at the entry of the plan's table `index`. `checksums` has those of the small files it wrote."""

    def __init__(self, plan: Plan, index: int, fitted: Fitted, receipts: Sequence[Receipt], attempt: str) -> None:
        self._plan, self._table, self._fitted, self._receipts = plan, plan.tables[index], fitted, receipts
        self._index, self._attempt = index, attempt
        self._folder, self._fit = plan.folder, plan.folder.read_fit(fitted.fit)
        self.checksums: dict[str, str] = {}

    def entry(self, parts: Mapping[str, Summary], rejects: str | None, old: OutputTable | None) -> TableEntry:
        """Write the metadata and return the entry.

        `parts` are the summaries of pass 2, and `old` is the table to append to. Raises `GateError`.
        """
        statistics = Statistics({**self._first_pass(), **parts})
        earlier = {run.name: run for run in old.entry.runs} if old else {}
        replaced = earlier.get(self._plan.run_name)
        notes = self._notes(rejects) + (self._replacement_notes(old, replaced) if old and replaced else [])
        quality = self._assess(statistics, notes)
        self._check_gates(quality)
        saved = self._save(JobFile.RUN_SUMMARIES, statistics, JobFile.RUN_QUALITY, quality)
        if not self._plan.pack:
            return self._describe([], statistics, quality, saved)
        run = self._run(rejects, saved)
        run.replaced_rows = replaced.rows if replaced else None
        if old and earlier.keys() - {run.name}:
            # A run cannot be taken back out of the table's merged statistics, so a replacement merges them afresh.
            others = [other.summaries for other in earlier.values() if other.name != run.name]
            paths = others if run.name in earlier else [old.entry.summaries]
            statistics = reduce(Statistics.merge, map(old.output.summaries, paths), statistics)
            quality = self._assess(statistics)
            saved = self._save(JobFile.TABLE_SUMMARIES, statistics, JobFile.TABLE_QUALITY, quality)
        return self._describe([*(earlier | {run.name: run}).values()], statistics, quality, saved)

    def _first_pass(self) -> dict[str, Summary]:
        if self._fitted.summaries is None:
            return {}
        return Statistics.from_plain(from_bytes(files.read_bytes(self._folder.path(self._fitted.summaries)))).parts

    def _name(self, file: JobFile) -> str:
        return self._folder.name(file, table=self._index, attempt=self._attempt)

    def _write(self, file: JobFile, content: bytes) -> str:
        self._folder.write(path := self._name(file), content)
        self.checksums[path] = files.checksum(content)
        return path

    def _save(
        self, statistics_file: JobFile, statistics: Statistics, quality_file: JobFile, quality: Quality
    ) -> dict[str, Any]:
        """Returns the paths, under the keys that a run and a table have for them."""
        self._folder.write_statistics(summaries := self._name(statistics_file), statistics)
        return {"summaries": summaries, "quality": self._write(quality_file, quality.to_bytes())}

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
        dropped = [part.path for part in old.run_input(replaced).source.fragments if part.path not in paths]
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
        notes = [("input", note) for note in table.notes]
        if rejects:
            rejected = sum(receipt.rejected for receipt in receipts)
            notes.append(("rejected", f"{rejected:,} bad rows were skipped. They are in {self._folder.path(rejects)}."))
        empty_rows = Counter[str]()
        for counts in [receipt.empty_rows for receipt in receipts] or [self._fitted.empty_rows]:
            empty_rows.update(counts)
        if empty_rows:
            text = f"Empty rows were skipped: {empty_rows.total():,} in {listing(empty_rows, 3)}"
            notes.append(("empty_rows", f"{text}. If they are rows of missing values, pass --keep-empty-rows."))
        passed = sum(receipt.passed_bytes for receipt in receipts)
        packed = sum(receipt.shard.rows for receipt in receipts) * self._fit.codec.bytes_per_row
        if passed > packed > 0 and not self._fit.sparse:
            text = f"The columns passed through ({listing(table.spec.passed)}) outweigh the packed features"
            notes.append(("passed", f"{text}, {passed / packed:.1f} to 1. Leave out what you do not need with --drop."))
        return notes

    def _run(self, rejects: str | None, saved: dict[str, Any]) -> Run:
        shards, kind = [receipt.shard.model_copy() for receipt in self._receipts], shard_format(self._table.format)
        for index, shard in enumerate(shards if kind.published else ()):
            shard.staged = shard.path
            shard.path = published_name(self._table.name, self._plan.job, index, len(shards), kind.suffix)
        return Run(
            name=self._plan.run_name,
            request=self._plan.request,
            rows=sum(shard.rows for shard in shards),
            rejected=sum(receipt.rejected for receipt in self._receipts),
            rejects=[rejects] if rejects else [],
            plan=self._folder.plan,
            shards=shards,
            **saved,
        )

    def _describe(self, runs: list[Run], statistics: Statistics, quality: Quality, saved: dict[str, Any]) -> TableEntry:
        from ..output.tfmd import schema_pbtxt, statistics_pb

        spec, classes = self._table.spec, statistics.classes
        columns = gigl.shard_columns(spec, self._fit, self._table.format)
        entry = TableEntry(
            fit_id=self._fit.fit_id,
            rows=sum(run.rows for run in runs),
            bytes_per_row=self._fit.codec.bytes_per_row,
            format=self._table.format,
            packed_column=columns.packed_column,
            id=spec.id,
            label=spec.label,
            edges=spec.edges,
            left_out=spec.left_out,
            arrow_schema=encode_schema(columns.schema),
            fit=self._fitted.fit,
            schema_pbtxt=self._write(JobFile.TFMD_SCHEMA, schema_pbtxt(spec, statistics)),
            statistics_pb=self._write(JobFile.TFMD_STATISTICS, statistics_pb(spec, statistics, quality)),
            class_means=self._write(JobFile.CLASS_MEANS, _class_file(classes)) if classes and classes.labels else None,
            runs=runs,
            **saved,
        )
        entry.companions = self._companions(entry)
        return entry

    def _companions(self, entry: TableEntry) -> dict[str, str]:
        prefix, codec, texts = table_prefix(self._table.name), self._fit.codec, {}
        if codec.scheme in scheme_names():  # A fit may come from a user's scheme that is not installed here.
            texts = get_scheme(codec.scheme).companions(codec, entry.edges is not None)
        if gigl.has_gigl_layout(codec.scheme, entry.format):
            texts |= gigl.companions(self._fit, entry, self._folder.path(prefix).rstrip("/"))
        return {prefix + file: text for file, text in texts.items()}


def _class_file(classes: ClassSums) -> bytes:
    unsigned = isinstance(classes.labels[-1], int) and classes.labels[-1] >= 2**63
    width = classes.sums.shape[1]
    means = pa.LargeListArray.from_arrays(np.arange(len(classes.labels) + 1) * width, classes.means.reshape(-1))
    table = pa.table(
        {"label": pa.array(classes.labels, pa.uint64() if unsigned else None), "rows": classes.rows, "means": means}
    )
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()
