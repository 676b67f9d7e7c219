"""What can be wrong with an output, with a request for its rows, or with the store that holds it."""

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


class BrokenLinkError(DataError, FileNotFoundError):
    """A symbolic link points to nothing."""


class StoreError(FeatpackError):
    """An object store failed a request. Not an `OSError`, which readers take for a damaged file."""


class AccessDeniedError(StoreError):
    """The credentials are missing, or lack the right."""


class StoreUnavailableError(StoreError):
    """The store was down, busy or out of reach for as long as its client retried. A later attempt may succeed."""
