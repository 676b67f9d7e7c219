"""Which of an input's rows an append has to pack, and what becomes of the rows that the table has."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from ...quantization.errors import ConfigError, DataError, listing
from ..filesystems import files
from ..job.edit import TableEdit
from ..output.folder import Output, OutputTable
from ..output.manifest import DroppedRun, Run, has_deletions, is_guarded, spans_of
from ..sources import InputOptions, Roles, Source, Survey
from ..sources.chunks.memory import MemorySource
from ..sources.chunks.staged import StagedSource
from ..sources.files.source import FileSource
from ..sources.tables import TableSource
from ..sources.tables.libraries import own_path
from .config import JobConfig

SourceMaker = Callable[[InputOptions], Source[Any]]


_CHANGED = (
    "Input that {runs} packed has changed, so the changed files were packed again whole, and supersede even "
    "later runs. Rows that are no longer in them stay in the output: remove those with `featpack delete`."
)


class EarlierRuns:
    """A table's runs, dropped ones too, and their input. The job replaces any that has its `run_name`."""

    def __init__(self, table: OutputTable | None, job: JobConfig) -> None:
        history = table.entry.history() if table else []
        inputs = files.parallel_map(table.run_input, history) if table else []
        self._table, self._job, self._runs = table, job, {run.name: run for run in history}
        self._others = {run.name: recorded.source for run, recorded in zip(history, inputs, strict=True)}
        self._replaced = self._others.pop(job.run_name, None) if job.run_name else None
        self._read_again: list[str] = []
        """The runs whose input the job reads again, as far as that matters for deleted rows."""

    def _like(self, source: Source[Any]) -> dict[str, Source[Any]]:
        return {name: run for name, run in self._others.items() if run.kind == source.kind}

    def new_rows(self, make: SourceMaker, options: InputOptions, requested: InputOptions, roles: Roles) -> Source[Any]:
        """Open the input, without what the other runs have packed."""
        source, upserts = make(options), self._job.upsert and self._table and self._table.entry.id
        if options.where is None and (where := self._filter(source)):
            source = make(options.replace(where=where))
        if upserts:
            source, self._read_again = source.with_changes(self._like(source), requested, roles)
        else:
            source = source.without_packed(self._like(source), requested, roles)
        name = self._job.run_name
        if isinstance(self._runs.get(name or ""), Run) and not source.fragments and not isinstance(source, FileSource):
            raise DataError(
                f"--append: the input has no rows to replace those of the run {name}. "
                f"To remove that run, use `featpack delete --run {name}`."
            )
        return source

    def _filter(self, source: Source[Any]) -> str | None:
        """The `--where` of the run that is replaced, or else of the last run, among those that read the same table."""
        runs = filter(None, [self._replaced, *reversed(self._others.values())])
        return next((run.options.where for run in runs if run.kind == source.kind and source.is_same_table(run)), None)

    def check_duplicates(self, source: Source[Any], survey: Survey[Any], upserts: bool) -> list[str]:
        """Raise if another run has packed these rows, unless the job allows that or `upserts`. Returns warnings."""
        notes = [_CHANGED.format(runs=listing(self._read_again, 3))] if self._read_again else []
        suspects = self._others if upserts else {}
        suspects = suspects | ({str(self._job.run_name): self._replaced} if self._replaced else {})
        guarded = {name: run for name, run in suspects.items() if is_guarded(self._runs[name])}
        self._read_again += [] if self._job.restore_deleted else _with_same_rows(source, survey, guarded)
        return notes + _refuse_copies(source, survey, {} if upserts or self._job.allow_duplicates else self._others)

    def edit(self, name: str, source: Source[Any], run_name: str, id_column: str | None) -> TableEdit | None:
        """What the job must do to the table's earlier rows, if anything. Call `check_duplicates` first."""
        replaced, upsert = self._runs.get(run_name), bool(self._job.upsert and id_column)
        guarded = None if self._job.restore_deleted else self._guarded_run(source, replaced)
        if guarded and not id_column:
            raise DataError(_could_restore(guarded))
        later_wins = bool(id_column and replaced and (upsert or replaced.superseded))
        if not (upsert or guarded or later_wins or self._changes_shards(run_name)):
            return None
        ids: Literal["new"] | None = "new" if upsert or guarded or later_wins else None
        return TableEdit(
            name=name, ids=ids, new_run=run_name, upsert=upsert, later_wins=later_wins, guarded_run=guarded
        )

    def _guarded_run(self, source: Source[Any], replaced: Run | DroppedRun | None) -> str | None:
        """A run whose deleted rows the input may still have.

        Other files under the name of a run that was deleted whole are a request for a new run. A table or a stream
        looks new on each rerun of a job, so it is no such sign.
        """
        is_recognisable = isinstance(source, FileSource | MemorySource)
        if replaced and (replaced.deleted or replaced.guarded or (has_deletions(replaced) and not is_recognisable)):
            return replaced.name
        return next((name for name in self._read_again if is_guarded(self._runs[name])), None)

    def _changes_shards(self, run_name: str) -> bool:
        """Whether the new run begins or ends within a shard, or the table has an emptied run to let go of."""
        if not self._table:
            return False
        entry = self._table.entry
        span, bounds = entry.span_of(run_name), {0, *(rows.stop for rows in spans_of(entry.shards))}
        return not bounds >= {span.start, span.stop} or any(run.removed and not run.rows for run in entry.runs)


