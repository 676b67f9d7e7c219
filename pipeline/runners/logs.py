"""Hiding Beam's log without touching that of the program that runs featpack."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

_NOISY = tuple(f"{os.sep}{package}{os.sep}" for package in ("apache_beam", "grpc"))


@contextmanager
def beam_log(shown: bool) -> Iterator[None]:
    """Beam writes to the root logger and to ones named after classes, so its records are known by their file."""

    def keep(record: logging.LogRecord) -> bool:
        return shown or not any(package in record.pathname for package in _NOISY)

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
