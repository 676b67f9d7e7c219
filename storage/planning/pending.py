"""Before the job: pin the input, see whether there is work to do, and plan it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from ...quantization.base.options import FitOptions
from ...quantization.errors import ConfigError, DataError, listing
from ..filesystems import files
from ..job.commit import no_rows
from ..job.edit import Edit
from ..job.plan import Plan, TablePlan, Unit
from ..output.folder import Output, OutputTable
from ..output.gates import limits_by_feature
from ..output.gigl import Sample, has_gigl_layout, loader_warnings
from ..output.manifest import History, Run, has_deletions
from ..sources import InputOptions, Piece, Source, Survey, open_source
from ..sources.chunks.memory import MemorySource
from ..sources.options import Patterns
from ..sources.reshape import bfloat16_patterns
from ..table.roles import TableSpec, unread_vector_note
from .appending import EarlierRuns, SourceMaker, check_overwrite
from .config import JobConfig, TableConfig
from .job import digest
from .partition import plan_units
from .repack import with_packed_roles
from .reuse import ReusedFit
from .sample import add_sample
from .setup import TableSetup, naming, occupied, open_base, set_up_table

_SAMPLED_ROWS = 2**20


@dataclass
class PendingTable(TableSetup):
    """A table of a job, with its rows."""

    source: Source[Any]
    """The rows to pack: for an append, only the new ones."""
    earlier: EarlierRuns
    erased: Output | None
    """The output that the job replaces, if rows were deleted from it and must not come back."""


@dataclass
class PendingJob:
    """A job whose input is pinned. Nothing has been written for it. `current` is the content of the manifest."""

    config: JobConfig
    pack: bool
    collect: FitOptions | None
    output: str
    current: bytes | None
    base: Output | None
    request: str
    fitting: list[Any]
    tables: list[PendingTable]
    """Those with work to do. There are none if the output already holds the job's result."""

    def plan(self, job: str, workers: int) -> Plan:
        """Survey the input, and plan the job of this name."""
        config, run_name = self.config, self.config.run_name or job
        planned = [
            _plan_table(at, table, workers, config, self.pack, self.collect) for at, table in enumerate(self.tables)
        ]
        edits = []
        for table, (table_plan, _) in zip(self.tables, planned, strict=True):
            with naming(table.name, config):
                if config.upsert and not (table_plan.spec.id or (table_plan.spec.edges and len(config.tables) > 1)):
                    raise ConfigError(
                        "--upsert finds the rows to replace by their ids, so it needs an output with --id."
                    )
                edits.append(table.earlier.edit(table.name, table.source, run_name, table_plan.spec.id))
        shards = sum(len(table.existing.entry.shards) for table in self.tables if table.existing)
        return Plan(
            job=job,
            request=self.request,
            output=self.output,
            base=None if self.current is None else files.checksum(self.current),
            pack=self.pack,
            append=config.append,
            run_name=run_name,
            config=config.model_dump(mode="json", exclude_unset=True, exclude={"beam"}),  # Those may hold secrets.
            tables=[table_plan for table_plan, _ in planned],
            units=[unit for _, units in planned for unit in units],
            edit=Edit(tables=list(filter(None, edits)), units=shards) if any(edits) else None,
        )


def pending_job(
    config: JobConfig, pack: bool, collect: FitOptions | None = None, sources: Mapping[str, SourceMaker] | None = None
) -> PendingJob:
    """Open the output and the input. The arguments and errors are those of `prepare`."""
    if config.append and not pack:
        raise ConfigError("--append needs rows to pack: use `featpack run`.")
    output, current, base = open_base(config)
    config, makers = with_packed_roles(config), sources or {}
    tables = [
        _open_table(key, table, config, base, pack, makers.get(key)) for key, table in config.table_configs().items()
    ]
    request, fitting = _request(config, tables, pack, collect), [_fit_facts(table) for table in tables]
    if config.append:
        tables = [table for table in tables if table.source.fragments]
    if base and (not tables or _already_done(base, request, tables, config)):
        tables = []
    elif current is not None and not (config.overwrite or config.append):
        raise ConfigError(
            occupied(output, base is None or (base.manifest.request == request and not base.manifest.has_deletions))
        )
    return PendingJob(
        config, pack, collect, output, current, base, request, fitting + ["restore"] * config.restore_deleted, tables
    )


