"""Formatting paths for git and for messages, and decoding git's output."""

import os
from collections.abc import Iterable

from stockade.calls.text import one_line, some_of

MAX_LISTED = 30  # paths in one message


def literal(paths: Iterable[str]) -> list[str]:
    """Return pathspecs that match exactly these paths, with no globs or other magic. "" stands for the top."""
    return [f":(literal){path}" if path else "." for path in paths]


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
