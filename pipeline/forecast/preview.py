"""The work of `featpack plan`: find or gather each table's statistics, forecast, and write the config to run."""

import json
import os
import tempfile
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass
from typing import Any

from ...quantization.base.layout import match_names
from ...quantization.base.options import FitOptions, Options
from ...quantization.errors import ConfigError, FeatpackError, listing
from ...quantization.rotation.groups import sampled_rows
from ...quantization.scheme import get_scheme
from ...storage import Output
from ...storage.filesystems import files
from ...storage.filesystems.buckets import using
from ...storage.output.folder import OutputTable
from ...storage.output.manifest import DEFAULT_TABLE, MANIFEST
from ...storage.output.sizes import Sizes
from ...storage.planning.config import TableConfig
from ...storage.planning.repack import with_packed_roles
from ...storage.planning.reuse import COLUMN_OPTIONS, SHORT_SAMPLE, lacks_extra_rows, merge_statistics
from ...storage.tools.describe import describe_columns
from ..config.job import Config
from ..config.runner import RunnerOptions
from ..driver import run_fit
from .candidates import forecast_candidates
from .folder_size import FolderForecaster
from .forecaster import SIZES, Forecast, Forecaster, options_for, setting_of
from .held_out import HeldOutSummary, measure, searchable_columns
from .probe.scoring import one_blas_thread
from .probe.target import Task
from .recommendation import recommend
from .sampling import read_sample

_FIT_KEYS = frozenset(FitOptions.model_fields)
_Tables = dict[str, TableConfig]


@dataclass(frozen=True)
class ProbeOptions:
    """Whether to try the settings on a sample of the input, and the probe's task if the user states it."""

    enabled: bool = True
    task: Task | None = None


def preview(config: Config, probing: ProbeOptions, *, progress: bool = False) -> dict[str, Any]:
    """Each table's forecasts under `tables`, and under `config` a config with the chosen settings."""
    with using(config.access):
        config = with_packed_roles(config)
    tables = config.table_configs()
    if config.append or any(table.fit for table in tables.values()):
        raise ConfigError("--fit and --append keep an earlier fit, which leaves nothing to plan. Leave them out.")
    for table in tables.values():
        scheme = get_scheme(table.scheme)  # A misspelt name must not cost a pass over the data.
        if table.goal == "model" and "goal" not in scheme.accepts:
            raise ConfigError(f"the {scheme.name} scheme does not use --goal. Leave one of them out.")
    if all(table.statistics for table in tables.values()):
        return _forecast(_with_earlier_options(tables), config, probing)
    if config.output:
        if any(table.lean for table in tables.values()):
            raise ConfigError("a plan's --output keeps statistics and input rows, which --lean forbids. Leave one out.")
        _run_pass_1(tables, config, config.output, progress)
        tables = {name: table.replace(statistics=[config.output]) for name, table in tables.items()}
        return _forecast(tables, config, probing) | {"folder_bytes": _folder_bytes(config.output, config)}
    if config.runner and not config.runner.lower().startswith("direct"):
        raise ConfigError(f"--runner {config.runner} needs --output, a folder that its workers can reach.")
    with tempfile.TemporaryDirectory(prefix="featpack-plan-") as scratch:
        _run_pass_1(tables, config, scratch, progress)
        return _forecast(tables, config, probing, scratch)


def _folder_bytes(folder: str, config: Config) -> int | None:
    with using(config.access):
        return Sizes(Output(folder)).folder_bytes


def _explicit_options(options: Options) -> dict[str, Any]:
    return options.model_dump(mode="json", exclude_unset=True, exclude_none=True)