def _open_table(
    name: str, requested: TableConfig, job: JobConfig, base: Output | None, pack: bool, make: SourceMaker | None
) -> PendingTable:
    with naming(name, job):
        if not (requested.input or make) and (pack or not requested.statistics):
            raise ConfigError("--input is required.")
        setup = set_up_table(name, requested, job, base, pack)
        make = make or partial(open_source, setup.config.input, output=files.absolute(str(job.output)))
        earlier, options = EarlierRuns(setup.existing, job), setup.input_options
        if setup.existing:
            source = earlier.new_rows(make, options, requested.subset(InputOptions), setup.roles)
        else:
            source = make(options)
        is_erased = base and base.manifest.has_deletions and job.overwrite and pack and not job.restore_deleted
        return PendingTable(**vars(setup), source=source, earlier=earlier, erased=base if is_erased else None)


def _fit_facts(table: PendingTable) -> Any:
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


def _request(config: JobConfig, tables: list[PendingTable], pack: bool, collect: FitOptions | None) -> str:
    """A hash of all that decides the result. Where and how the job runs does not."""
    facts: list[Any] = [files.absolute(str(config.output)), pack, config.run_name]
    facts += [collect and collect.model_dump(mode="json"), *["upsert"] * config.upsert]
    for table in tables:
        skipped = {"input", "fit", "statistics", *FitOptions.model_fields}
        options = table.requested.model_dump(mode="json", exclude=skipped, exclude_defaults=True)
        # An append's fit is the output's. The first append makes it, and its rerun must still be the same request.
        fit = None if config.append else _fit_facts(table)
        facts += [table.name, options, fit, table.source.identity()]
    return digest(facts)


def _already_done(base: Output, request: str, tables: list[PendingTable], config: JobConfig) -> bool:
    """Whether the output holds the result of this request, with none of its files missing."""
    matching_runs: list[tuple[OutputTable, History]] = []
    if config.append:
        for table in tables:
            same = [run for run in table.existing.entry.history() if run.request == request] if table.existing else []
            # A call on rows in memory that have since been superseded asks for them anew. A rerun of a job does not.
            is_new_call = config.upsert and not config.run_name and isinstance(table.source, MemorySource)
            if not (table.existing and same) or (is_new_call and same[-1].superseded):
                return False
            matching_runs.append((table.existing, same[-1:]))
    else:
        matching_runs = [(table, table.entry.history()) for table in base.tables()]
        if {base.manifest.request, *(run.request for _, runs in matching_runs for run in runs)} != {request}:
            return False
    if config.restore_deleted and any(has_deletions(run) for _, runs in matching_runs for run in runs):
        return False
    try:
        for stored, runs in matching_runs:
            files.parallel_map(base.read, () if config.append else set(stored.entry.metadata_paths()))
            # --overwrite is also the way to repair an output.
            files.parallel_map(
                stored.check_checksum if config.overwrite else stored.locate,
                [s for r in runs if isinstance(r, Run) for s in r.shards],
            )
    except DataError:
        return False
    return True


def _plan_table(
    index: int, table: PendingTable, workers: int, job: JobConfig, pack: bool, collect: FitOptions | None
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
            if table.erased:
                check_overwrite(table.erased, source, survey)
            sample = partial(_sample, source, survey.pieces)
            spec = table.resolve_columns(survey, sample, source.options)
            spec.needs_sample = not pack and config.max_error is not None
            notes += survey.notes + table.earlier.check_duplicates(source, survey, bool(job.upsert and spec.id))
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


def _option_warnings(table: PendingTable, spec: TableSpec, sample: Sample) -> Iterator[str]:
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
