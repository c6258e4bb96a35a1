"""The matching lines of one file, in memory that does not depend on its size."""

import os
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Iterator
from typing import Any

from stockade.calls.text import one_line
from stockade.calls.tool import Failure
from stockade.filesystem.arguments import SearchText
from stockade.filesystem.worker.encoding import UTF8, encoding_of

BLOCK = 1 << 20
MAX_LINE_BYTES = 400


class Finder:
    def __init__(self, args: SearchText) -> None:
        import re2

        options = re2.Options()
        options.case_sensitive = not args.ignore_case
        options.never_nl = True
        options.never_capture = True
        options.log_errors = False
        try:
            self._regex: Any = re2.compile(b"(?m)" + args.pattern.encode(), options)
        except re2.error as error:
            reason = os.fsdecode(error.args[0]).replace("(?m)", "")
            advice = "RE2 has no look-around or back-references; escape ( and [."
            raise Failure(f"Bad pattern: {reason}. {advice}") from None
        # Only these two can match at a line's LF and fail at its CRLF.
        self._needs_lf_endings = "$" in args.pattern or "\\C" in args.pattern

    def may_match(self, block: bytes) -> bool:
        """Whether `find` could find anything in this block, once its CRLF endings have been replaced."""
        return self._needs_lf_endings or self._regex.search(block) is not None

    def find(self, block: bytes, position: int) -> int:
        """Return the offset of the first match at or after the position, or -1."""
        found = self._regex.search(block, position)
        return int(found.start()) if found else -1


def _blocks(fd: int, path: str) -> Iterator[tuple[bytes, bool]]:
    """Yield blocks of whole lines, in UTF-8, and whether more follow. An overlong line is split."""
    position = 0
    encoding = UTF8
    while block := os.pread(fd, BLOCK, position):
        if not position:
            encoding = encoding_of(path, block)
        more = len(block) == BLOCK
        if encoding is UTF8:
            if more:
                block = block[: block.rfind(b"\n") + 1 or BLOCK]
            text = block
        else:
            if more:
                units = encoding.units(block)
                block = block[: encoding.length(units[: units.rfind("\n") + 1]) or BLOCK]
            text = encoding.decode(block).encode()
        if not position:
            text = text.removeprefix(BOM_UTF8)
        yield text, more
        position += len(block)
        if not more:
            return


def matches(fd: int, path: str, finder: Finder, context: int) -> Iterator[str]:
    """Yield lines as grep prints them: `path:7:match`, `path-8-context`, and `--` after a group."""
    number = 1  # of the line at `position`
    context_left = 0  # lines of context still to print after the last match
    open_group = False  # whether a group has been printed without its `--`
    before: deque[bytes] = deque(maxlen=context)
    for block, more in _blocks(fd, path):
        if not (more or context_left or open_group or finder.may_match(block)):  # most files
            continue
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n")
        position = 0
        while position < len(block):
            found = finder.find(block, position)
            start = len(block) if found < 0 else max(position, block.rfind(b"\n", position, found) + 1)
            if start == len(block) and not (more or context_left or open_group):
                return
            while context_left and position < start:
                end = block.find(b"\n", position) + 1 or len(block)
                yield _line(path, "-", number, block[position:end], 0)
                position = end
                number += 1
                context_left -= 1
            skipped = block.count(b"\n", position, start)
            if context and position < start:
                if open_group and len(before) + skipped > context:
                    open_group = False
                    yield "--"
                before.extend(block[position:start].removesuffix(b"\n").rsplit(b"\n", context)[-context:])
            number += skipped
            if start == len(block):
                break
            for distance in range(len(before), 0, -1):
                yield _line(path, "-", number - distance, before.popleft(), 0)
            position = block.find(b"\n", start) + 1 or len(block)
            yield _line(path, ":", number, block[start:position], found - start)
            if block.endswith(b"\n", 0, position):
                number += 1
            context_left = context
            open_group = context > 0
    if open_group:
        yield "--"


def _line(path: str, mark: str, number: int, line: bytes, column: int) -> str:
    line = line.removesuffix(b"\n")
    start = max(0, min(column - MAX_LINE_BYTES // 4, len(line) - MAX_LINE_BYTES))
    text = line[start : start + MAX_LINE_BYTES].decode(errors="replace")
    if len(line) > MAX_LINE_BYTES:
        text = text.strip("\ufffd")  # the cut may have split a character
        if start > 0:
            text = f"[...]{text}"
        if start + MAX_LINE_BYTES < len(line):
            text = f"{text}[...]"
    return f"{one_line(path)}{mark}{number}{mark}{text}"
