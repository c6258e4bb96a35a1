"""A unified diff in linear time. difflib alone is quadratic, so it sees only short stretches."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import NamedTuple

CONTEXT = 4  # lines, as in the reference server
REJOIN_LINES = 3  # equal lines that bring the two sides back in step
_MAX_DIFFLIB_LINES = 200  # lines; a longer stretch is reported as one gap, without difflib


class Gap(NamedTuple):
    """A range of old lines, and the range of new lines that replaces it."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


def unified(old: str, new: str) -> Iterator[str]:
    old_lines = _lines(old)
    new_lines = _lines(new)
    hunks: list[list[Gap]] = []
    previous_end = 0
    for gap in _gaps(old_lines, new_lines):
        if hunks and gap.old_start - previous_end <= 2 * CONTEXT:
            hunks[-1].append(gap)
        else:
            hunks.append([gap])
        previous_end = gap.old_end
    for gaps in hunks:
        yield from _hunk(old_lines, new_lines, gaps)


def _hunk(old: list[str], new: list[str], gaps: list[Gap]) -> Iterator[str]:
    first, last = gaps[0], gaps[-1]
    before = min(CONTEXT, first.old_start)
    after = min(CONTEXT, len(old) - last.old_end)
    old_range = _range(first.old_start - before, last.old_end + after)
    new_range = _range(first.new_start - before, last.new_end + after)
    yield f"@@ -{old_range} +{new_range} @@"

    position = first.old_start - before
    for gap in gaps:
        yield from _marked(" ", old[position : gap.old_start])
        yield from _marked("-", old[gap.old_start : gap.old_end])
        yield from _marked("+", new[gap.new_start : gap.new_end])
        position = gap.old_end
    yield from _marked(" ", old[position : position + after])


def _marked(mark: str, lines: list[str]) -> list[str]:
    marked = [mark + line.removesuffix("\n") for line in lines]
    if lines and not lines[-1].endswith("\n"):
        marked[-1] += "\n\\ No newline at end of file"
    return marked


def _lines(text: str) -> list[str]:
    """Split the text into lines, with their endings. Unlike in `splitlines`, only a line feed ends a line."""
    *whole, unended = text.split("\n")
    lines = [f"{line}\n" for line in whole]
    if unended:
        lines.append(unended)
    return lines


def _range(start: int, end: int) -> str:
    if start == end:  # an empty range is named by the line before it
        return f"{start},0"
    return f"{start + 1},{end - start}"


def _gaps(old: list[str], new: list[str]) -> Iterator[Gap]:
    i = j = 0  # positions in `old` and in `new`
    while i < len(old) or j < len(new):
        if i < len(old) and j < len(new) and old[i] == new[j]:
            i += 1
            j += 1
            continue
        i_end, j_end = _rejoin(old, i, new, j)
        if max(i_end - i, j_end - j) > _MAX_DIFFLIB_LINES:
            yield Gap(i, i_end, j, j_end)
        else:
            for tag, i1, i2, j1, j2 in SequenceMatcher(None, old[i:i_end], new[j:j_end]).get_opcodes():
                if tag != "equal":
                    yield Gap(i + i1, i + i2, j + j1, j + j2)
        i, j = i_end, j_end


def _rejoin(old: list[str], i: int, new: list[str], j: int) -> tuple[int, int]:
    """Return the nearest positions after a difference at which both sides go on with the same few lines."""
    seen_old: dict[tuple[str, ...], int] = {}
    seen_new: dict[tuple[str, ...], int] = {}
    for step in range(max(len(old) - i, len(new) - j)):
        old_run = tuple(old[i + step : i + step + REJOIN_LINES])
        new_run = tuple(new[j + step : j + step + REJOIN_LINES])
        seen_old.setdefault(old_run, i + step)
        seen_new.setdefault(new_run, j + step)
        for run in (old_run, new_run):
            if run and run in seen_old and run in seen_new:
                return seen_old[run], seen_new[run]
    return len(old), len(new)
