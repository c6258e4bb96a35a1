"""The whole text of replies that were cut and cannot be asked for again. One store serves one user."""

import os
import time
from collections.abc import Iterator

import re2

from stockade.calls.text import fit
from stockade.calls.tool import Failure, Reply

MAX_CHARS = 32_000_000  # of all stored results together
KEPT_SECONDS = 1800
MAX_MATCH_CHARS = 500  # of a line that matches


class Results:
    def __init__(self, elsewhere: str = "") -> None:
        """`elsewhere` is added to the error for an unknown handle, to say that another replica may have the result."""
        self._elsewhere = elsewhere
        self._texts: dict[str, tuple[float, str]] = {}

    def prune(self) -> None:
        total = sum(len(text) for _, text in self._texts.values())
        for handle, (made, text) in list(self._texts.items()):
            if total > MAX_CHARS or time.monotonic() - made > KEPT_SECONDS:
                total -= len(text)
                del self._texts[handle]

    def keep(self, text: str) -> str:
        handle = os.urandom(8).hex()
        self._texts[handle] = time.monotonic(), text
        self.prune()
        return handle

    def get(self, handle: str) -> str:
        self.prune()
        if handle not in self._texts:
            kept = "One is kept for 30 minutes, or until newer ones push it out."
            raise Failure(f"There is no such result. {kept}{self._elsewhere}")
        return self._texts[handle][1]


def page(text: str, offset: int, room: int) -> Reply:
    if offset + room >= len(text):
        return Reply(text[offset:])
    rest = f"Cut: the result has {len(text)} characters. Go on with offset: {offset + room}."
    return Reply(text[offset : offset + room], rest, cut="characters")


def search(text: str, pattern: str, offset: int, room: int) -> Reply:
    options = re2.Options()
    options.log_errors = False
    try:
        find = re2.compile(pattern, options).search
    except re2.error:
        raise Failure("The pattern is not an RE2 regular expression.") from None
    reached = offset

    def lines() -> Iterator[str]:
        nonlocal reached
        for line in text[offset:].split("\n"):
            if found := find(line):
                start = max(0, found.start() - MAX_MATCH_CHARS // 2) if len(line) > MAX_MATCH_CHARS else 0
                yield f"{reached + start}: {line[start : start + min(MAX_MATCH_CHARS, room - 20)]}"
            reached += len(line) + 1

    shown, cut = fit(lines(), room)
    notice = f"Cut. Go on with offset: {reached}." if cut else ""
    return Reply("\n".join(shown) or "No matches found", notice, cut="matches" if cut else "")
