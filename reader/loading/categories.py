"""The values behind a categorical column's codes, for the options that choose, split or join rows by value."""

import pyarrow as pa

from ...quantization.errors import DataError
from ...storage import Fit
from ...storage.categories.column import original_name
from ...storage.categories.vocabulary import rows_with_unknown


class ColumnValues:
    """Reads the input's values of a pass-through or categorical column from the shards.

    Without a `fit`, no column holds codes.

    Attributes:
        stored: The shards' column that it reads. For a categorical column that was also kept, the exact copy.
        vocabulary: Set if `stored` holds codes.
        type: The type of the values.
    """

    def __init__(self, name: str, schema: pa.Schema, fit: Fit | None) -> None:
        vocabularies = fit.vocabularies if fit else {}
        has_copy = name in vocabularies and original_name(name) in schema.names
        self.name, self.stored = name, original_name(name) if has_copy else name
        self.vocabulary = vocabularies.get(self.stored)
        self.type = schema.field(self.stored).type
        if self.vocabulary is not None:
            self.type = self.vocabulary.decode(pa.array([], self.type)).type

    def exact(self, stored: pa.Array | pa.ChunkedArray, purpose: str) -> pa.Array | pa.ChunkedArray:
        """The values of some rows. Raises `DataError` if one is unknown, since `purpose` cannot do without it."""
        if self.vocabulary is not None and rows_with_unknown(stored).any():
            raise self.unknown_error(purpose)
        return self.known(stored)

    def known(self, stored: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        """The values of some rows, with null for an unknown one."""
        return stored if self.vocabulary is None else self.vocabulary.decode(stored)

    def unknown_error(self, purpose: str) -> DataError:
        """The error for a row whose value is not stored."""
        return DataError(
            f"{purpose} needs the value of {self.name!r} in each row, but some rows have only the code for unknown, "
            f"since their value is not in its vocabulary. Pack with {self.name} in --keep as well as in "
            "--categorical, which stores the exact values beside the codes."
        )
