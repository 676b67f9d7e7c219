"""Before the job: pin the input, settle each table's columns, and save the plan."""

import json
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any, cast

import pyarrow as pa

from ...quantization.base.options import FitOptions
from ...quantization.errors import ConfigError, DataError, listing
from ..filesystems import files
from ..job.commit import no_rows
from ..job.folder import JOB_DIGITS, Fitted, JobFile, JobFolder, removed
from ..job.plan import Plan, TablePlan, Unit, parse_plan
from ..job.publish import publish
from ..output.folder import Output
from ..output.gates import limits_by_feature
from ..output.gigl import Sample, has_gigl_layout, loader_warnings
from ..output.manifest import MANIFEST, Manifest, fit_arrays_path
from ..sources import InputOptions, Piece, Source, Survey, open_source
from ..sources.chunks.memory import MemorySource
from ..sources.options import Patterns
from ..sources.reshape import bfloat16_patterns
from ..table.roles import TableSpec, unread_vector_note
from .appending import EarlierRuns, SourceMaker
from .config import JobConfig, TableConfig
from .partition import plan_units
from .repack import with_packed_roles
from .reuse import ReusedFit
from .sample import add_sample
from .setup import TableSetup, naming, occupied, open_base, set_up_table

_SAMPLED_ROWS = 2**20
# Increment this when a plan's meaning changes, so that a job begun by older code starts afresh.
_PLAN_REVISION = 4


@dataclass
class Job:
    """A saved plan, and the tables that still need pass 1."""

    plan: Plan
    checksum: str
    unfitted: list[int]

    @property
    def sampled(self) -> set[int]:
        """Those of the `unfitted` tables that are first fitted on a sample."""
        return {unit.table for unit in self.plan.units if unit.sample} & set(self.unfitted)


@dataclass
class _Table(TableSetup):
    source: Source[Any]
    """The rows to pack: for an append, only the new ones."""
    earlier: EarlierRuns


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
    if config.append and not pack:
        raise ConfigError("--append needs rows to pack: use `featpack run`.")
    output, current, base = open_base(config)
    config = with_packed_roles(config)
    if base:
        JobFolder(output, base.manifest.job).confirm()
    makers = sources or {}
    tables = [
        _open_table(key, table, config, base, pack, makers.get(key)) for key, table in config.table_configs().items()
    ]
    request, fitting = _request(config, tables, pack, collect), [_fit_facts(table) for table in tables]
    if config.append:
        tables = [table for table in tables if table.source.fragments]
    if base and (not tables or _already_done(base, request, tables, config)):
        publish(output, base.manifest)
        return base.manifest
    if current is not None and not (config.overwrite or config.append):
        raise ConfigError(occupied(output, base is None or base.manifest.request == request))
    checksum = None if current is None else files.checksum(current)
    folder = JobFolder(
        output, name or _digest([version("featpack"), _PLAN_REVISION, request, fitting, checksum])[:JOB_DIGITS]
    )
    while _is_expired(folder):  # Its shards would not fit together with those of a new plan.
        folder = JobFolder(output, _digest(folder.job)[:JOB_DIGITS])
    # Planned before anything is written, so that a mistake in the options leaves no folder behind.
    planned = None if folder.read(folder.plan) else _plan_tables(tables, workers, config, pack, collect)
    while _is_expired(folder) or not folder.enter("running"):
        if name:
            raise removed("by `featpack clean`")
        folder = JobFolder(output, _digest(folder.job)[:JOB_DIGITS])
    if folder.read(folder.plan) is None:
        table_plans, units = planned or _plan_tables(tables, workers, config, pack, collect)
        plan = Plan(
            job=folder.job,
            request=request,
            output=output,
            base=checksum,
            pack=pack,
            append=config.append,
            run_name=config.run_name or folder.job,
            config=config.model_dump(mode="json", exclude_unset=True, exclude={"beam"}),  # Those may hold secrets.
            tables=table_plans,
            units=units,
        )
        folder.claim(folder.plan, plan)
    if folder.read(folder.result):
        if folder.read(MANIFEST) != current:  # The same job, started twice, has just finished and wants its result.
            return prepare(config, workers, pack, collect, sources=sources, name=name)
        folder.delete(folder.result)
    content = files.read_bytes(folder.path(folder.plan))
    plan = parse_plan(content)
    for table_plan, table in zip(plan.tables, tables, strict=True):
        if isinstance(table.source, MemorySource):
            table.source.empty_is_missing = cast(MemorySource, table_plan.source).empty_is_missing
            table_plan.attach(table.source)
    unfitted = [index for index, table in enumerate(tables) if not _install_fit(plan, index, table)]
    return Job(plan, files.checksum(content), unfitted)


