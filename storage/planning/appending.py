"""Which of an input's rows an append has to pack, given what the table's earlier runs have read."""

from collections.abc import Callable
from typing import Any

from ...quantization.errors import DataError
from ..filesystems import files
from ..output.folder import OutputTable
from ..sources import InputOptions, Roles, Source, Survey
from ..sources.files.source import FileSource
from ..sources.tables import TableSource
from ..sources.tables.libraries import own_path

SourceMaker = Callable[[InputOptions], Source[Any]]


class EarlierRuns:
    """The input of a table's runs. The run called `run_name`, if there is one, is about to be replaced."""

    def __init__(self, table: OutputTable | None, run_name: str | None) -> None:
        runs = table.entry.runs if table else []
        inputs = files.parallel_map(table.run_input, runs) if table else []
        self._run_name = run_name
        self._others = {run.name: recorded.source for run, recorded in zip(runs, inputs, strict=True)}
        self._replaced = self._others.pop(run_name, None) if run_name else None

    def _like(self, source: Source[Any]) -> dict[str, Source[Any]]:
        return {name: run for name, run in self._others.items() if run.kind == source.kind}

    def new_rows(self, make: SourceMaker, options: InputOptions, requested: InputOptions, roles: Roles) -> Source[Any]:
        """Open the input, without what the other runs have packed."""
        source = make(options)
        if options.where is None and (where := self._filter(source)):
            source = make(options.replace(where=where))
        source = source.without_packed(self._like(source), requested, roles)
        if self._replaced and not source.fragments and not isinstance(source, FileSource):
            raise DataError(
                f"--append: the input has no rows to replace those of the run {self._run_name}. "
                f"To remove that run, use `featpack delete --run {self._run_name}`."
            )
        return source

    def _filter(self, source: Source[Any]) -> str | None:
        """The `--where` of the run that is replaced, or else of the last run, among those that read the same table."""
        runs = filter(None, [self._replaced, *reversed(self._others.values())])
        return next((run.options.where for run in runs if run.kind == source.kind and source.is_same_table(run)), None)

    def check_duplicates(self, source: Source[Any], survey: Survey[Any], are_allowed: bool) -> list[str]:
        """Raise if another run has packed these rows, unless duplicates `are_allowed`. Returns warnings."""
        paths = set() if are_allowed else _data_files(source)
        for name, run in self._others.items() if paths else ():
            if run.kind != source.kind and (shared := paths & _data_files(run)):
                raise DataError(
                    f"--append: the run {name} has packed {min(shared)}, so its rows would be there twice. Pack all "
                    "rows with --overwrite, or append them all the same with --allow-duplicates."
                )
        return source.check_duplicates(survey, {} if are_allowed else self._like(source))


def _data_files(source: Source[Any]) -> set[str]:
    """A folder of files can become a table, and a table's files can be read as files."""
    is_files = isinstance(source, FileSource | TableSource)
    return {own_path(fragment.path) for fragment in source.fragments} if is_files else set()
