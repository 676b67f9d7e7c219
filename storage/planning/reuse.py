"""What a job takes from earlier outputs: a fit, saved statistics, or the table that it appends to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import pyarrow as pa

from ...quantization.base.layout import match_names
from ...quantization.base.options import FitOptions
from ...quantization.errors import ConfigError, DataError, listing
from ...quantization.forms.rotated import Rotated
from ...quantization.rotation.groups import SAMPLE
from ...quantization.statistics.sample import RowSample
from ...quantization.statistics.table import Statistics
from ..base.columns import item_type
from ..base.records import encode_schema
from ..categories.column import Categorical
from ..errors import ManifestError
from ..job.table_files import removed_rows_note
from ..output.assessment import assess
from ..output.folder import Output, OutputTable
from ..output.gigl import shard_columns
from ..output.manifest import DEFAULT_TABLE
from ..output.marginals import recover_profiles
from ..output.quality import Quality
from ..sources.options import SIDE_FILE_OPTIONS
from ..table.categorical import check_same_names, value_counts, with_limits, with_top_counts
from ..table.fit import Fit
from ..table.packing import fit_table
from ..table.roles import TableSpec
from .config import TableConfig

COLUMN_OPTIONS = frozenset({"raw", "fill", "nullable", "log_scale"})
"""The fit options that describe single columns, and hold under any scheme."""
SHORT_SAMPLE = (
    "These statistics have only the core of the row sample, as those of packed rows do, so a rotation that is fitted "
    "from them may lose a little more than one fitted from --input."
)


@dataclass
class ReusedFit:
    """A fit that the job need not make, and its quality on the rows that it was made from."""

    fit: Fit
    quality: Quality
    statistics: Statistics | None = None
    """Set if the fit was made just now, from these saved statistics."""
    spec: TableSpec | None = None
    """Set together with `statistics`."""
    notes: Sequence[str] = ()
    """Warnings for the user."""


@dataclass
class SavedStatistics:
    """The merged statistics of a table in one or more earlier outputs."""

    statistics: Statistics
    fits: dict[str, Fit]
    """Each output's fit, by its folder. All have the same features."""
    label: str | None
    """Set if all the outputs have the same label, so that their class sums could be merged."""
    removed_rows: int
    """The deleted and superseded rows that the statistics still count."""


def _open(option: str, folder: str, table: str) -> OutputTable:
    try:
        output = Output(folder)
    except ManifestError as error:
        raise ConfigError(f"{option}: {error}") from None
    lone = len(output.manifest.tables) == 1 and DEFAULT_TABLE in (table, *output.manifest.tables)
    return output.table(None if lone or table == DEFAULT_TABLE else table)


def _with_default_bits(options: FitOptions) -> FitOptions:
    """So that options which say 8 bits and options which imply them compare equal."""
    return options.model_copy(update={"bits": options.bits or (8 if options.scheme == "clip" else None)})


def _shown(options: FitOptions, key: str) -> Any:
    return options.model_dump(mode="json")[key]


def reused_fit(name: str, config: TableConfig, existing: OutputTable | None) -> ReusedFit | None:
    """The fit that lets the table skip pass 1, if any. Raises `ConfigError` if an option contradicts it."""
    if config.statistics:
        return _fit_from_statistics(merge_statistics(name, config.statistics), config)
    origin = _open("--fit", config.fit, name) if config.fit else existing
    if origin is None:
        return None
    fit = origin.fit_for_encoding()
    if existing and origin is not existing:
        fit = _same_fit(existing, fit)
    fit.profiles = fit.profiles or recover_profiles(origin, fit)
    requested, fitted = config.subset(FitOptions), _with_default_bits(fit.fit_options)
    pairs = {key: (_shown(requested, key), _shown(fitted, key)) for key in requested.to_plain()}
    if config.sparse:
        pairs["sparse"] = config.sparse, [feature.name for feature in fit.sparse]
    categorical = [vocabulary.column for vocabulary in fit.vocabularies.values()]
    check_same_names(config.categorical, categorical, f"the fit of {origin.output.folder}")
    for column, asked in zip(
        categorical, with_limits(categorical, config.max_categories, config.min_count), strict=True
    ):
        for key in ("max_categories", "min_count"):
            if getattr(asked, key) != getattr(column, key):
                pairs[key] = f"{getattr(asked, key)} for {column.name}", getattr(column, key)
    for key, (value, at_fit) in pairs.items():
        if value != at_fit:
            raise ConfigError(
                f"--{key.replace('_', '-')} is {value}, but the fit of {origin.output.folder} has {at_fit}. "
                "Leave the option out, or fit again."
            )
    return ReusedFit(fit, origin.read_quality())


