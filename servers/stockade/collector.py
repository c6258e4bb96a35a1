"""Keeping the garbage collector away from what a process builds at its start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_off() -> Iterator[None]:
    """For imports, which make many objects and free few. No later collection looks at those, nor the one at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