def check_overwrite(base: Output, source: Source[Any], survey: Survey[Any]) -> None:
    """Raise `DataError` if the input that is to replace an output could hold rows that were deleted from it."""
    for table in base.tables():
        runs = {run.name: table.run_input(run).source for run in table.entry.history() if is_guarded(run)}
        paths = _data_files(source)
        alike = [
            name
            for name, run in runs.items()
            if paths & _data_files(run)
            or (run.kind == source.kind and (isinstance(source, StagedSource) or source.is_same_table(run)))
        ]
        for name in (alike or _with_same_rows(source, survey, runs))[:1]:
            raise DataError(f"--overwrite: {_could_restore(name)}")


def _could_restore(run: str) -> str:
    return (
        f"packing the input of the run {run} again could bring back rows that were deleted. "
        "Make sure that the input no longer has them, and then pass --restore-deleted."
    )


def _with_same_rows(source: Source[Any], survey: Survey[Any], runs: Mapping[str, Source[Any]]) -> list[str]:
    """The name of one of the runs that has packed some of the source's rows, if any has. Found by bisection."""
    try:
        if runs:
            _refuse_copies(source, survey, runs)
    except (ConfigError, DataError):
        if len(pairs := list(runs.items())) == 1:
            return list(runs)
        first, second = dict(pairs[: len(pairs) // 2]), dict(pairs[len(pairs) // 2 :])
        return _with_same_rows(source, survey, first) or _with_same_rows(source, survey, second)
    return []


def _refuse_copies(source: Source[Any], survey: Survey[Any], runs: Mapping[str, Source[Any]]) -> list[str]:
    paths = _data_files(source)
    for name, run in runs.items() if paths else ():
        if run.kind != source.kind and (shared := paths & _data_files(run)):
            raise DataError(
                f"--append: the run {name} has packed {min(shared)}, so its rows would be there twice. Pack all "
                "rows with --overwrite, or append them all the same with --allow-duplicates."
            )
    return source.check_duplicates(survey, {name: run for name, run in runs.items() if run.kind == source.kind})


def _data_files(source: Source[Any]) -> set[str]:
    """A folder of files can become a table, and a table's files can be read as files."""
    is_files = isinstance(source, FileSource | TableSource)
    return {own_path(fragment.path) for fragment in source.fragments} if is_files else set()