def _same_fit(existing: OutputTable, requested: Fit) -> Fit:
    """The fit of the table to append to, once it is known to be the one that --fit names."""
    fit, folder = existing.fit_for_encoding(), existing.output.folder
    if fit.layout != requested.layout:  # The first release's fit_id can be the same for other columns.
        raise ConfigError(
            f"--append: {folder} has another fit than --fit: its columns are {listing(fit.layout.spans)}, "
            f"and not {listing(requested.layout.spans)}. Leave --fit out."
        )
    if fit.fit_id != requested.fit_id:
        raise ConfigError(f"--append: {folder} has another fit than --fit. Leave --fit out.")
    fit.bfloat16 = sorted({*fit.bfloat16, *requested.bfloat16})
    return fit


def merge_statistics(table: str, folders: Sequence[str]) -> SavedStatistics:
    """Merge a table's statistics from earlier outputs. Raises `ConfigError` if their features differ."""
    origins = [_open("--statistics", folder, table) for folder in folders]
    for origin in origins:
        origin.require_statistics(
            "a new fit or a plan", "Give its rows with --input instead, or reuse its fit with --fit."
        )
    fits = {origin.output.folder: origin.fit_for_encoding() for origin in origins}
    columns = {folder: _features_of(fit) for folder, fit in fits.items()}
    first = next(iter(columns))
    for folder in columns:
        if columns[folder] != columns[first]:
            raise ConfigError(f"--statistics: {folder} has other features than {first}.")
    for name in {name for fit in fits.values() for name in fit.layout.shapes}:  # An earlier release recorded none.
        if len(shapes := {fit.layout.shapes.get(name) for fit in fits.values()} - {None}) > 1:
            raise ConfigError(f"--statistics: the column {name!r} has the shapes {listing(sorted(map(str, shapes)))}.")
    for folder, count in Counter(origin.output.folder for origin in origins).most_common(1):
        if count > 1:
            raise ConfigError(f"--statistics names {folder} twice, which would count its rows twice.")
    saved, labels = [origin.statistics() for origin in origins], {origin.entry.label for origin in origins}
    label_types = {type(each.classes.labels[0]) for each in saved if each.classes and each.classes.labels}
    label = labels.pop() if len(labels) == 1 and len(label_types) <= 1 else None
    dropped = ("damage",) if label else ("damage", "classes")
    kept = (
        Statistics({name: part for name, part in each.parts.items() if not name.startswith(dropped)}) for each in saved
    )
    return SavedStatistics(
        reduce(Statistics.merge, kept), fits, label, sum(origin.entry.removed_rows for origin in origins)
    )


def _features_of(fit: Fit) -> tuple[Any, ...]:
    columns = (vocabulary.column for vocabulary in fit.vocabularies.values())
    return fit.layout, [feature.name for feature in fit.sparse], [(c.name, c.kind, c.is_list) for c in columns]


