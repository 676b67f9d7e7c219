"""What can be wrong with an output, or with a request for its rows."""

from ..quantization.errors import DataError, FeatpackError


class ManifestError(DataError):
    """The manifest, or a file of metadata that it lists, is absent or damaged."""


class FormatVersionError(ManifestError):
    """A later featpack wrote the output."""


class ShardError(DataError):
    """A shard is absent, damaged, or not the one that the manifest lists."""


class FitMismatchError(DataError):
    """The output was packed with another fit than the caller expects."""


class RowIndexError(FeatpackError, IndexError):
    """A row number is not a whole number within the table."""


class UnknownIdError(DataError, KeyError):
    """No row has the id."""

    __str__ = Exception.__str__


class DuplicateIdError(DataError):
    """Several rows have one id."""
