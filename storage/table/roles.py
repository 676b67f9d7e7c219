"""Deciding what each input column is: a feature, an id, a label, passed through or dropped."""

import math
import shlex
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from functools import cached_property
from typing import Annotated, Any

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, field_serializer

from ...quantization.base.layout import Column, Layout, match_names
from ...quantization.base.options import ByName, FitOptions, Names, Options, Stored
from ...quantization.errors import ConfigError, DataError, did_you_mean, listing
from ...quantization.fitting import check_options
from ..base.columns import (
    index_columns,
    is_bytes,
    is_fractional,
    is_numeric,
    is_text,
    is_vector,
    item_type,
    plain_array,
    plain_type,
)
from ..base.records import Record, SparingRecord, decode_schema, encode_schema
from ..categories.column import MAX_CATEGORIES, Categorical, original_name
from ..sources.matrices import other_shape, shape_of, with_shapes
from ..sources.options import InputOptions, Patterns, Roles
from ..sources.reshape import bfloat16_patterns
from .categorical import check_fitted, choose_categorical, with_limits
from .fit import Fit
from .sparse import MAX_INDEX, dense_fit_options, source_columns

_MAX_ADVISED = 50


class UnknownWidthError(DataError):
    """No row of a vector column was found that shows its width."""


class ColumnRoles(Options):
    """The options that give input columns their roles."""

    features: Names = Field(default_factory=list)
    """The model's features in order, by name or glob. By default every float column without another role."""
    id: str | None = None
    """The column that identifies a row."""
    label: str | None = None
    """The column whose classes get mean features."""
    keep: Names = Field(default_factory=list)
    """Pass only these columns through, beside the id and label."""
    drop: Names = Field(default_factory=list)
    """Leave these columns out."""
    sparse: Names = Field(default_factory=list)
    """Features given as indices and values, which stay sparse."""
    sparse_size: dict[str, Annotated[int, Field(ge=1, le=MAX_INDEX + 1)]] = Field(default_factory=dict)
    """Their dimensions by name, where the data does not state them."""
    categorical: Names = Field(default_factory=list)
    """Columns of categories or of lists of them. Rows store integer codes from a fitted vocabulary."""
    max_categories: ByName[Annotated[int, Field(ge=1, le=MAX_CATEGORIES)]] = None
    """The most values in a vocabulary (1,000,000 unless given). By column: 1000,user=50000,item=off."""
    min_count: ByName[Annotated[int, Field(ge=1, lt=2**62)]] = None
    """A value that occurs fewer times than this gets the code for unknown. By column: 5,country=1."""
    src: str | None = None
    """In a table of edges, the column of source node ids."""
    dst: str | None = None
    """In a table of edges, the column of destination node ids."""
    src_table: str | None = None
    """The node table that src refers to, if there are several."""
    dst_table: str | None = None
    """The node table that dst refers to, if there are several."""

    def hints(self, options: FitOptions, fit: Fit | None = None) -> Roles:
        """What a source must know of the roles to choose its columns' types. A reused `fit` fixes the features."""
        return Roles(
            id=self.id,
            label=self.label,
            exact=(*self.keep, *filter(None, (self.src, self.dst))),
            features=tuple(fit.layout.spans if fit else self.features),
            sparse=tuple([feature.name for feature in fit.sparse] if fit else self.sparse),
            dropped=tuple(self.drop),
            implied=options.named_columns,
            fitted_bfloat16=tuple(fit.bfloat16 if fit else ()),
            endpoints=tuple(filter(None, (self.src, self.dst))),
            categorical=tuple(fit.vocabularies if fit else self.categorical),
        )


class Edges(Record):
    """The endpoint columns of an edge table, and the node tables whose ids they hold."""

    src: str
    dst: str
    src_table: str | None = None
    dst_table: str | None = None


