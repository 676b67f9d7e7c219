"""The options that shape a fit. Each is a keyword of `fit`, a key of the config file and a flag."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PlainSerializer,
    Tag,
    ValidationError,
    model_validator,
)

from ..errors import ConfigError, did_you_mean
from .layout import Layout

_Item = TypeVar("_Item")
_Group = TypeVar("_Group", bound="Options")
_EXEMPT = ("off", "none")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _split(value: Any) -> Any:
    return [word.strip() for word in value.split(",") if word.strip()] if isinstance(value, str) else value


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] >= pair[1]:
        raise ValueError("the first number must be below the second")
    return pair


def parse_limits(value: Any) -> Any:
    """Turn text such as `0.05,price=0.2,time=off` into a mapping, and a mapping's `off` into None."""
    if isinstance(value, str) and "=" in value:
        pairs = [word.rpartition("=") for word in value.split(",") if word.strip()]
        value = {name.strip() if equals else "*": limit.strip() for name, equals, limit in pairs}
        if len(value) < len(pairs):
            raise ValueError("a feature has two limits")
    if not isinstance(value, Mapping):
        return value
    return {name: None if limit is False or str(limit).lower() in _EXEMPT else limit for name, limit in value.items()}


Names = Annotated[list[str], BeforeValidator(_split)]
Float32 = Annotated[float, Field(ge=-_FLOAT32_MAX, le=_FLOAT32_MAX)]
Pair = Annotated[tuple[_Item, _Item], BeforeValidator(_split), AfterValidator(_ascending)]
Range = Literal["mse", "minmax"] | Pair[Float32]
Percentiles = Pair[Annotated[float, Field(ge=0, le=100)]]
ByName = Annotated[
    Annotated[_Item | None, Tag("for-all")] | Annotated[dict[str, _Item | None], Tag("by-feature")],
    Discriminator(lambda value: "by-feature" if isinstance(value, dict) else "for-all"),
    BeforeValidator(parse_limits),
]
"""One limit for all features, or limits by name or glob."""


class Options(BaseModel):
    """The base of all option models. Keys may use hyphens for underscores, and invalid values raise `ConfigError`."""

    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise ConfigError(self._explain(error)) from None

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        values = {str(key).replace("-", "_"): value for key, value in values.items()}
        for key in sorted(values.keys() - cls.model_fields.keys()):
            raise ValueError(f"unknown key {key!r}.{did_you_mean(key, cls.model_fields)}")
        return values

    @classmethod
    def _explain(cls, error: ValidationError) -> str:
        problems: dict[str, list[str]] = {}
        for detail in error.errors():
            # A union adds its members' type names to the place, and they mean nothing to a user.
            place = ".".join(str(step) for step in detail["loc"] if "[" not in str(step) and "-" not in str(step))
            message = detail["msg"].removeprefix("Value error, ")
            if detail["type"] == "literal_error" and (known := cls.model_fields.get(str(detail["loc"][0]))):
                words = [word for word in get_args(known.annotation) if isinstance(word, str)]
                message += f", not {detail['input']!r}.{did_you_mean(str(detail['input']), words)}"
            elif not detail["type"].startswith(("value_error", "missing")):
                message += f", not {str(detail['input'])[:60]!r}"
            problems.setdefault(place, []).append(message)
        return "\n".join(f"{place}: " * bool(place) + "; or ".join(messages) for place, messages in problems.items())

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with some options changed.

        Args:
            **changes: The new values, by option name.

        Raises:
            ConfigError: A name is unknown or a value is invalid.
        """
        return type(self)(**{**self.model_dump(exclude_unset=True), **changes})

    def subset(self, group: type[_Group]) -> _Group:
        """These options as an instance of `group`, one of their base classes."""
        values = {name: getattr(self, name) for name in group.model_fields}
        return group.model_construct(self.model_fields_set & values.keys(), **values)

    def without(self, *names: str) -> Self:
        """A copy with the named options back at their defaults."""
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set - set(names)})

    def to_plain(self) -> dict[str, Any]:
        """The options that were set, as JSON values."""
        return self.model_dump(mode="json", exclude_unset=True)


Stored = Annotated[_Group, PlainSerializer(Options.to_plain)]
"""Options as a field of a stored record, which keeps only those that were set."""


class ColumnOptions(Options):
    """Overrides for some columns. An option that is not set keeps the table's value."""

    bits: int | None = Field(default=None, ge=0, le=8)
    """Pins the width, whatever the budget."""
    range: Range | None = None
    percentiles: Percentiles | None = None
    weight: float | None = Field(default=None, ge=1e-6, le=1e6)
    """The weight of the error in bit allocation (1 unless given)."""
    one_scale: bool | None = None
    """Whether a vector's dimensions weigh equally, rather than by their variance. Judged from the data unless given."""
    padded: bool | None = None
    """Whether a matrix has a bit for each position that marks a vector of zeros. Unless given, if it has any."""
    shared_levels: bool | None = None
    """Whether a matrix's positions all have the same levels. Unless given, only those with few real values share."""


