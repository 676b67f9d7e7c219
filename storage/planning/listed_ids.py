"""The ids that a delete is given: in files as for `--id-file`, or in memory."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...quantization.errors import ConfigError, DataError, FeatpackError, error_for
from ..access.id_keys import as_ids, is_string, keys_of
from ..base.batches import shown
from ..base.columns import is_text, plain_array, plain_type
from ..sources import InputOptions, Roles
from ..sources.files.aligned import AlignedFiles
from ..sources.files.format import row_place

_WHOLE_NUMBER = r"^-?\d+$"


@dataclass
class ListedIds:
    """Distinct ids in the user's order. If a file's `header` might be an id, it is the last of `values`."""

    values: pa.Array
    header: str | None = None
    """That file's path."""


def listed_ids(ids: Any, id_field: pa.Field, options: InputOptions) -> ListedIds:
    """Raises `ConfigError` or `DataError` if they cannot be ids of the column `id_field`."""
    header = None
    if isinstance(ids, str | os.PathLike):
        values, header = _read(os.fspath(ids), id_field, options)
    else:
        values = as_ids(list(ids) if isinstance(ids, Iterable) and not hasattr(ids, "__getitem__") else ids)[0]
    is_uuid, values = values.type == pa.uuid(), plain_array(values)
    values = pc.unique(values.filter(pc.invert(values.is_null(nan_is_null=True))))
    values = values.cast(pa.uuid()) if is_uuid else values
    if pa.types.is_floating(values.type) and not pa.types.is_floating(plain_type(id_field.type)):
        numbers = values.to_numpy()
        for rounded in numbers[np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)][:1]:
            raise DataError(
                f"--ids: the ids are floats, and one as large as {rounded:.0f} may have been rounded to another id. "
                "Save them as integers or as text."
            )
    try:
        keys_of(values, id_field.type)
    except ConfigError as error:
        raise ConfigError(f"--ids: {error}") from None
    if header is not None:
        with suppress(pa.ArrowException):  # Otherwise it is no id.
            return ListedIds(pa.concat_arrays([values, pa.array([header]).cast(values.type)]), os.fspath(ids))
    return ListedIds(values)


def _read(path: str, id_field: pa.Field, options: InputOptions) -> tuple[pa.Array, str | None]:
    """Text is read as the output's column has it, so that 007 stays 007 where ids are strings. UUIDs are text."""
    kind = pa.string() if is_string(id_field.type) and not is_text(plain_type(id_field.type)) else id_field.type
    roles = Roles(id=id_field.name, stored=pa.schema({id_field.name: kind}))
    try:
        values, header = AlignedFiles({"id": [path]}, options, roles).read_ids()
    except FeatpackError as error:
        raise error_for(error.exit_status, re.sub(r"--id-file|--input(?![\w-])", "--ids", str(error))) from None
    if is_text(values.type) and not is_string(kind):
        values = pc.replace_substring_regex(pc.utf8_trim_whitespace(values), r"\.0*$", "")
        if (row := pc.index(pc.match_substring_regex(values, _WHOLE_NUMBER), False).as_py()) >= 0:
            raise DataError(
                f"--ids: {path}, {row_place(row)}, has {shown(values[row].as_py())}, but the output's ids are {kind}. "
                "Correct or remove that line. A .txt file has no header."
            )
        with suppress(pa.ArrowInvalid):
            values = values.cast(pa.uint64() if kind == pa.uint64() else pa.int64())
    return values.combine_chunks(), header