class TableSpec(SparingRecord):
    """A table's columns once their roles are settled."""

    omitted_if_empty = ("categorical",)
    columns: list[Column]
    id: str | None = None
    label: str | None = None
    absent: dict[str, str] = Field(default_factory=dict)
    """The id or label that was named but is not there, which a given fit can do without."""
    edges: Edges | None = None
    passed: list[str]
    """The columns that the shards hold unchanged, each under its `stored_name`."""
    categorical: list[Categorical] = Field(default_factory=list)
    left_out: list[str] = Field(default_factory=list)
    """The numeric columns that could be features but are not. Those with a role, or named in --drop, do not count."""
    unpacked_vectors: list[str] = Field(default_factory=list)
    """The columns without a role that hold vectors, or look as if they did."""
    sparse: list[str]
    sparse_size: dict[str, int]
    source_schema: str
    """The input columns that are used, as a base64 Arrow schema."""
    options: Stored[FitOptions]
    bfloat16: list[str] = Field(default_factory=list)
    """The feature columns whose 16-bit integers are bfloat16 numbers."""
    missing_values: list[float] = Field(default_factory=list)
    needs_sample: bool = False
    """Whether pass 1 keeps a row sample under any scheme, so that a gate has an error to judge without pass 2."""

    @field_serializer("columns")
    def _plain_columns(self, columns: list[Column]) -> list[dict[str, Any]]:
        return [column.to_plain() for column in columns]

    @cached_property
    def layout(self) -> Layout:
        """Where each feature column lies in the feature matrix."""
        return Layout(tuple(self.columns))

    @cached_property
    def input_schema(self) -> pa.Schema:
        """`source_schema`, decoded."""
        return decode_schema(self.source_schema)

    @cached_property
    def fit_options(self) -> FitOptions:
        """The options of the dense features."""
        return dense_fit_options(self.options, self.sparse)

    def stored_name(self, name: str) -> str:
        """The shards' name for one of `passed`. A categorical column's own name is that of its codes."""
        return original_name(name) if any(column.name == name for column in self.categorical) else name

    @property
    def fit_schema(self) -> pa.Schema:
        """The columns that pass 1 reads."""
        sparse = [column for name in self.sparse for column in source_columns(name, self.input_schema)]
        needed = {*self.layout.spans, self.label, *sparse, *(column.name for column in self.categorical)}
        return pa.schema([field for field in self.input_schema if field.name in needed] or list(self.input_schema)[:1])


