"""What a job knows before it sees a row: the output that is there, and each table's options and reused fit."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from ...quantization.base.options import FitOptions
from ...quantization.errors import ConfigError, FeatpackError, error_for
from ..errors import FormatVersionError, ManifestError
from ..filesystems import files
from ..output.folder import Output, OutputTable
from ..output.gigl import Sample
from ..output.manifest import MANIFEST
from ..output.shards import shard_format
from ..sources import InputOptions, Roles, Survey
from ..table.roles import TableSpec, resolve
from .config import JobConfig, TableConfig
from .reuse import ReusedFit, conform, inherit, reused_fit


@dataclass
class TableSetup:
    """A table of a job, without its rows."""

    name: str
    requested_name: str
    """An append without `tables` adds to the output's one table, whatever its `name`."""
    requested: TableConfig
    config: TableConfig
    """`requested`, with what an appended run inherits."""
    existing: OutputTable | None
    reused: ReusedFit | None

    @property
    def input_options(self) -> InputOptions:
        """How to read the input, with the bfloat16 columns of a reused fit."""
        options = self.config.subset(InputOptions)
        if self.reused and self.reused.fit.bfloat16:
            return options.replace(bfloat16=list(dict.fromkeys([*self.config.bfloat16, *self.reused.fit.bfloat16])))
        return options

    @property
    def roles(self) -> Roles:
        """What the source must know of the columns."""
        stored = self.existing.entry.shard_schema if self.existing and self.existing.entry.runs else None
        return replace(self.config.hints(self.config, self.reused.fit if self.reused else None), stored=stored)

    def resolve_columns(self, survey: Survey[Any], sample: Sample, reading: InputOptions | None = None) -> TableSpec:
        """Settle the roles of the surveyed columns, and check that the shards can take them."""
        config, fit = self.config, self.reused.fit if self.reused else None
        options = fit.fit_options if fit else config.subset(FitOptions)
        reading = reading or self.input_options
        spec = resolve(survey.schema, config, options, sample, fit, reading, survey.unread_vectors)
        if fit and self.existing:
            spec = conform(spec, fit, self.existing)
        shard_format(config.format).check(pa.schema([spec.input_schema.field(name) for name in spec.passed]))
        return spec


def open_base(config: JobConfig) -> tuple[str, bytes | None, Output | None]:
    """The output's absolute path, the content of its manifest if it has one, and the output if that can be opened."""
    if platform.system() == "Windows":
        raise ConfigError("featpack does not run on Windows. It supports Linux, so use WSL 2 or a container.")
    if config.output is None:
        raise ConfigError("--output is required.")
    output = files.absolute(config.output)
    if files.is_file(output):
        raise ConfigError(f"--output {config.output} is a file, not a folder.")
    if (current := files.read_if_present(f"{output}/{MANIFEST}")) is None:
        return output, None, None
    try:
        base = Output(output)
    except ManifestError as error:
        if config.append or (isinstance(error, FormatVersionError) and not config.overwrite):
            raise
        return output, current, None
    return output, base.content, base


def occupied(output: str, is_damaged: bool) -> str:
    """The message for a job that would replace an output unasked."""
    if is_damaged:
        return f"{output} already holds an output, which is damaged. Replace it with --overwrite."
    return (
        f"{output} already holds an output, made from other input or with other options. "
        "Replace it with --overwrite, or add to it with --append."
    )


@contextmanager
def naming(table: str, config: JobConfig) -> Iterator[None]:
    """Name the table in the block's errors, if the job has `tables`."""
    try:
        yield
    except FeatpackError as error:
        if not config.tables:
            raise
        raise error_for(error.exit_status, f"tables.{table}: {error}") from None


def set_up_table(name: str, requested: TableConfig, job: JobConfig, base: Output | None, pack: bool) -> TableSetup:
    """Find the table to append to and the fit to reuse. Raises `ConfigError` if the options contradict them."""
    if requested.fit and not pack:
        raise ConfigError("--fit leaves nothing to fit: use `featpack run`.")
    if requested.statistics and (requested.fit or job.append):
        raise ConfigError("--statistics makes a new fit, so it cannot go with --fit or --append.")
    if requested.statistics and requested.input and not pack:
        raise ConfigError("--statistics takes the place of --input. To count new rows, fit them first and add that.")
    existing, config, stored_name = None, requested, name
    if base and job.append and (name in base.manifest.tables or not job.tables):
        existing = base.table(name if job.tables else None)
        stored_name, config = existing.name, inherit(requested, existing)
    elif job.append and job.tables:  # A table's first append settles its node tables, as any other first job does.
        with suppress(ConfigError):
            config = job.model_copy(update={"append": False}).table_configs()[name]
    return TableSetup(stored_name, name, requested, config, existing, reused_fit(stored_name, config, existing))


def set_up_tables(config: JobConfig, is_new: bool) -> dict[str, TableSetup]:
    """Every table of a job that packs. If the job `is_new`, an output that is there cannot be its own result."""
    output, current, base = open_base(config)
    if is_new and current is not None and not (config.overwrite or config.append):
        raise ConfigError(occupied(output, base is None))
    setups = {}
    for name, table in config.table_configs().items():
        with naming(name, config):
            setups[name] = set_up_table(name, table, config, base, pack=True)
    return setups
