"""What the user can say about the input."""

import codecs
import math
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import pyarrow as pa
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ...quantization.base.options import Names, Options

MATRIX = "x"
"""The column that holds the matrix of NumPy, safetensors and headerless binary input."""
SIDE_FILE_OPTIONS = ("id_file", "label_file")

_ALIASES = {"feather": "arrow", "ipc": "arrow", "json": "jsonl", "ndjson": "jsonl", "numpy": "npy", "raw": "binary"}
VectorFormatName = Literal["fvecs", "ivecs", "bvecs", "fbin", "f16bin", "ibin", "u8bin", "i8bin"]
FormatName = Literal[
    "parquet", "arrow", "tfrecord", "npy", "npz", "safetensors", "binary", "csv", "tsv", "jsonl", VectorFormatName
]


def _format_name(value: Any) -> Any:
    return _ALIASES.get(value.lower(), value.lower()) if isinstance(value, str) else value


def _delimiter(value: str) -> str:
    value = {"tab": "\t", "\\t": "\t"}.get(value.lower(), value)
    if len(value) != 1 or not value.isascii() or value in '"\r\n\0':
        raise ValueError(f"give one ASCII character, such as ';' or tab, not {value!r}")
    return value


def _mark(value: str) -> str:
    if len(value) != 1 or not value.isascii() or not value.isprintable() or value.isalnum() or value in " _":
        raise ValueError(f"give one ASCII punctuation character, not {value!r}")
    return value


def _quote(value: str) -> str:
    return "none" if value.lower() == "none" else _mark(value)


def _version(value: Any) -> Any:
    """YAML reads a version as a number or a time."""
    return str(value) if isinstance(value, int | date) and not isinstance(value, bool) else value


def _encoding(value: str) -> str:
    try:
        "".encode(value)
    except (LookupError, UnicodeError):
        raise ValueError(f"{value!r} is not a text encoding. Try utf-8, utf-16, cp1252 or latin-1") from None
    return codecs.lookup(value).name.removesuffix("-sig")


class InputOptions(Options):
    """How to read the input. Each is a key of the config file and a flag."""

    input_format: Annotated[FormatName | None, BeforeValidator(_format_name)] = None
    """The input's format, such as parquet, csv or binary. Detected from its first bytes and name unless given."""
    delimiter: Annotated[str, AfterValidator(_delimiter)] | None = None
    """CSV: the character between fields, when the header does not tell."""
    quote: Annotated[str, AfterValidator(_quote)] | None = None
    """CSV: the character around values, or none if no value is quoted. By default a double quote."""
    escape: Annotated[str, AfterValidator(_mark)] | None = None
    """CSV: the character that makes the next one ordinary, such as the backslash in Spark's files."""
    decimal: Literal[".", ","] = "."
    """CSV: the decimal mark."""
    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
    """CSV and JSON Lines: the text encoding."""
    skip_rows: int = Field(default=0, ge=0)
    """CSV and JSON Lines: lines to skip at the top of each file, such as a title."""
    no_header: bool = False
    """CSV: the first line is data. The columns are named f0, f1 and so on."""
    has_header: bool = False
    """CSV: the first line names the columns, even if the names read as a row of data."""
    keep_empty_rows: bool = False
    """CSV: separators alone, or an empty line in a file of one column, are a row of missing values."""
    missing: Names = Field(default_factory=list)
    """More spellings of missing in CSV, and dense features' values that mean missing in any format, such as -999."""
    text_columns: Names = Field(default_factory=list)
    """CSV and JSON Lines: columns to read as text, whatever they look like."""
    sample_rows: int = Field(default=10_000, ge=1)
    """CSV, JSON Lines and TFRecord: rows, shared among the files, from which the columns are learnt."""
    input_schema: str | None = None
    """TFRecord: a tensorflow-metadata schema. By default, a schema.pbtxt beside the files."""
    dtype: str | None = None
    """Headerless binary: the type of the values, such as float32, bfloat16 or >f8."""
    width: int | None = Field(default=None, ge=1)
    """Headerless binary, and NumPy arrays of one dimension: the values in a row."""
    member: str | None = None
    """Which to read of several: the matrix of an .npz or .safetensors file, or the table of a featpack output."""
    bfloat16: Names = Field(default_factory=list)
    """Columns whose 16-bit integers or 2-byte values are bfloat16 numbers."""
    id_file: str | None = None
    """A file, folder or glob with one id for each row of the input."""
    label_file: str | None = None
    """The same for labels."""
    snapshot: Annotated[str, BeforeValidator(_version)] | None = None
    """Tables: the version to read, such as a number, a snapshot id, a tag or a time. By default the latest."""
    where: str | None = Field(default=None, min_length=1)
    """Tables: read only the rows that pass this filter, in the table's own filter language."""

    @property
    def missing_values(self) -> list[float]:
        """Those of `missing` that are numbers."""
        numbers = set()
        for word in self.missing:
            with suppress(ValueError):
                numbers.add(float(word.replace(self.decimal, ".")))
        return sorted(number for number in numbers if math.isfinite(number))

    @property
    def side_files(self) -> dict[str, str]:
        """Those of `id_file` and `label_file` that are set, under "id" and "label"."""
        return {role: path for role, path in (("id", self.id_file), ("label", self.label_file)) if path}

    @model_validator(mode="after")
    def _check_text(self) -> Self:
        if self.no_header and self.has_header:
            raise ValueError("--no-header and --has-header exclude each other")
        if self.delimiter and self.delimiter in (self.quote, self.escape):
            raise ValueError("--delimiter must differ from --quote and --escape")
        return self