def resolve(
    schema: pa.Schema,
    roles: ColumnRoles,
    options: FitOptions,
    sample: Callable[[pa.Field], Iterable[pa.Array]],
    fit: Fit | None = None,
    reading: InputOptions | None = None,
    unread_vectors: Mapping[str, str] | None = None,
) -> TableSpec:
    """Settle the roles. `sample` gives a column's first values, for a vector's width. A `fit` fixes the features.

    `reading` says how the input's values become numbers. It can add bfloat16 columns to a `fit`, but no missing
    values, since the rows that were fitted or packed before would then be served differently.
    `unread_vectors` are those of the source's survey.
    """
    names = schema.names
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise DataError(f"the input has {count} columns named {name!r}. Rename all but one.")
    keys = {option: getattr(roles, option) for option in ("id", "label", "src", "dst") if getattr(roles, option)}
    absent = {option: keys.pop(option) for option in ("id", "label") if fit and keys.get(option) not in (None, *names)}
    for option, name in keys.items():
        if name not in names:
            known = f"{did_you_mean(name, names)} The columns are {listing(names, 20)}."
            raise ConfigError(f"--{option}: there is no column {name!r}.{known}")
        kind = plain_type(schema.field(name).type)
        if option != "label" and (pa.types.is_nested(kind) or pa.types.is_temporal(kind) or pa.types.is_boolean(kind)):
            raise ConfigError(f"--{option}: the column {name!r} holds {kind}, but ids are whole numbers or strings.")
    if ("src" in keys) != ("dst" in keys):
        raise ConfigError("a table of edges needs both --src and --dst.")
    kept, dropped = match_names("--keep", roles.keep, names), set(match_names("--drop", roles.drop, names))
    if both := dropped & {*kept, *keys.values(), *roles.features, *roles.categorical}:
        raise ConfigError(f"--drop names {listing(sorted(both))}, which another option needs.")
    sparse = [feature.name for feature in fit.sparse] if fit else roles.sparse
    for name in roles.sparse_size.keys() - set(sparse):
        raise ConfigError(f"sparse_size: {name!r} is not a sparse feature.{did_you_mean(name, sparse)}")
    held = {column for name in sparse for column in source_columns(name, schema)}
    categorical = _categorical_columns(schema, roles, keys, fit, dropped, held)
    categories = {column.name for column in categorical if column.name in names}
    held |= categories
    if fit:
        columns = _fitted_columns(schema, fit, roles.features)
    else:
        chosen = _choose_features(schema, roles, options, {*keys.values(), *dropped, *held}, set(kept))
        columns = [_describe(schema.field(name), sample) for name in chosen if name not in held]
    if not (columns or sparse or categorical or "src" in keys):
        for name, problem in (unread_vectors or {}).items():
            raise ConfigError(f"there is no usable feature. {unread_vector_note(schema.field(name), problem, [name])}")
        found = listing((f"{field.name} ({field.type})" for field in schema), 12)
        raise ConfigError(
            f"there is no usable feature: no column of floats, fractional decimals or float vectors is free of another "
            f"role. Integers and booleans must be named with --features. The columns are {found}."
        )
    coded = {column.name for column in columns} | held
    others = {*kept} if roles.keep else set(names) - coded - dropped
    exact = {*others, *keys.values()} - (categories - set(roles.keep))
    passed = [name for name in names if name in exact]
    for name in (name for name in categories if original_name(name) in exact | categories):
        raise ConfigError(f"the column {original_name(name)!r} has a name that {name!r} needs. Rename or drop it.")
    left_out = numeric_columns(schema, {*coded, *dropped, *keys.values(), *index_columns(schema)})
    bfloat16 = Patterns(*(bfloat16_patterns(reading) if reading else ()), *(fit.bfloat16 if fit else ()))
    edges = None
    if roles.src and roles.dst:
        edges = Edges(src=roles.src, dst=roles.dst, src_table=roles.src_table, dst_table=roles.dst_table)
    used = pa.schema([schema.field(name) for name in sorted(coded.union(passed))])
    spec = TableSpec(
        columns=columns,
        id=keys.get("id"),
        label=keys.get("label"),
        absent=absent,
        edges=edges,
        passed=passed,
        categorical=categorical,
        left_out=left_out,
        unpacked_vectors=[*(name for name in left_out if is_vector(schema.field(name).type)), *(unread_vectors or ())],
        sparse=sparse,
        sparse_size=roles.sparse_size,
        source_schema=encode_schema(with_shapes(used, {column.name: column.shape for column in columns})),
        options=options,
        bfloat16=sorted(name for name in coded if name in bfloat16),
        missing_values=fit.missing_values if fit else reading.missing_values if reading else [],
    )
    if columns and not fit:
        check_options(spec.layout, spec.fit_options)
    return spec


def _categorical_columns(
    schema: pa.Schema, roles: ColumnRoles, keys: dict[str, str], fit: Fit | None, dropped: set[str], sparse: set[str]
) -> list[Categorical]:
    if fit:
        columns = [vocabulary.column for vocabulary in fit.vocabularies.values()]
        check_fitted(schema, columns)
        for role in ("id", "src", "dst"):
            if keys.get(role) in fit.vocabularies:
                raise ConfigError(f"--{role}: the column {keys[role]!r} is categorical in the fit, so it is not exact.")
        return columns
    if both := sparse & set(roles.categorical):
        raise ConfigError(f"--categorical and --sparse both name {listing(sorted(both))}.")
    skipped = {*dropped, *sparse, *roles.features, *index_columns(schema)}
    columns = choose_categorical(schema, roles.categorical, keys, skipped)
    return with_limits(columns, roles.max_categories, roles.min_count)


