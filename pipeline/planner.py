"""Before the job: pin the input, settle each table's columns, and save the plan."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import pyarrow as pa

from ..quantization.errors import ConfigError, DataError, FeatpackError, error_for, listing
from ..quantization.options import FitOptions
from ..quantization.plain import to_bytes
from ..storage import Manifest, Output, files
from ..storage.errors import FormatVersionError, ManifestError
from ..storage.inputs import InputFile, InputOptions, Roles, Source, find_files, read_piece, survey
from ..storage.manifest import MANIFEST
from ..storage.output import OutputTable
from ..storage.plan import Fitted, JobFolder, Plan, TablePlan, Unit, parse_plan
from ..storage.publish import publish
from ..storage.roles import resolve
from ..storage.shards import shard_format
from .config import Config, TableConfig
from .earlier import GivenFit, conform, given_fit, inherit, new_files
from .units import plan_units

_SAMPLED_ROWS = 2**20


@dataclass
class Job:
    """A saved plan, and the tables that still need pass 1."""

    plan: Plan
    checksum: str
    unfitted: list[int]


@dataclass
class _Table:
    name: str
    config: TableConfig
    files: list[InputFile]
    existing: OutputTable | None
    given: GivenFit | None


def prepare(config: Config, workers: int, pack: bool, collect: FitOptions | None = None) -> Job | Manifest:
    """The job to run, or the manifest if the output already holds its result."""
    if config.output is None:
        raise ConfigError("--output is required.")
    if config.append and not pack:
        raise ConfigError("--append needs rows to pack: use `featpack run`.")
    output = files.absolute(config.output)
    if files.filesystem(output).stat(output):
        raise ConfigError(f"--output {config.output} is a file, not a folder.")
    current = files.read_if_present(f"{output}/{MANIFEST}")
    base = _open_base(output, config) if current is not None else None
    current = base.content if base else current
    tables = [_gather(name, own, config, base, pack) for name, own in config.table_configs().items()]
    request = _request(config, tables, pack, collect)
    if config.append:
        tables = [table for table in tables if table.files]
    if base and (not tables or _already_done(base, request, config)):
        publish(output, base.manifest)
        return base.manifest
    if current is not None and not (config.overwrite or config.append):
        raise ConfigError(f"{output} already holds an output. Replace it with --overwrite, or add to it with --append.")
    checksum = None if current is None else files.checksum(current)
    folder = JobFolder(output, files.checksum(f"{request} {checksum}".encode())[:12])
    if folder.read(folder.plan) is None:
        planned = [_plan_table(index, table, workers, config, collect) for index, table in enumerate(tables)]
        plan = Plan(
            job=folder.job,
            request=request,
            output=output,
            base=checksum,
            pack=pack,
            append=config.append,
            run_name=config.run_name or folder.job,
            config=config.model_dump(mode="json", exclude_unset=True, exclude={"beam"}),  # Those may hold secrets.
            tables=[table for table, _ in planned],
            units=[unit for _, units in planned for unit in units],
        )
        folder.claim(folder.plan, plan)
    content = files.read_bytes(folder.path(folder.plan))
    folder.delete(folder.result)
    unfitted = [index for index, table in enumerate(tables) if not _install_fit(folder, index, table, pack)]
    return Job(parse_plan(content), files.checksum(content), unfitted)


def _open_base(output: str, config: Config) -> Output | None:
    try:
        return Output(output)
    except ManifestError as error:
        if config.append or (isinstance(error, FormatVersionError) and not config.overwrite):
            raise
        return None


@contextmanager
def _naming(table: str, config: Config) -> Iterator[None]:
    try:
        yield
    except FeatpackError as error:
        if not config.tables:
            raise
        raise error_for(error.exit_status, f"tables.{table}: {error}") from None


def _gather(name: str, own: TableConfig, config: Config, base: Output | None, pack: bool) -> _Table:
    with _naming(name, config):
        if not own.input and (pack or not own.statistics):
            raise ConfigError("--input is required.")
        if own.fit and not pack:
            raise ConfigError("--fit leaves nothing to fit: use `featpack run`.")
        existing = None
        if base and config.append and (name in base.manifest.tables or not config.tables):
            existing = base.table(name if config.tables else None)
            name, own = existing.name, inherit(own, existing)
        found = find_files(own.input, files.absolute(str(config.output))) if pack or not own.statistics else []
        found = new_files(found, existing, config.run_name) if existing else found
        return _Table(name, own, found, existing, given_fit(name, own, existing))


def _request(config: Config, tables: list[_Table], pack: bool, collect: FitOptions | None) -> str:
    """A hash of all that decides the result. Where and how the job runs does not."""
    facts: list[Any] = [version("featpack"), files.absolute(str(config.output)), pack, config.run_name]
    facts.append(collect and collect.model_dump(mode="json"))
    for table in tables:
        skipped = {"input", "fit", "statistics"} | (set(FitOptions.model_fields) if table.given else set())
        options = table.config.model_dump(mode="json", exclude=skipped)
        given = table.given and (table.given.fit.fit_id, table.given.fit.feature_names)
        facts += [table.name, options, given, [(file.path, file.size, file.version) for file in table.files]]
    return files.checksum(json.dumps(facts).encode())


def _already_done(base: Output, request: str, config: Config) -> bool:
    """Whether this very request made the output, and all that it made is still there."""
    runs = {run.request for table in base.manifest.tables.values() for run in table.runs}
    whole = base.manifest.request == request and runs <= {request}
    if not (request in runs if config.append else whole):
        return False
    try:
        for table in base.tables():
            for path in set(table.entry.metadata_paths()) if not config.append else ():
                base.read(path)
            for shard in table.entry.shards:
                # --overwrite is also the way to repair an output.
                table.check_checksum(shard) if config.overwrite else table.locate(shard)
    except DataError:
        return False
    return True


def _plan_table(
    index: int, table: _Table, workers: int, job: Config, collect: FitOptions | None
) -> tuple[TablePlan, list[Unit]]:
    config, given, reading = table.config, table.given, InputOptions(**table.config.given(InputOptions))
    with _naming(table.name, job):
        if given and given.spec and not table.files:
            spec, source, units = given.spec, Source(pa.schema([]), []), []
        else:
            source = survey(table.files, reading, _roles(config, given))
            if all(piece.rows == 0 for piece in source.pieces):
                raise DataError(f"the input has no rows: {listing(file.path for file in table.files)}.")
            options = given.fit.options if given else config.given(FitOptions)
            spec = resolve(source.schema, config, options, lambda f: _sample(source, f, reading), given and given.fit)
            if given and table.existing:
                spec = conform(spec, given.fit, table.existing)
            shard_format(config.format).check(pa.schema([spec.input_schema.field(name) for name in spec.passed]))
            units = plan_units(index, table.files, source.pieces, spec.layout.width, workers, config.num_shards)
    plan = TablePlan(
        name=table.name,
        spec=spec,
        input_options=config.given(InputOptions),
        files=table.files,
        collect=collect and collect.model_dump(mode="json", exclude_unset=True),
        baseline=given.baseline if given and table.files else None,
        notes=source.notes,
        **config.model_dump(include={"format", "on_bad_row", "max_bad_share", "max_clipped", "max_error"}),
    )
    return plan, units


def _roles(config: TableConfig, given: GivenFit | None) -> Roles:
    features = list(given.fit.layout.spans) if given else config.features
    sparse = [feature.name for feature in given.fit.sparse] if given else config.sparse
    exact = (*config.keep, *filter(None, (config.src, config.dst)))
    return Roles(config.id, config.label, exact, tuple(features), tuple(sparse), tuple(config.drop))


def _sample(source: Source, field: pa.Field, reading: InputOptions) -> Iterator[pa.Array]:
    """A column's values from the start of up to 64 pieces across the input, a bounded number from each."""
    pieces = source.pieces[:: max(len(source.pieces) // 64, 1)]
    for piece in pieces:
        seen = 0
        for batch in read_piece(piece, pa.schema([field]), reading, 1024):
            yield batch.data.column(0)
            if (seen := seen + len(batch.data)) > _SAMPLED_ROWS // len(pieces):
                break


def _install_fit(folder: JobFolder, index: int, table: _Table, pack: bool) -> bool:
    """Save a given fit where pass 2 looks for it. Returns whether the table has a fit, given or from an earlier try."""
    if folder.read_fitted(index):
        return True
    if table.given is None:
        return False
    fitted = Fitted(fit=table.existing.entry.fit if table.existing else folder.write_fit(index, table.given.fit))
    if table.given.statistics and not pack:
        fitted.summaries = folder.attempt(index, "pass1", ".npz")
        folder.write(fitted.summaries, to_bytes(table.given.statistics.to_plain()))
    folder.claim(folder.fitted(index), fitted)
    return True
