"""The tables and column roles that a job takes over from an output that is its input."""

from collections.abc import Mapping
from typing import Any, TypeVar

from ..access.decoded import kept_columns
from ..access.packed_source import chosen_table, output_folder
from ..categories.column import DEFAULT_MAX_CATEGORIES, original_name
from ..output.folder import Output, OutputTable
from ..sources.options import Patterns
from .config import JobConfig, TableConfig, layered

_Config = TypeVar("_Config", bound=JobConfig)


def with_packed_roles(config: _Config) -> _Config:
    """The config, with each input output's id, label, sparse and categorical columns and endpoints where it has none.

    If the input has several tables and `--member` names none, the job gets them all. Other input changes nothing.
    """
    if not config.tables:
        if (origin := _first_output(config)) is None:
            return config
        if config.member or len(origin.manifest.tables) == 1:
            roles = {} if _appended_tables(config) else _roles(chosen_table(origin, config.member), config, {})
            return config.replace(**roles)
        tables = {name: TableConfig(input=config.input, member=name) for name in origin.manifest.tables}
        config = config.without("input").replace(tables=tables)
    shared = config.subset(TableConfig).to_plain()
    whole = {name: TableConfig(**layered(shared, table.to_plain())) for name, table in config.tables.items()}
    origins = {name: chosen_table(o, table.member) for name, table in whole.items() if (o := _first_output(table))}
    if not origins:
        return config
    new_names = {(origin.output.folder, origin.name): name for name, origin in origins.items()}
    changed = {
        name: config.tables[name].replace(**_roles(origins[name], whole[name], new_names))
        for name in origins.keys() - _appended_tables(config)
    }
    return config.replace(tables=config.tables | changed)


def _first_output(table: TableConfig) -> Output | None:
    folder = output_folder(table.input[0]) if table.input else None
    return Output(folder) if folder else None


def _appended_tables(config: JobConfig) -> set[str]:
    """The tables that the job adds rows to. Those keep the roles that they have."""
    folder = output_folder(config.output) if config.append and config.output else None
    return set(Output(folder).manifest.tables) if folder else set()


def _roles(origin: OutputTable, config: TableConfig, new_names: Mapping[tuple[str, str], str]) -> dict[str, Any]:
    """Those of a table's roles that `config` does not state. `new_names` has the job's name for each input table."""
    entry, fit, dropped = origin.entry, origin.fit(), Patterns(*config.drop)
    keys = {"id": entry.id, "label": entry.label}
    roles: dict[str, Any] = {role: name for role, name in keys.items() if name and name not in dropped}
    if edges := entry.edges:
        roles |= {"src": edges.src, "dst": edges.dst}
        for role, nodes in (("src_table", edges.src_table), ("dst_table", edges.dst_table)):
            roles[role] = new_names.get((origin.output.folder, nodes or ""))
    columns = {"sparse": [feature.name for feature in fit.sparse], "categorical": list(fit.vocabularies)}
    originals = {original_name(name): name for name in fit.vocabularies}
    kept = [originals.get(name, name) for name in kept_columns(origin, fit) if name not in fit.vocabularies]
    if {*fit.layout.spans, *fit.vocabularies} & set(kept):  # By default a column would be only one.
        columns |= {"features": list(fit.layout.spans), "keep": kept}
    for role in columns.keys() & {"keep"} if config.fit or config.statistics else columns:
        roles[role] = [name for name in columns[role] if name not in dropped]
    if not (config.fit or config.statistics or "categorical" in config.model_fields_set):
        for key, default in (("max_categories", DEFAULT_MAX_CATEGORIES), ("min_count", 1)):
            limits = {name: getattr(fit.vocabularies[name].column, key) for name in roles["categorical"]}
            roles[key] = {name: limit for name, limit in limits.items() if limit != default}
    return {role: value for role, value in roles.items() if value and role not in config.model_fields_set}