def _open_table(
    name: str, requested: TableConfig, job: JobConfig, base: Output | None, pack: bool, make: SourceMaker | None
) -> _Table:
    with naming(name, job):
        if not (requested.input or make) and (pack or not requested.statistics):
            raise ConfigError("--input is required.")
        setup = set_up_table(name, requested, job, base, pack)
        make = make or partial(open_source, setup.config.input, output=files.absolute(str(job.output)))
        earlier, options = EarlierRuns(setup.existing, job.run_name), setup.input_options
        if setup.existing:
            source = earlier.new_rows(make, options, requested.subset(InputOptions), setup.roles)
        else:
            source = make(options)
        return _Table(**vars(setup), source=source, earlier=earlier)


def _is_expired(folder: JobFolder) -> bool:
    content = folder.read(folder.plan)
    return content is not None and any(table.source.is_expired() for table in parse_plan(content).tables)


def _digest(facts: Any) -> str:
    return files.checksum(json.dumps(facts, sort_keys=True).encode())


def _fit_facts(table: _Table) -> Any:
    if table.reused:
        fit, stated = table.reused.fit, Patterns(*bfloat16_patterns(table.requested))
        # Only what the fit adds to the options, so that a request of the first release keeps its hash.
        reading = (
            [*(name for name in fit.bfloat16 if name not in stated), *fit.missing_values]
            if table.source.fragments
            else []
        )
        return (fit.fit_id, fit.feature_names, reading) if reading else (fit.fit_id, fit.feature_names)
    # As text, because the order of `columns` matters.
    return table.requested.model_dump_json(include=set(FitOptions.model_fields), exclude_defaults=True)


def _request(config: JobConfig, tables: list[_Table], pack: bool, collect: FitOptions | None) -> str:
    """A hash of all that decides the result. Where and how the job runs does not."""
    facts: list[Any] = [files.absolute(str(config.output)), pack, config.run_name]
    facts.append(collect and collect.model_dump(mode="json"))
    for table in tables:
        skipped = {"input", "fit", "statistics", *FitOptions.model_fields}
        options = table.requested.model_dump(mode="json", exclude=skipped, exclude_defaults=True)
        # An append's fit is the output's. The first append makes it, and its rerun must still be the same request.
        fit = None if config.append else _fit_facts(table)
        facts += [table.name, options, fit, table.source.identity()]
    return _digest(facts)


def _already_done(base: Output, request: str, tables: list[_Table], config: JobConfig) -> bool:
    """Whether the output holds the result of this request, with none of its files missing."""
    if config.append:
        matching_runs = [(table.existing, table.existing.entry.runs) for table in tables if table.existing]
        matching_runs = [(table, [run for run in runs if run.request == request]) for table, runs in matching_runs]
        if len(matching_runs) < len(tables) or not all(runs for _, runs in matching_runs):
            return False
    else:
        matching_runs = [(table, table.entry.runs) for table in base.tables()]
        if {base.manifest.request, *(run.request for _, runs in matching_runs for run in runs)} != {request}:
            return False
    try:
        for table, runs in matching_runs:
            files.parallel_map(base.read, () if config.append else set(table.entry.metadata_paths()))
            # --overwrite is also the way to repair an output.
            files.parallel_map(
                table.check_checksum if config.overwrite else table.locate, [s for r in runs for s in r.shards]
            )
    except DataError:
        return False
    return True


def _plan_tables(
    tables: list[_Table], workers: int, job: JobConfig, pack: bool, collect: FitOptions | None
) -> tuple[list[TablePlan], list[Unit]]:
    planned = [_plan_table(index, table, workers, job, pack, collect) for index, table in enumerate(tables)]
    return [table for table, _ in planned], [unit for _, units in planned for unit in units]