class Patterns:
    """Column names and globs. `name in patterns` tells whether one of them picks the name."""

    def __init__(self, *patterns: str | None) -> None:
        self.names = dict.fromkeys(filter(None, patterns))
        self.globs = [pattern for pattern in self.names if set(pattern) & set("*?[")]

    def __contains__(self, name: str) -> bool:
        return name in self.names or any(fnmatchcase(name, pattern) for pattern in self.globs)


@dataclass(frozen=True)
class Roles:
    """What the user has said of the columns, as names or globs. A format without types of its own may need it."""

    id: str | None = None
    label: str | None = None
    exact: tuple[str, ...] = ()
    """Other columns that must pass through unchanged: kept ones and edge endpoints."""
    features: tuple[str, ...] = ()
    """Those named as features. Empty if the default applies."""
    sparse: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    implied: tuple[str, ...] = ()
    """Those that an option such as --raw makes features when the default applies. A glob makes none."""
    binary: tuple[str, ...] = ()
    """Those of bytes that are not text, even if a sample of them passes for it."""
    fitted_bfloat16: tuple[str, ...] = ()
    """Those that a reused fit knows as bfloat16. Unlike others under that option, they may also come as floats."""
    endpoints: tuple[str, ...] = ()
    """Those of `exact` that hold the node ids of edges."""
    stored: pa.Schema | None = None
    """For an append or a check: the columns of the output. Where input can be read in two ways, these decide."""
    inherited: tuple[str, ...] = ()
    """For an append: the input options that come from the last run, and so may be untrue of the new files."""
    categorical: tuple[str, ...] = ()

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """The id, the label and the endpoints, in which whole numbers are integers however they are written."""
        return tuple(filter(None, (self.id, self.label, *self.endpoints)))

    def stored_type(self, name: str) -> pa.DataType | None:
        """The type of a column in the output, if it is there."""
        at = -1 if self.stored is None else self.stored.get_field_index(name)
        return None if self.stored is None or at < 0 else self.stored.field(at).type

    @cached_property
    def as_feature(self) -> Patterns:
        """The columns named as features, or else implied to be by other options."""
        return Patterns(*(self.features or (name for name in self.implied if not Patterns(name).globs)))

    @cached_property
    def as_exact(self) -> Patterns:
        """The id, the label and other columns whose values must stay exact."""
        return Patterns(self.id, self.label, *self.exact)

    @cached_property
    def as_dropped(self) -> Patterns:
        """The columns to drop."""
        return Patterns(*self.dropped)

    @cached_property
    def as_sparse(self) -> Patterns:
        """The sparse features, with each spelling of their index and value columns."""
        ends = ("", ".indices", ".values", "_indices", "_values")
        return Patterns(*(name + end for name in self.sparse for end in ends))

    @cached_property
    def as_categorical(self) -> Patterns:
        """The columns named as categorical. `names_categorical` tells which of them are."""
        return Patterns(*self.categorical)

    def names_categorical(self, name: str) -> bool:
        """A glob takes no column that another option names in full, nor a dropped one."""
        if name in self.as_categorical.names:
            return True
        has_role = name in self.keys or name in self.as_feature.names or name in self.as_sparse
        return name in self.as_categorical and not has_role and name not in self.as_dropped

    @cached_property
    def as_used(self) -> Patterns:
        """The columns named as features, exact, sparse or categorical."""
        return Patterns(*self.as_feature.names, *self.as_exact.names, *self.as_sparse.names, *self.categorical)

    def names_feature(self, name: str) -> bool:
        """A glob such as `*` does not make a feature of the id, the label or a dropped column."""
        if self.names_categorical(name):
            return False
        if name in self.as_feature.names:
            return name not in self.as_sparse.names
        return name in self.as_feature and name not in (self.id, self.label) and name not in self.as_dropped

    def allows_feature(self, name: str) -> bool:
        """Whether the column is a feature, or would be one if it held floats."""
        by_default = not self.features and name not in self.as_used and name not in self.as_dropped
        return by_default or self.names_feature(name)

    def ignores(self, name: str) -> bool:
        """Whether a column is dropped and has no other role, so that its values need no check."""
        return name in self.as_dropped and name not in self.as_used.names