def _inherited_categorical(fits: dict[str, Fit], config: TableConfig) -> list[Categorical]:
    """The fits' categorical columns, with the limits of `config` over theirs."""
    fitted = {folder: [vocabulary.column for vocabulary in fit.vocabularies.values()] for folder, fit in fits.items()}
    (first_folder, first), *others = (
        (folder, with_limits(columns, config.max_categories, config.min_count)) for folder, columns in fitted.items()
    )
    check_same_names(config.categorical, first, first_folder)
    for folder, columns in others:
        for key in ("max_categories", "min_count"):
            if [getattr(column, key) for column in first] != [getattr(column, key) for column in columns]:
                raise ConfigError(
                    f"--statistics: {first_folder} and {folder} were fitted with different --{key.replace('_', '-')}. "
                    "Give that option, to say which you want."
                )
    return first


def _count_notes(fit: Fit, statistics: Statistics) -> list[str]:
    """A warning for the vocabularies that may differ from those that the rows themselves would give."""
    inexact = []
    for index, vocabulary in enumerate(fit.vocabularies.values()):
        counts = value_counts(statistics, index)
        wants_more = len(counts.counts) == len(vocabulary.values) < vocabulary.column.max_categories
        if counts.is_estimate or (counts.is_cut and wants_more):
            inexact.append(vocabulary.name)
    note = (
        f"The saved statistics have only the most frequent values of {listing(inexact)}, so the vocabulary may lack or "
        "misplace some rare ones. For exact counts, fit on the rows with --input."
    )
    return [note] * bool(inexact)


def _inherited_options(fits: dict[str, Fit], requested: FitOptions) -> FitOptions:
    """`requested` over the fits' options. The scheme's options carry over only if none of them is requested anew."""
    stated = requested.model_fields_set
    carried = set(COLUMN_OPTIONS if stated - COLUMN_OPTIONS else FitOptions.model_fields) - stated
    (first_folder, first), *others = fits.items()
    for folder, other in others:
        a, b = _with_default_bits(first.fit_options), _with_default_bits(other.fit_options)
        for key in sorted(key for key in carried if _shown(a, key) != _shown(b, key)):
            raise ConfigError(
                f"--statistics: {first_folder} was fitted with --{key.replace('_', '-')} {_shown(a, key)} "
                f"and {folder} with {_shown(b, key)}. Give that option, to say which you want."
            )
    inherited = first.fit_options
    return requested.replace(**{key: getattr(inherited, key) for key in carried & inherited.model_fields_set})


def _fit_from_statistics(saved: SavedStatistics, config: TableConfig) -> ReusedFit:
    fits = list(saved.fits.values())
    names, others = list(fits[0].layout.spans), {*config.sparse, *fits[0].vocabularies}
    dense = [name for name in config.features if name not in others]
    if config.features and match_names("--features", dense, names) != names:
        raise ConfigError(f"--features differs from those of --statistics ({listing(names)}). Leave it out.")
    spec = TableSpec(
        columns=list(max(fits, key=lambda fit: len(fit.layout.shapes)).layout.columns),
        label=saved.label,
        passed=[],
        categorical=_inherited_categorical(saved.fits, config),
        sparse=[feature.name for feature in fits[0].sparse],
        sparse_size=config.sparse_size,
        source_schema=encode_schema(pa.schema([])),
        options=_inherited_options(saved.fits, config.subset(FitOptions)),
        bfloat16=sorted({name for fit in fits for name in fit.bfloat16}),
        missing_values=sorted({value for fit in fits for value in fit.missing_values}),
    )
    statistics = with_top_counts(saved.statistics, spec.categorical)
    fit = fit_table(spec, statistics)
    is_rotated = any(isinstance(segment, Rotated) for segment in fit.codec.segments)
    notes = [SHORT_SAMPLE] if is_rotated and lacks_extra_rows(statistics) else []
    notes += [removed_rows_note(saved.removed_rows)] * bool(saved.removed_rows)
    return ReusedFit(fit, assess(spec, fit, statistics), statistics, spec, notes + _count_notes(fit, statistics))


def lacks_extra_rows(statistics: Statistics) -> bool:
    """Whether pass 1 over the same rows would gather a larger row sample than these statistics have."""
    sample = statistics.parts.get(SAMPLE)
    return isinstance(sample, RowSample) and sample.lacks_extra_rows


