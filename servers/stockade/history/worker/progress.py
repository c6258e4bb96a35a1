"""Telling the person at a terminal how far a long piece of work has come."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

INTERVAL_SECONDS = 0.5

T = TypeVar("T")

LISTENER = ContextVar[Callable[[str], object] | None]("listener", default=None)


def counted(items: Collection[T], doing: str) -> Iterable[T]:
    listener = LISTENER.get()
    return _reporting(items, doing, listener) if listener else items


def _reporting(items: Collection[T], doing: str, listener: Callable[[str], object]) -> Iterator[T]:
    told = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - told > INTERVAL_SECONDS:
            listener(f"{doing}: {done:,} of {len(items):,}")
            told = time.monotonic()
        yield item
