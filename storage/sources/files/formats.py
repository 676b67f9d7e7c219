"""The reader of each file format."""

from functools import cache
from importlib import import_module

from .format import InputFormat
from .recognition import reader_name

_READERS = {
    "parquet": ("parquet.reader", "Parquet"),
    "arrow": ("arrow", "Arrow"),
    "numpy": ("arrays.reader", "Arrays"),
    "tfrecord": ("tfrecord", "TFRecord"),
    "csv": ("text.delimited", "Delimited"),
    "jsonl": ("text.jsonlines", "JsonLines"),
}


@cache
def format_reader(format_name: str) -> InputFormat:
    """The reader of a format. Each is imported on first use, since some load compiled kernels."""
    module, name = _READERS[reader_name(format_name)]
    return getattr(import_module(f".{module}", __package__), name)()
