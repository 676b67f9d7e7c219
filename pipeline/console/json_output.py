"""Printing a description as one line of JSON, without holding all its class means as Python objects or as text."""

import json
import sys
from collections.abc import Iterator
from typing import Any

from ...storage.output.class_means import ClassMeans


def print_json(value: dict[str, Any]) -> None:
    """Print what `json.dumps` would if each `ClassMeans` were a dict."""
    sys.stdout.writelines(_pieces(value))
    print()


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, ClassMeans):
        yield "{"
        for index, chunk in enumerate(value.chunks()):
            yield ", " * bool(index) + json.dumps(chunk)[1:-1]
        yield "}"
    elif isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' * bool(index)}{json.dumps(key)}: "
            yield from _pieces(item)
        yield "}"
    else:
        yield json.dumps(value)
