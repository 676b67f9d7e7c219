"""Warnings that what remains of deleted rows in aggregate may be telling."""

from collections.abc import Iterator

from ...quantization.errors import listing
from ..categories.vocabulary import FIRST_CODE
from ..job.edit import Decision
from ..output.folder import OutputTable
from .context import EditContext

# Subtracting the remaining rows from a sum leaves the deleted ones, and the rounding errors of all the others. At 8
# bits those errors outgrow a row's own values at about this many rows.
_SMALL_ROWS = 10_000
_RARE_COUNT = 8


def remains_warnings(context: EditContext, decision: Decision) -> Iterator[str]:
    """One warning for each kind of aggregate that few rows went into, in each table that loses rows to a delete."""
    if not any(edit.ids == "file" or edit.dropped_runs for edit in context.edit.tables):
        return
    for name, changes in decision.tables.items():
        if changes.change.removed_rows and (table := context.table(name)):
            where = f"In the table {name}: " if len(table.output.manifest.tables) > 1 else ""
            kept = [
                run for run in changes.removals if run not in changes.change.dropped_runs or not changes.change.rows
            ]
            yield from (where + warning for warning in _warnings(table, kept))


def _warnings(table: OutputTable, runs: list[str]) -> Iterator[str]:
    small = [run for run in table.entry.runs if run.name in runs and run.packed_rows < _SMALL_ROWS]
    if small:
        named = (
            f"The run{'s' * (len(small) > 1)} {listing((run.name for run in small), 3)} had under {_SMALL_ROWS:,} rows"
        )
        if all(run.lean for run in small):
            yield f"{named}, so the means and errors that remain may say much about the deleted ones."
        else:
            yield (
                f"{named}, so the sums, extremes and histograms that remain may say much about the deleted ones. "
                "`featpack compact --lean` removes all but the means and errors."
            )
    fit = table.fit()
    fitted = fit.profiles[0].rows if fit.profiles else table.entry.history()[0].packed_rows
    if fitted < _SMALL_ROWS:
        yield (
            f"The fit was made from only {fitted:,} rows, so its ranges, quantiles and any centroids may be the values "
            "of deleted rows. Only a new fit removes those."
        )
    if rare := [name for name, each in fit.vocabularies.items() if (each.counts[FIRST_CODE:] < _RARE_COUNT).any()]:
        yield (
            f"The vocabularies of {listing(rare)} keep values that few rows had, which may be those of deleted rows. "
            "Only a new fit removes them, and --min-count keeps such values out."
        )
