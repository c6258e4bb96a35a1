"""Formatting paths for git and for messages, and decoding git's output."""

import hashlib
import os
from collections.abc import Collection, Iterable

from stockade.calls.text import one_line, some_of

MAX_LISTED = 30  # paths in one message
MAX_PATHSPECS = 100  # git compares each path with each pathspec


def empty_object(kind: str, algorithm: str) -> str:
    """Return the id of the empty blob or tree."""
    return hashlib.new(algorithm, f"{kind} 0\0".encode(), usedforsecurity=False).hexdigest()


def literal(paths: Iterable[str]) -> list[str]:
    """Return pathspecs that match exactly these paths, with no globs or other magic. "" stands for the top."""
    return [f":(literal){path}" if path else "." for path in paths]


def narrowed_to(paths: Collection[str]) -> list[str]:
    """Return pathspecs that spare git a look at other paths. There are none if matching them would cost more."""
    return literal(paths) if len(paths) <= MAX_PATHSPECS else []


def excluding(paths: Iterable[str]) -> list[str]:
    return [f":(exclude,literal){path}" for path in paths]


def nul_list(paths: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


def listed(paths: Iterable[str]) -> str:
    return some_of(map(one_line, sorted(paths)), MAX_LISTED)


def all_listed(paths: Iterable[str]) -> str:
    """List every path. A question to the person leaves none out, since the answer covers them all."""
    return ", ".join(map(one_line, sorted(paths)))


def text(data: bytes) -> str:
    return data.decode(errors="replace")