def unread_vector_note(field: pa.Field, problem: str, features: list[str] | None) -> str:
    """The warning for one of a survey's `unread_vectors`. `features` would pack it, or are None under a reused fit."""
    form = "bytes" if is_bytes(field.type) else "text" if is_text(item_type(field.type)) else "lists of lists"
    form = "part of a struct" if pa.types.is_struct(field.type) else form
    if features is None:
        advice = "To pack it, fit again and name it in --features."
    elif len(features) > _MAX_ADVISED or any("," in name for name in features):
        advice = "To pack it, name it in --features with the other features, for which globs will do."
    else:
        advice = f"To pack it, pass --features {shlex.quote(','.join(features))}"
    return f"The column {field.name!r} looks like a vector left as {form}, so it is not packed. {problem or advice}"


def numeric_columns(schema: pa.Schema, taken: Container[str | None]) -> list[str]:
    """The names of the columns that hold numbers, booleans or vectors of them, other than those `taken`."""
    numeric = (field for field in schema if is_numeric(field.type) and not pa.types.is_null(item_type(field.type)))
    return [field.name for field in numeric if field.name not in taken]


def _choose_features(
    schema: pa.Schema, roles: ColumnRoles, options: FitOptions, taken: set[str], kept: set[str]
) -> list[str]:
    index = set(index_columns(schema))
    if not roles.features:
        named = set(options.named_columns)
        return [
            field.name
            for field in schema
            if field.name not in taken
            and (
                field.name in named
                or (is_fractional(field.type) and field.name not in kept and field.name not in index)
            )
        ]
    chosen = match_names("--features", [name for name in roles.features if name not in roles.sparse], schema.names)
    if roles.label in roles.features:
        raise ConfigError(f"--features names the label {roles.label!r}, which would leak it to the model.")
    skipped_by_globs = taken | index
    return [name for name in chosen if name in roles.features or name not in skipped_by_globs]


def _describe(field: pa.Field, sample: Callable[[pa.Field], Iterable[pa.Array]]) -> Column:
    kind = plain_type(field.type)
    if not is_numeric(kind):
        raise ConfigError(f"the column {field.name!r} holds {field.type}, so it cannot be a feature. Leave it out.")
    if not is_vector(kind):
        return Column(field.name)
    if shape := shape_of(field):
        return Column.of_shape(field.name, shape)
    if pa.types.is_fixed_size_list(kind) and kind.list_size:
        return Column(field.name, kind.list_size, vector=True)
    for values in sample(field):
        lengths = Counter(pc.list_value_length(plain_array(values)).to_pylist())
        for width, _ in lengths.most_common():  # The usual length, so that an error blames the odd row.
            if width:
                return Column(field.name, width, vector=True)
    raise UnknownWidthError(
        f"the vector column {field.name!r} is null or empty in the rows sampled, so its width is unknown. "
        "Store it as a fixed-size list, or leave it out with --drop."
    )


def _fitted_columns(schema: pa.Schema, fit: Fit, named: list[str]) -> list[Column]:
    wanted, present = list(fit.layout.spans), set(schema.names)
    for column in fit.layout.columns:
        if column.name not in present:
            hint = did_you_mean(column.name, present - set(wanted))
            raise DataError(f"the fit needs the column {column.name!r}, which the input lacks.{hint}")
        kind = schema.field(column.name).type
        if not is_numeric(kind) or (column.width > 1 and not is_vector(kind) and not pa.types.is_null(kind)):
            raise DataError(f"the column {column.name!r} holds {kind}, but the fit has {column.width} numbers there.")
        shape = shape_of(schema.field(column.name))
        if shape and column.shape not in ((), shape) and math.prod(shape) == column.width:  # Otherwise each row is bad.
            raise DataError(f"the column {column.name!r} differs from the fit's: {other_shape(shape, column.shape)}")
    sparse = [*(feature.name for feature in fit.sparse), *fit.vocabularies]
    exact = [name for name in named if name in present and name not in sparse]
    if set(exact) - set(wanted) or (named and set(wanted) - set(match_names("--features", named, [*present, *sparse]))):
        raise ConfigError(f"--features differs from the fit's features ({listing(wanted)}). Leave it out.")
    return list(fit.layout.columns)
