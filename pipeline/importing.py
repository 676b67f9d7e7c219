"""Keeping the garbage collector out of large imports."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """Importing Beam and numba makes a million objects and no garbage, and each collection would visit them."""
    if not gc.isenabled() or gc.get_freeze_count():  # The program manages the collector itself.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # These two move everything to the oldest generation, unvisited.
        gc.unfreeze()
        gc.enable()