@dataclass(frozen=True)
class FeatureSettings:
    """The options resolved for one feature. `percentiles` takes precedence over `range`."""

    bits: int | None
    range: str | tuple[float, float]
    percentiles: tuple[float, float] | None
    log_scale: bool
    weight: float = 1.0
    one_scale: bool | None = None
    pinned: bool = False
    """Whether `bits` was given for this feature, rather than for the table."""
    shared_levels: bool | None = None


class FitOptions(Options):
    """The options of a fit. Set at most one of `bits`, `bytes_per_row` and `target_error`.

    Raises:
        ConfigError: A key is unknown, a value is invalid, or several options set the row size.
    """

    scheme: str = "clip"
    """How features become codes: clip unless given, or auto under a byte budget, an error target or a goal."""
    goal: Literal["error", "model"] = "error"
    """What to keep: error (least squared error), or model (each scalar feature's values and order, for a model)."""
    bits: int | None = Field(default=None, ge=1, le=8)
    """Bits for each feature (8 unless given). For pca, trellis, auto and --goal model, the average."""
    bytes_per_row: int | None = Field(default=None, ge=1)
    """The most bytes that a whole packed row may take. Bits go where they lower the error most."""
    target_error: float | None = Field(default=None, gt=0, lt=1)
    """Use the fewest bytes that keep the squared error within this share of the variance, such as 0.01."""
    effort: int = Field(default=2, ge=1, le=3)
    """How hard the trellis code searches, 1 to 3. Each step lowers the error a little and slows encoding."""
    range: Range = "mse"
    """The clip range: mse (least squared error), minmax, or LOW,HIGH."""
    percentiles: Percentiles | None = None
    """Clip at these two percentiles instead, such as 0.5,99.5."""
    raw: Names = Field(default_factory=list)
    """Features that keep float32 and their place in the matrix."""
    log_scale: Names = Field(default_factory=list)
    """Features whose steps are even in a signed logarithm."""
    nullable: Names = Field(default_factory=list)
    """Features that get a missing-value bit even if no value is missing yet."""
    fill: Literal["mean"] | Float32 | None = None
    """Replace missing values with the mean or a number, instead of marking them."""
    columns: dict[str, ColumnOptions] = Field(default_factory=dict)
    """Settings by column name or glob. A later entry overrides an earlier one."""
    params: dict[str, Any] = Field(default_factory=dict)
    """Settings particular to the scheme."""

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        given = [name for name in ("bits", "bytes_per_row", "target_error") if getattr(self, name) is not None]
        if len(given) > 1:
            flags = " and ".join("--" + name.replace("_", "-") for name in given)
            raise ValueError(f"{flags} each set the size of a row. Give one; `columns` can pin some features' bits.")
        if self.goal == "model" and self.target_error:
            raise ValueError("--goal model takes --bits or --bytes-per-row, not --target-error.")
        if "scheme" not in self.model_fields_set and (self.bytes_per_row or self.target_error or self.goal == "model"):
            self.scheme = "auto"
            self.model_fields_set.discard("scheme")  # So that a copy without the budget is clip again.
        return self

    @property
    def named_columns(self) -> tuple[str, ...]:
        """The names and globs in the per-column options. A column named in full there becomes a feature."""
        return (*self.raw, *self.log_scale, *self.nullable, *self.columns)

    def settings(self, layout: Layout) -> list[FeatureSettings]:
        """Resolve the table's options and the `columns` overrides for each feature.

        Args:
            layout: The feature columns.

        Returns:
            One `FeatureSettings` per feature, in matrix order.

        Raises:
            ConfigError: A pattern in `log_scale` or `columns` matches no feature.
        """
        log_scale = layout.select("--log-scale", self.log_scale)
        chosen: list[dict[str, Any]] = [
            {"bits": self.bits, "range": self.range, "percentiles": self.percentiles, "log_scale": bool(flag)}
            for flag in log_scale
        ]
        for pattern, options in self.columns.items():
            changes = options.model_dump(exclude_none=True, exclude={"padded"})
            if "range" in changes:
                changes.setdefault("percentiles", None)
            if "bits" in changes:
                changes["pinned"] = True
            for feature in np.flatnonzero(layout.select("columns", [pattern])):
                chosen[feature].update(changes)
        return [FeatureSettings(**values) for values in chosen]
