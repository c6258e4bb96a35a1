"""A unified diff in linear time. difflib alone is quadratic, so it sees only short stretches."""

from collections.abc import Iterator
from difflib import SequenceMatcher

CONTEXT = 4  # as the reference gives
RUN = 3  # equal lines that bring the two sides back in step
_SHORT = 200

Gap = tuple[int, int, int, int]  # a range of old lines, and the range of new lines that replaces it


def unified(old: str, new: str) -> Iterator[str]:
    a, b = _lines(old), _lines(new)
    hunks: list[list[Gap]] = []
    for gap in _gaps(a, b):
        if hunks and gap[0] - hunks[-1][-1][1] <= 2 * CONTEXT:
            hunks[-1].append(gap)
        else:
            hunks.append([gap])
    for gaps in hunks:
        lead, trail = min(CONTEXT, gaps[0][0]), min(CONTEXT, len(a) - gaps[-1][1])
        position, end = gaps[0][0] - lead, gaps[-1][1] + trail
        yield f"@@ -{_range(position, end)} +{_range(gaps[0][2] - lead, gaps[-1][3] + trail)} @@"
        for i, i_end, j, j_end in (*gaps, (end, end, 0, 0)):
            for mark, lines in ((" ", a[position:i]), ("-", a[i:i_end]), ("+", b[j:j_end])):
                for line in lines:
                    yield mark + (line[:-1] if line.endswith("\n") else f"{line}\n\\ No newline at end of file")
            position = i_end


def _lines(text: str) -> list[str]:
    *whole, last = text.split("\n")
    return [f"{line}\n" for line in whole] + [last] * bool(last)


def _range(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"


def _gaps(a: list[str], b: list[str]) -> Iterator[Gap]:
    i = j = 0
    while i < len(a) or j < len(b):
        if i < len(a) and j < len(b) and a[i] == b[j]:
            i, j = i + 1, j + 1
            continue
        i_end, j_end = _rejoin(a, i, b, j)
        if max(i_end - i, j_end - j) > _SHORT:
            yield i, i_end, j, j_end
        else:
            for tag, i1, i2, j1, j2 in SequenceMatcher(None, a[i:i_end], b[j:j_end]).get_opcodes():
                if tag != "equal":
                    yield i + i1, i + i2, j + j1, j + j2
        i, j = i_end, j_end


def _rejoin(a: list[str], i: int, b: list[str], j: int) -> tuple[int, int]:
    """The nearest place after a difference where both sides go on with the same few lines."""
    seen_a: dict[tuple[str, ...], int] = {}
    seen_b: dict[tuple[str, ...], int] = {}
    for step in range(max(len(a) - i, len(b) - j)):
        run_a, run_b = tuple(a[i + step : i + step + RUN]), tuple(b[j + step : j + step + RUN])
        seen_a.setdefault(run_a, i + step)
        seen_b.setdefault(run_b, j + step)
        for run in (run_a, run_b):
            if run and run in seen_a and run in seen_b:
                return seen_a[run], seen_b[run]
    return len(a), len(b)
