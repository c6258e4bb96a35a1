"""Telling the person at a terminal how far a long piece of work has come."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

INTERVAL_SECONDS = 0.5

T = TypeVar("T")

LISTENER = ContextVar[Callable[[str], object] | None]("listener", default=None)


def counted(items: Collection[T], doing: str) -> Iterable[T]:
    """Iterate over the items, and report progress if there is a listener."""
    listener = LISTENER.get()
    return _reporting(items, doing, listener) if listener else items


def _reporting(items: Collection[T], doing: str, listener: Callable[[str], object]) -> Iterator[T]:
    last_report = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last_report > INTERVAL_SECONDS:
            listener(f"{doing}: {done:,} of {len(items):,}")
            last_report = time.monotonic()
        yield item
