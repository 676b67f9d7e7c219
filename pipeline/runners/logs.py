"""Hiding Beam's log without touching that of the program that runs featpack."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec


@contextmanager
def beam_log(shown: bool) -> Iterator[None]:
    """Beam writes to the root logger and to ones named after classes, so its records are known by their file."""
    specs = [] if shown else [find_spec(package) for package in ("apache_beam", "grpc")]
    hidden = tuple(os.path.dirname(spec.origin) + os.sep for spec in specs if spec and spec.origin)

    def keep(record: logging.LogRecord) -> bool:
        return not record.pathname.startswith(hidden)

    # Given a root logger without handlers, Beam adds one for good, and the host's later `basicConfig` does nothing.
    stand_in = logging.StreamHandler()
    if not logging.root.handlers:
        logging.root.addHandler(stand_in)
    handlers = list(logging.root.handlers)
    for handler in handlers:
        handler.addFilter(keep)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(keep)
        logging.root.removeHandler(stand_in)