def _plan_table(
    index: int, table: _Table, workers: int, job: JobConfig, pack: bool, collect: FitOptions | None
) -> tuple[TablePlan, list[Unit]]:
    config, reused, source = table.config, table.reused, table.source
    roles, notes = table.roles, list(reused.notes if reused else ())
    roles = replace(roles, inherited=tuple(source.options.model_fields_set - table.requested.model_fields_set))
    if reused and reused.spec and not source.fragments:  # A fit from saved statistics, with no rows to read.
        spec, units, baselines = reused.spec, list[Unit](), None
    else:
        with naming(table.name, job):
            survey = source.survey(roles)
            if all(piece.rows == 0 for piece in survey.pieces):
                raise no_rows(source)
            sample = partial(_sample, source, survey.pieces)
            spec = table.resolve_columns(survey, sample, source.options)
            spec.needs_sample = not pack and config.max_error is not None
            notes += survey.notes + table.earlier.check_duplicates(source, survey, job.allow_duplicates)
            notes += [*_vector_warnings(survey, spec, reused), *_option_warnings(table, spec, sample)]
            units = plan_units(index, source, survey.pieces, spec.layout.width, workers, config.num_shards)
            if config.fit_rows and pack and not reused:  # Otherwise the input is read only once as it is.
                add_sample(units, source, survey.pieces, spec.layout.width, config.fit_rows, workers)
        baselines = reused.quality.baselines() if reused else None
    with naming(table.name, job):
        for option, limits in (("--max-clipped", config.max_clipped), ("--max-error", config.max_error)):
            limits_by_feature(option, limits, spec.layout, spec.sparse)  # A misspelt name must not cost a job.
    plan = TablePlan(
        name=table.name,
        source_kind=source.kind,
        input_options=source.options,
        **source.to_plain(),
        spec=spec,
        features=list(roles.features),
        keep=config.keep,
        drop=config.drop,
        on_bad_row=config.on_bad_row,
        format=config.format,
        max_bad_share=config.max_bad_share,
        max_clipped=config.max_clipped,
        max_error=config.max_error,
        collect=collect,
        lean=config.lean,
        baseline=baselines[0] if baselines else None,
        sparse_baseline=baselines[1] if baselines else None,
        notes=notes,
    )
    return plan, units


def _vector_warnings(survey: Survey[Any], spec: TableSpec, reused: ReusedFit | None) -> Iterator[str]:
    features = [*spec.layout.spans, *(name for name, problem in survey.unread_vectors.items() if not problem)]
    for name, problem in survey.unread_vectors.items():
        yield unread_vector_note(survey.schema.field(name), problem, None if reused else features)


def _option_warnings(table: _Table, spec: TableSpec, sample: Sample) -> Iterator[str]:
    if unfitted := [f"{value:g}" for value in table.requested.missing_values if value not in spec.missing_values]:
        yield (
            f"The fit does not count {listing(unfitted)} as missing, so --missing applies only to CSV cells "
            "spelt that way, and not to other input or to serving. To change that, fit again with --missing."
        )
    scheme = table.reused.fit.codec.scheme if table.reused else spec.fit_options.scheme
    if has_gigl_layout(scheme, table.config.format):
        yield from loader_warnings(spec, table.config.format, sample)


def _sample(source: Source[Any], pieces: list[Piece[Any]], field: pa.Field) -> Iterator[pa.Array]:
    """A column's values from the start of up to 64 pieces across the input, a bounded number from each."""
    pieces = pieces[:: max(len(pieces) // 64, 1)]
    for piece in pieces:
        seen = 0
        for batch in source.read(piece, pa.schema([field]), 1024):
            yield batch.data.column(0)
            if (seen := seen + len(batch.data)) > _SAMPLED_ROWS // len(pieces):
                break


def _install_fit(plan: Plan, index: int, table: _Table) -> bool:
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
    if table.existing and stored and (stored.bfloat16, len(stored.profiles)) == (fit.bfloat16, len(fit.profiles)):
        fitted = Fitted(fit=table.existing.entry.fit)
    else:
        fitted = Fitted(fit=folder.write_fit(index, fit))
    if table.reused.statistics and not plan.pack:
        fitted.summaries = folder.name(JobFile.PASS_1_SUMMARIES, table=index)
        folder.write_statistics(fitted.summaries, table.reused.statistics)
    folder.claim(folder.fitted(index), fitted)
    return True