def _config_keys(tables: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The tables' options as a config file has them."""
    return tables[DEFAULT_TABLE] if list(tables) == [DEFAULT_TABLE] else {"tables": tables}


def _run_pass_1(tables: _Tables, config: Config, output: str, progress: bool) -> None:
    """Gather every scheme's statistics. The fit uses the default scheme, so that an impossible size cannot fail it."""
    if files.is_file(f"{files.absolute(output)}/{MANIFEST}") and Output(output).manifest.rows:
        raise ConfigError(
            f"{output} holds packed rows, which a plan never replaces. "
            f"Plan from its statistics with `featpack plan {output}`, or name another --output."
        )
    unsized = {}
    for name, table in tables.items():
        unsized[name] = _explicit_options(table.without("lean", *_FIT_KEYS - COLUMN_OPTIONS))
        if table.columns:  # Naming a column of integers there makes it a feature.
            unsized[name]["columns"] = {pattern: {} for pattern in table.columns}
    job = config.without(*TableConfig.model_fields, "tables").replace(output=output, **_config_keys(unsized))
    run_fit(job, progress=progress, collect=FitOptions(scheme="auto"))


def _with_earlier_options(tables: _Tables) -> _Tables:
    """The tables' options over those that made their statistics. With no tables named, those of the earlier output."""
    if list(tables) == [DEFAULT_TABLE]:
        tables = dict.fromkeys(_open(tables[DEFAULT_TABLE].statistics[0]).manifest.tables, tables[DEFAULT_TABLE])
    joined = {}
    for name, table in tables.items():
        origins = [_origin(_open(folder), name) for folder in table.statistics]
        _check_features(table.features, origins[0])
        jobs = [job for origin in origins for job in _earlier_configs(origin)]
        inputs = list(dict.fromkeys(path for job in jobs for path in job.input))
        earlier = _explicit_options(jobs[0].without(*_FIT_KEYS, "fit", "lean").replace(input=inputs))
        fitted = _explicit_options(origins[0].fit().fit_options.without("scheme", "goal", *SIZES))
        joined[name] = TableConfig(
            **{key: value for key, value in earlier.items() if value} | fitted | _explicit_options(table)
        )
    return joined


def _check_features(patterns: list[str], origin: OutputTable) -> None:
    """Statistics cover only the features that they were gathered for."""
    fit = origin.fit()
    columns, sparse = list(fit.layout.spans), {*(feature.name for feature in fit.sparse), *fit.vocabularies}
    with suppress(ConfigError):
        if not patterns or match_names("--features", [p for p in patterns if p not in sparse], columns) == columns:
            return
    raise ConfigError(
        f"--features differs from the features of {origin.output.folder} ({listing(columns)}). "
        "To plan for others, give --input in place of that output."
    )


def _open(folder: str) -> Output:
    if not files.is_file(f"{files.absolute(folder).removesuffix(f'/{MANIFEST}')}/{MANIFEST}"):
        raise ConfigError(f"{folder} is not an earlier output: it has no {MANIFEST}. Data goes after --input.")
    return Output(folder)


def _origin(output: Output, table: str) -> OutputTable:
    return output.table(table if len(output.manifest.tables) > 1 else None)


def _earlier_configs(table: OutputTable) -> list[TableConfig]:
    """The table's options in each job that added to it."""
    output = table.output
    configs = [output.load(lambda plan: json.loads(plan)["config"], run.plan) for run in table.entry.runs]
    jobs = [Config(**config).table_configs() for config in configs or [output.manifest.config]]
    return [tables.get(table.name) or tables[DEFAULT_TABLE] for tables in jobs]


def _forecast(tables: _Tables, config: Config, probing: ProbeOptions, scratch: str | None = None) -> dict[str, Any]:
    described, chosen = {}, {}
    with ThreadPoolExecutor(config.workers or min(os.cpu_count() or 1, 4)) as pool, using(config.access):
        for name, table in tables.items():
            folders = [scratch] if scratch else table.statistics
            described[name], options = _plan_table(name, table, folders, probing, pool)
            chosen[name] = _explicit_options(table.without(*_FIT_KEYS)) | _explicit_options(options)
    # Beam's options may hold secrets.
    runner = config.model_dump(include=RunnerOptions.model_fields.keys() - {"beam", "verbose"}, exclude_unset=True)
    return {"tables": described, "config": _config_keys(chosen) | runner, "folder_bytes": None}


def _plan_table(
    name: str, table: TableConfig, folders: list[str], probing: ProbeOptions, pool: Executor
) -> tuple[dict[str, Any], FitOptions]:
    """The table's description, and the fit options of its chosen setting. `folders` hold its statistics."""
    saved, options = merge_statistics(name, folders), table.subset(FitOptions)
    fit, request = next(iter(saved.fits.values())), setting_of(options)
    forecaster = Forecaster(saved.statistics, fit, options)
    candidates = forecast_candidates(forecaster, request, pool)
    if not candidates.forecasts and candidates.notes:
        raise ConfigError(candidates.notes[-1])
    held_out = HeldOutSummary()
    if probing.enabled and candidates.forecasts:
        held_out = _measure(candidates.forecasts, forecaster, table, files.absolute(folders[0]), probing.task, pool)
    choice, reason = recommend(candidates.forecasts, request, held_out.probe)
    columns = describe_columns(_origin(_open(folders[0]), name), fit)
    columns["left_out_columns"] = [
        column for column in columns["left_out_columns"] if column not in (table.id, table.label)
    ]
    folder = FolderForecaster(forecaster, table.lean)
    description = {
        "rows": saved.statistics.rows,
        "features": fit.layout.width,
        "sparse": [feature.name for feature in fit.sparse],
        "categorical": {name: len(vocabulary) for name, vocabulary in fit.vocabularies.items()},
        **columns,
        "sampled_rows": sampled_rows(saved.statistics) if table.statistics else 0,  # Scratch statistics are removed.
        "float32_bytes": forecaster.float32_bytes,
        "probe": {"label": table.label, **asdict(held_out.probe)} if held_out.probe else None,
        "recall_rows": held_out.searched_rows,
        "settings": [
            asdict(forecast) | folder.sizes(forecast) | {"chosen": forecast is choice}
            for forecast in candidates.forecasts
        ],
        "reason": reason if choice else None,
        "notes": candidates.notes
        + held_out.notes
        + [SHORT_SAMPLE] * (lacks_extra_rows(saved.statistics) and bool(choice)),
    }
    return description, options_for(options, choice.setting) if choice else options


def _measure(
    forecasts: list[Forecast],
    forecaster: Forecaster,
    table: TableConfig,
    output: str,
    task: Task | None,
    pool: Executor,
) -> HeldOutSummary:
    """Measure the forecasts on a sample of the input, or say why not."""
    layout, notes = forecaster.fit.layout, []
    if not layout.width:
        unseen = "sparse features" if forecaster.fit.sparse else "categorical columns"
        return HeldOutSummary(notes=[f"No probe: it does not see {unseen}."] if table.label else [])
    if not table.label:
        notes.append("To see what a model loses under each setting, name its --label.")
    elif table.label == table.id:
        notes.append("No probe: the label is the id.")
        table = table.without("label")
    if not (table.label or searchable_columns(layout)):
        return HeldOutSummary(notes=notes)
    wanted = " or ".join(["probe"] * bool(table.label) + ["recall"] * bool(searchable_columns(layout)))
    try:
        if not table.input:
            raise ConfigError("the statistics do not say where it is")
        sample = read_sample(table, forecaster.fit, output)
    except (FeatpackError, OSError) as error:
        reason = str(error).removeprefix("--input ").rstrip(".")
        return HeldOutSummary(notes=[f"No {wanted} without the input ({reason}). If it has moved, add --input."])
    if table.label and sample.labels is None:
        notes.append(f"No probe: the input has no column {table.label!r}.")
    with one_blas_thread() if table.label else nullcontext():
        summary = measure(forecasts, forecaster, sample, task, pool)
    summary.notes += notes
    return summary
