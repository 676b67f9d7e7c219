"""The statistics and errors of a whole table, from those of its runs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ...quantization.statistics.table import Statistics
from ..output import lean
from ..output.folder import OutputTable
from ..output.manifest import Run
from ..output.quality import Quality, QualityWarning
from ..output.summaries import without_extra_rows
from ..table.categorical import with_top_counts
from ..table.roles import TableSpec
from .folder import JobFile
from .metadata import MetadataWriter


def removed_rows_note(rows: int) -> str:
    """The warning that a table's statistics count rows which it no longer has."""
    return (
        f"The statistics, class means and errors describe the rows as they were packed, so they still count {rows:,} "
        "that were since deleted or superseded."
    )


@dataclass
class TableFiles:
    """Writes the files. `old` is the table before the job, and can also read the files that the job has written."""

    metadata: MetadataWriter
    spec: TableSpec
    assess: Callable[[Statistics], Quality]
    old: OutputTable | None
    statistics: dict[str, Statistics] = field(default_factory=dict)
    """Those that are in memory, by their path."""
    qualities: dict[str, Quality] = field(default_factory=dict)
    """Likewise."""

    def write(self, runs: list[Run]) -> dict[str, Any]:
        """The keys of the `TableEntry` with these runs. With one whole run, its files serve the table too."""
        removed, first = sum(run.packed_rows - run.rows for run in runs), runs[0]
        keys = {"lean": False, "class_means": None, "summaries": first.summaries, "quality": first.quality}
        if any(run.lean for run in runs):
            pooled = _noting(self._pooled(runs), removed) if len(runs) > 1 or removed else None
            return keys | self.metadata.lean_table(pooled)
        statistics = self._merged(runs)
        if len(runs) > 1:
            quality = _noting(self.assess(statistics), removed)
            keys |= self.metadata.merged(statistics, quality)
        else:
            quality = _noting(self._quality(first), removed)
            keys |= self.metadata.quality(JobFile.TABLE_QUALITY, quality) if removed else {}
        return keys | self.metadata.table(self.spec, statistics, quality, removed)

    def _quality(self, run: Run) -> Quality:
        if run.quality in self.qualities or not self.old:
            return self.qualities[run.quality]
        return self.old.read_quality(run)

    def _merged(self, runs: list[Run]) -> Statistics:
        """A run cannot be taken back out of the table's merged statistics, so any change to one merges them afresh."""
        held = [self.statistics[run.summaries] for run in runs if run.summaries in self.statistics]
        others = [run.summaries for run in runs if run.summaries not in self.statistics]
        saved: Iterable[Statistics] = ()
        if self.old and others:
            is_same = others == [run.summaries for run in self.old.entry.runs]
            saved = [self.old.statistics()] if is_same else map(self.old.output.summaries, others)
        total = held[0] if held else None
        for part in saved:
            total = part if total is None else with_top_counts(total.merge(part), self.spec.categorical)
        assert total
        return without_extra_rows(total)

    def _pooled(self, runs: list[Run]) -> Quality:
        old, layout, last = self.old, self.spec.layout, runs[-1]
        before = [run.quality for run in old.entry.runs] if old and old.entry.lean else []
        if old and len(before) > 1 and before == [run.quality for run in runs[:-1]]:
            return lean.pooled(layout, old.read_quality(), lean.of_run(self._quality(last), last.name))
        return lean.pooled_runs(layout, ((run, self._quality(run)) for run in runs))


def _noting(quality: Quality, removed: int) -> Quality:
    warnings = [warning for warning in quality.warnings if warning.kind != "removed"]
    warnings += [QualityWarning(kind="removed", features=[], message=removed_rows_note(removed))] * bool(removed)
    return quality.model_copy(update={"warnings": warnings})