def inherit(config: TableConfig, existing: OutputTable) -> TableConfig:
    """An appended run's options, with the table's id, label, columns, format and --lean where it leaves them out."""
    entry = existing.entry
    fixed: dict[str, Any] = {"id": entry.id, "label": entry.label, "format": entry.format}
    fixed |= entry.edges.model_dump(include={"src", "dst", "src_table", "dst_table"}) if entry.edges else {}
    lean: dict[str, Any] = {"lean": True} if (entry.runs[-1] if entry.runs else entry).lean else {}
    if not entry.runs:  # A bare fit has no shards that the new ones must match.
        return TableConfig(**lean | fixed | config.model_dump(exclude_unset=True))
    for key, value in fixed.items():
        if value and getattr(config, key) == key and getattr(config, f"{key}_file", None):
            continue  # --id-file or --label-file alone gives its column a default name. The table's name replaces it.
        if key in config.model_fields_set and getattr(config, key) not in (None, value):
            flag = f"--{key.replace('_', '-')}"
            was = f"{flag} {value}" if value else f"no {flag}"
            raise ConfigError(
                f"--append: the output was packed with {was}, so {getattr(config, key)!r} cannot be used."
            )
    last = existing.run_input(entry.runs[-1])
    # An earlier run's id and label files would give the new rows the old rows' ids and labels.
    carried: dict[str, Any] = last.input_options.without(*SIDE_FILE_OPTIONS, "snapshot", "where").to_plain()
    if config.no_header or config.has_header:
        carried = {key: value for key, value in carried.items() if key not in ("no_header", "has_header")}
    if carried.get("input_format") == "binary":  # --width implies it, and lets a file with a header be recognised.
        del carried["input_format"]
    carried |= {"keep": last.keep, "drop": last.drop} | lean
    return TableConfig(**carried | config.model_dump(exclude_unset=True) | fixed)


def conform(spec: TableSpec, fit: Fit, existing: OutputTable) -> TableSpec:
    """The spec with the existing shards' columns, in their order and types."""
    if not existing.entry.runs:
        return spec
    for name in set(spec.bfloat16) - set(existing.fit_for_encoding().bfloat16):
        kind = existing.run_input(existing.entry.runs[-1]).spec.input_schema.field(name).type
        if pa.types.is_integer(item_type(kind)):
            raise ConfigError(
                f"--append: the output took the integers of {name!r} as numbers, so --bfloat16 cannot name it now. "
                "If they were bfloat16 all along, pack all rows again with --overwrite."
            )
    stored, schema = existing.entry.shard_schema, spec.input_schema
    wanted = shard_columns(spec, fit, existing.entry.format).schema
    if differing := set(wanted.names) ^ set(stored.names):
        raise DataError(
            f"--append: the input and the output differ in the columns {listing(sorted(differing))}. "
            "Supply those that are missing, and leave new ones out with --drop."
        )
    for name in spec.passed:
        have, want = schema.field(name), stored.field(spec.stored_name(name)).with_name(name)
        if have.type != want.type:
            if not _widens(have.type, want.type):
                raise DataError(
                    f"--append: the column {name!r} holds {have.type}, but the output has {want.type}. Write the new "
                    "files with that type, or pack all files again in one type with --overwrite."
                )
            schema = schema.set(schema.get_field_index(name), want)
    passed = sorted(spec.passed, key=lambda name: stored.get_field_index(spec.stored_name(name)))
    changes: dict[str, Any] = {"passed": passed, "source_schema": encode_schema(schema)}
    return TableSpec(**spec.model_dump() | changes)


def _widens(have: pa.DataType, want: pa.DataType) -> bool:
    """Whether a checked cast keeps every value or fails."""
    types = pa.types
    if types.is_null(have) or (types.is_integer(have) and types.is_integer(want)):
        return True
    if types.is_floating(have) and types.is_floating(want):
        return bool(have.bit_width <= want.bit_width)
    return {have, want} in ({pa.string(), pa.large_string()}, {pa.binary(), pa.large_binary()})
